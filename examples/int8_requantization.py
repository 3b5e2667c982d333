"""Requantize an int8 layer's accumulator, pad it for the next convolution and change its layout, in one kernel."""

import torch
import torch.nn.functional as F

import torch_backend
from torch_backend.ops import multiplier_and_shift, rescale

ZERO_POINT = -5


def requantize(accumulator, multiplier, shift):
    """int32 [N, C, H, W] to int8 [N, H + 2, W + 2, C]."""
    activations = rescale(accumulator, multiplier, shift, output_zero_point=ZERO_POINT)
    return F.pad(activations, (1, 1, 1, 1), value=ZERO_POINT).permute(0, 2, 3, 1).contiguous()


def main():
    accumulator = torch.randint(-40_000, 40_000, (1, 64, 56, 56), dtype=torch.int32)
    multiplier, shift = multiplier_and_shift(torch.linspace(0.001, 0.004, 64).view(64, 1, 1))
    args = accumulator, multiplier, shift

    compiled = torch.compile(requantize, backend="restride", fullgraph=True, options={"strict": True})
    assert torch.equal(compiled(*args), requantize(*args))
    print(torch_backend.explain(requantize, *args))


if __name__ == "__main__":
    main()
