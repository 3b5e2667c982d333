"""Plain functions that a program calls by name, as it does torch's ops."""

import struct
from typing import Any

import torch
from torch import Tensor

mkldnn = torch.ops.mkldnn


def scalar_bits(scalar: Tensor | float) -> int:
    value = scalar.item() if isinstance(scalar, Tensor) else float(scalar)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


def pack_matrix(matrix: Tensor, rows: int) -> Tensor:
    """The right operand of a product in oneDNN's layout, which suits a left operand of that many `rows`."""
    return mkldnn._reorder_linear_weight(matrix.t().contiguous(), rows)


def pack_convolution(
    settings: tuple[Any, ...], input_shape: list[int], weight: Tensor, bias: Tensor | None, *norm: Any
) -> tuple[Tensor, Tensor | None]:
    """The weight in oneDNN's layout, and the bias, with the operands of a batch `norm` folded into them.

    `settings` are the padding, stride, dilation and groups.
    """
    if norm:
        gain, shift, mean, variance, epsilon = norm
        scale = (variance + epsilon).rsqrt() * (1 if gain is None else gain)
        bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
        weight = weight * scale.view(-1, 1, 1, 1)
    packed = mkldnn._reorder_convolution_weight(weight, *settings, input_shape)
    return packed, None if bias is None else bias.contiguous()


def packed_convolution(settings: tuple[Any, ...], x: Tensor, packed: tuple[Tensor, Tensor | None]) -> Tensor:
    return mkldnn._convolution_pointwise.default(x, *packed, *settings, "none", [], "")


def as_pairs(z: Tensor, conjugated: bool) -> Tensor:
    """The real and imaginary parts of `z`, or if tracing took it for a conjugated view, of what it is a view of."""
    return torch.view_as_real((z.conj() if conjugated else z).resolve_conj())


def as_complex(base: Tensor, geometry: Any, conjugated: bool) -> Tensor:
    """It shares the version counter of `base`, but autograd must not take it for a view."""
    pairs = base.as_strided(geometry[0], geometry[1], base.storage_offset() + geometry[2]) if geometry else base
    z = torch.view_as_complex(pairs)
    return (z.conj() if conjugated else z).detach()


def unnegated(x: Tensor) -> Tensor:
    return torch._neg_view(x).resolve_neg()
