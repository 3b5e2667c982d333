"""`topk` and `sort`. A NaN is greater than any number."""

from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Check, Expr, Failure, Order, bitcast, identity, iota, where
from torch_backend._ir.view import Indices, Inlined, View, computed, reduction
from torch_backend._lower.formulas.elementwise import is_nan
from torch_backend._lower.formulas.places import filled
from torch_backend._lower.formulas.positions import as_int32
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import Axis, Extent, Lookup, hint
from torch_backend._symbolic.ranges import nonnegative
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected

_LONGEST_SORTED, _LONGEST_ON_A_GPU = 256, 32
_TOO_LONG = Failure(RuntimeError, "restride: a row of {} elements is too long to sort")


def _key(x: Expr, descending: bool) -> Expr:
    """An integer that rises with the place that `x` should get."""
    dtype = torch.int64 if x.dtype.itemsize == 8 else torch.int32
    if x.dtype.is_floating_point:
        bits, greatest = bitcast(x.to(wide(x.dtype)) + 0.0, dtype), identity("min", dtype)  # -0.0 equals 0.0.
        x = where(is_nan(x), greatest, where(bits < 0, bits ^ greatest, bits))
    return ~x.to(dtype) if descending else x.to(dtype)


def _by_counting(keys: View, dim: int, shape: tuple[Extent, ...]) -> View:
    """Each key counts those that come before it, and each place looks for the key with its count."""

    def before(i: Indices, j: Indices) -> Expr:
        other = keys[with_item(i, dim, j[0])]
        return ((other < keys[i]) | (other.eq(keys[i]) & (as_int32(j[0]) < as_int32(i[dim])))).to(torch.int32)

    def holder(i: Indices, j: Indices) -> Expr:
        return where(ranks[with_item(i, dim, j[0])].eq(as_int32(i[dim])), as_int32(j[0]), 0)

    row = [keys.shape[dim]]
    ranks = computed(keys.shape, torch.int32, lambda i: reduction("add", row, lambda j: before(i, j)))
    return computed(shape, torch.int32, lambda i: reduction("add", row, lambda j: holder(i, j)))


def _ordered(outs: tuple[Spec, Spec], x: View, dim: int, descending: bool, ties: str) -> tuple[View, View]:
    shape, dim = outs[0].shape, dim_of(dim, x.rank)
    if not x.rank or x.shape[dim] == 1 or 0 in shape:
        return computed(shape, x.dtype, x.__getitem__), filled(shape, torch.int64, 0)
    length, axis = x.shape[dim], Axis("r0", 0, x.shape[dim])
    keys = Inlined(x.shape, _key(identity("add", x.dtype), False).dtype, lambda i: _key(x[i], descending))

    def position(i: Indices) -> Expr:
        key = keys[with_item(i, dim, axis)]
        key = key if nonnegative(2**31 - 1 - length) else Check(iota(length) < 2**31, key, _TOO_LONG, (iota(length),))
        return Order(ties, (axis,), key, i[dim], shape[dim])

    if isinstance(outs[0].target, CpuTarget):
        positions = computed(shape, keys.dtype, position)
    elif isinstance(length, int) and length <= _LONGEST_ON_A_GPU and ties != "unsorted_top":
        positions = _by_counting(keys, dim, shape)
    else:
        raise Rejected(f"on a GPU, only static rows of up to {_LONGEST_ON_A_GPU} elements are sorted in a kernel")
    values = computed(shape, x.dtype, lambda i: x[with_item(i, dim, Lookup(positions[i], length, False))])
    return values, computed(shape, torch.int64, positions.__getitem__)


@lowers(aten.topk.default)
def topk(outs: Any, x: View, k: Extent, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[View, View]:
    return _ordered(outs, x, dim, largest, "top" if sorted else "unsorted_top")


@lowers(aten.sort.default, aten.sort.stable)
def sort(outs: Any, x: View, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[View, View]:
    if x.rank and hint(x.shape[dim]) > _LONGEST_SORTED:
        raise Rejected(f"rows of more than {_LONGEST_SORTED} elements gain nothing from a kernel")
    return _ordered(outs, x, dim, descending, "stable" if stable else "unstable")
