"""The forms in which generated products keep the frozen codes and scales of a graph that quantizes itself."""

import torch
from torch import Tensor

from torch_backend._ops.weights import pack_panels

Strided = tuple[Tensor, tuple[int, ...], tuple[int, ...], int]  # With a shape, strides and an offset in its elements.


def _viewed(strided: Strided) -> Tensor:
    source, shape, strides, offset = strided
    source = source.contiguous()
    return source.as_strided(shape, strides, source.storage_offset() + offset)


def pack_table(table: Strided, width: int, terms: int = 1) -> Tensor:
    return pack_panels(_viewed(table), width, terms)


def pack_codes(
    codes: Strided, zero_points: Tensor | None, width: int, terms: int, groups: int, factor: int
) -> tuple[Tensor, Tensor, int]:
    """The panels; `factor` times the sums of codes, as [group, output]; and 1 if any zero point is not 0."""
    x = _viewed(codes)
    sums = x.reshape(len(x), groups, -1).sum(-1, dtype=torch.int32) * factor
    return pack_panels(x, width, terms), sums.T.contiguous(), int(zero_points is not None and zero_points.any())
