"""The model in `format_2.restride`. Running this file wrote it, under torch 2.13. It must never be written again."""

from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

import torch_backend
from torch_backend._runtime import identity

PATH = Path(__file__).with_suffix(".restride")


def _weight(*shape):
    """Its values are exact, and so the same on every machine."""
    return nn.Parameter((torch.arange(torch.Size(shape).numel()).view(shape) * 37 % 101 - 50) / 256)


class Model(nn.Module):
    """The file has `filters` only in panels, `matrix` as it is, and `total` only as a size."""

    def __init__(self):
        super().__init__()
        self.filters, self.matrix = _weight(38, 9, 3, 3), _weight(50, 40)
        self.register_buffer("total", torch.zeros(38, 50))

    def forward(self, x):
        y = F.linear(F.conv2d(x, self.filters, groups=2).flatten(2), self.matrix)
        return y + self.total.add_(y.mean(0))


if __name__ == "__main__":
    shapes = ({0: torch.export.Dim("batch", min=2, max=16)},)
    with patch.object(identity, "_KERNEL_INTERFACE", -1):  # No restride uses its kernels.
        torch_backend.save(Model(), torch.ones(2, 18, 7, 10), PATH, shapes, targets=["generic"])
