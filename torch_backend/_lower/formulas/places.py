"""Indices read from data: loads at them, and stores at them over a copy of the operand.

An index out of range stops the kernel with eager's error before it touches memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.expr import Check, Expr, Failure, identity, iota, where
from torch_backend._ir.view import Assembled, Indices, Part, Reader, View, computed
from torch_backend._lower.formulas.elementwise import as_type, fill_value, opmath
from torch_backend._lower.table import Spec, dim_of, with_item
from torch_backend._symbolic.index import Extent, Ix, Lookup
from torch_backend._symbolic.layout import Shape
from torch_backend._target import CudaTarget
from torch_backend.errors import Rejected

OUT_OF_RANGE = Failure(IndexError, "index out of range in self: {} in a dimension of size {}")
PAST_THE_ELEMENTS = Failure(IndexError, "out of range: tried to access index {} on a tensor of {} elements.")


@dataclass(frozen=True)
class Datum:
    """An index read from data, which should be in [0, extent), or in [-extent, extent) if it `wraps`."""

    value: Expr
    extent: Extent
    failure: Failure
    wraps: bool = False

    def checked(self, result: Expr) -> Expr:
        value, extent = self.value.to(torch.int64), iota(self.extent)
        ok = (value >= iota(-self.extent if self.wraps else 0)) & (value < extent)
        return Check(ok, result, self.failure, (value, extent)[: self.failure.message.count("{}")])

    @property
    def index(self) -> Ix:
        value = self.value.to(torch.int64)
        value = where(value < 0, value + iota(self.extent), value) if self.wraps else value
        return Lookup(self.checked(value), self.extent, False)


# From an index of the elements that move to their place in the indexed tensor.
Locate = Callable[[Indices], Sequence["Ix | Datum"]]


def out_of_bounds(kind: type[Exception], dim: int, prefix: str = "") -> Failure:
    return Failure(kind, f"{prefix}index {{}} is out of bounds for dimension {dim} with size {{}}")


def _indices(x: View, place: Sequence[Ix | Datum]) -> Indices:
    return tuple(k.index if isinstance(k, Datum) else k for k in place)[: x.rank]


def _checked(value: Expr, place: Sequence[Ix | Datum]) -> Expr:
    """The value is checked as well as its address, which a broadcast or a constant would drop."""
    for k in place:
        value = k.checked(value) if isinstance(k, Datum) else value
    return value


def loaded(out: Spec, x: View, locate: Locate) -> View:
    if 0 in x.shape and 0 not in out.shape:
        raise Rejected("every index into an empty tensor is out of range")
    return computed(out.shape, out.dtype, lambda i: _checked(x[_indices(x, locate(i))], locate(i)))


def stored(x: View, update: View, locate: Locate) -> View:
    if 0 in update.shape:
        return x
    if 0 in x.shape:
        raise Rejected("every index into an empty tensor is out of range")
    if torch.are_deterministic_algorithms_enabled():
        raise Rejected("in deterministic mode, stores at repeated indices must keep eager's order")
    source = computed(update.shape, x.dtype, lambda i: _checked(update[i], locate(i)))
    return Assembled(x.shape, x.dtype, [Part(x, lambda i: i), Part(source, lambda i: _indices(x, locate(i)))])


def accumulated(out: Spec, x: View, update: View, locate: Locate, op: str = "add", keeps: bool = True) -> View:
    """`x` with `update` combined into it. Unless it `keeps` them, the elements that are hit do not count themselves.

    Narrow types accumulate in 32 bits.
    """
    if 0 in update.shape:
        return x
    if 0 in x.shape:
        raise Rejected("every index into an empty tensor is out of range")
    if torch.are_deterministic_algorithms_enabled() and isinstance(out.target, CudaTarget):
        raise Rejected("in deterministic mode, atomic updates would come in any order")
    base, dtype = at_least_1d(x), opmath(x.dtype)

    def part(value: Reader, combine: str | None) -> Part:
        source = computed(update.shape, dtype, lambda i: _checked(value(i), locate(i)))
        return Part(source, lambda i: _indices(base, locate(i)), combine)

    restart = [] if keeps else [part(lambda i: identity(op, dtype), None)]
    parts = [Part(as_type(base, dtype), lambda i: i), *restart, part(update.__getitem__, op)]
    total = Assembled(base.shape, dtype, parts)
    return as_type(total if x.rank else total.reindexed((), lambda i: (0,)), x.dtype)


def at_least_1d(x: View) -> View:
    return x if x.rank else x.broadcast([1])


def along(x: View, dim: int, indices: View, failure: Failure, wraps: bool = False) -> Locate:
    """Position `k` along `dim` stands for `indices[k]`."""
    extent, indices = at_least_1d(x).shape[dim], at_least_1d(indices)
    return lambda i: with_item(i, dim, Datum(indices[((i or (0,))[dim],)], extent, failure, wraps))


def each_along(x: View, dim: int, indices: View) -> Locate:
    """Each element has an index of its own along `dim`."""
    extent, failure = at_least_1d(x).shape[dim], out_of_bounds(RuntimeError, dim)
    return lambda i: with_item(i, dim, Datum(indices[i], extent, failure))


def advanced(x: View, indices: Sequence[View | None]) -> tuple[Shape, Locate]:
    """The shape of `x[indices]`, and where its elements are."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Rejected("indexing by a mask has a size that depends on data", "Use torch.where or masked_fill.")
    rank = max(index.rank for index in given.values())
    shapes = [(1,) * (rank - index.rank) + index.shape for index in given.values()]
    common = tuple(next((n for n in extents if n != 1), 1) for extents in zip(*shapes, strict=True))
    # The indices' dimensions take the place of the indexed ones if those are adjacent, and otherwise go first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = tuple(extent for dim, extent in enumerate(x.shape) if dim not in given)

    def locate(i: Indices) -> list[Ix | Datum]:
        chosen, rest = i[first : first + rank], iter(i[:first] + i[first + rank :])
        return [
            Datum(given[dim].broadcast(common)[chosen], extent, out_of_bounds(IndexError, dim), wraps=True)
            if dim in given
            else next(rest)
            for dim, extent in enumerate(x.shape)
        ]

    return others[:first] + common + others[first:], locate


def filled(shape: Shape, dtype: torch.dtype, value: Any) -> View:
    fill = value[()] if isinstance(value, View) else fill_value(value, dtype)
    return computed(shape, dtype, lambda i: fill)


def scattering(x: View, dim: int, indices: View, source: Any) -> tuple[View, Locate]:
    """What `scatter` and its kin move, and where to. The source may be larger than the indices, or a number."""
    if isinstance(source, View):
        update = at_least_1d(source).reindexed(indices.shape, lambda i: i or (0,))
    else:
        update = filled(indices.shape, x.dtype, source)
    locate = each_along(x, dim_of(dim, x.rank), indices)
    return update, locate
