"""Indices as values, and values as indices. A vector holds twice as many int32 as int64, so those are preferred."""

import torch

from torch_backend._ir.expr import Expr, Operand, apply, iota
from torch_backend._symbolic.index import Extent, Index, Ix, Lookup, stride_along
from torch_backend._symbolic.ranges import bounds, nonnegative


def position_type(count: Extent) -> torch.dtype:
    """A type for the positions among `count` elements, with room for a window's overhang."""
    return torch.int32 if isinstance(count, int) and count < 2**30 else torch.int64


def narrowest_iota(index: Ix) -> Expr:
    small = all(isinstance(end, int) and abs(end) < 2**31 for end in bounds(index))
    return iota(index, torch.int32 if small else torch.int64)


def as_int32(index: Ix) -> Expr:
    """For an index that is known to fit."""
    return iota(index, torch.int32)


def between(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def rising_lookup(value: Expr, extent: Extent, given: Ix) -> Ix:
    """`value` as an index. It never falls as the index `given` rises."""
    axes = given.axes if isinstance(given, Index) and not given.reads else ()
    return 0 if extent == 1 else Lookup(value, extent, len(axes) == 1 and nonnegative(stride_along(given, *axes)))
