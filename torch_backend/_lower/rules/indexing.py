"""Indices read from data: loads at them, and stores at them over a copy of the operand.

An index out of range stops the kernel with eager's error before it touches memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.expr import Check, Expr, Failure, iota, where
from torch_backend._ir.view import Assembled, Indices, Part, View, computed
from torch_backend._lower.formulas.elementwise import fill_value
from torch_backend._lower.rules.views import reshaped
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import Extent, Ix, Lookup
from torch_backend._symbolic.layout import Shape, unflatten
from torch_backend.errors import Rejected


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


def _out_of_bounds(kind: type[Exception], dim: int, prefix: str = "") -> Failure:
    return Failure(kind, f"{prefix}index {{}} is out of bounds for dimension {dim} with size {{}}")


def _indices(x: View, place: Sequence[Ix | Datum]) -> Indices:
    return tuple(k.index if isinstance(k, Datum) else k for k in place)[: x.rank]


def _checked(value: Expr, place: Sequence[Ix | Datum]) -> Expr:
    """The value is checked as well as its address, which a broadcast or a constant would drop."""
    for k in place:
        value = k.checked(value) if isinstance(k, Datum) else value
    return value


def _loaded(out: Spec, x: View, locate: Locate) -> View:
    if 0 in x.shape and 0 not in out.shape:
        raise Rejected("every index into an empty tensor is out of range")
    return computed(out.shape, out.dtype, lambda i: _checked(x[_indices(x, locate(i))], locate(i)))


def _stored(x: View, update: View, locate: Locate) -> View:
    if 0 in update.shape:
        return x
    if 0 in x.shape:
        raise Rejected("every index into an empty tensor is out of range")
    if torch.are_deterministic_algorithms_enabled():
        raise Rejected("in deterministic mode, stores at repeated indices must keep eager's order")
    source = computed(update.shape, x.dtype, lambda i: _checked(update[i], locate(i)))
    return Assembled(x.shape, x.dtype, [Part(x, lambda i: i), Part(source, lambda i: _indices(x, locate(i)))])


def _at_least_1d(x: View) -> View:
    return x if x.rank else reshaped(x, [1])


def _along(x: View, dim: int, indices: View, failure: Failure, wraps: bool = False) -> Locate:
    """Position `k` along `dim` stands for `indices[k]`."""
    extent, indices = _at_least_1d(x).shape[dim], _at_least_1d(indices)
    return lambda i: with_item(i, dim, Datum(indices[((i or (0,))[dim],)], extent, failure, wraps))


def _elementwise(x: View, dim: int, indices: View) -> Locate:
    """Each element has an index of its own along `dim`."""
    extent, failure = _at_least_1d(x).shape[dim], _out_of_bounds(RuntimeError, dim)
    return lambda i: with_item(i, dim, Datum(indices[i], extent, failure))


def _advanced(x: View, indices: Sequence[View | None]) -> tuple[Shape, Locate]:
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
            Datum(given[dim].broadcast(common)[chosen], extent, _out_of_bounds(IndexError, dim), wraps=True)
            if dim in given
            else next(rest)
            for dim, extent in enumerate(x.shape)
        ]

    return others[:first] + common + others[first:], locate


def _filled(shape: Shape, dtype: torch.dtype, value: Any) -> View:
    fill = value[()] if isinstance(value, View) else fill_value(value, dtype)
    return computed(shape, dtype, lambda i: fill)


@lowers(aten.embedding)
def embedding(out: Spec, weight: View, indices: View, *_: Any) -> View:
    failure = Failure(IndexError, "index out of range in self: {} in an embedding of {} rows")
    return _loaded(out, weight, lambda i: (Datum(indices[i[:-1]], weight.shape[0], failure), i[-1]))


@lowers(aten.index_select)
def index_select(out: Spec, x: View, dim: int, indices: View) -> View:
    dim = dim_of(dim, x.rank)
    if dim == 1:  # Eager has a kernel of its own for this one.
        failure = Failure(RuntimeError, "INDICES element is out of DATA bounds, id={} axis_dim={}")
    else:
        failure = Failure(IndexError, "index out of range in self: {} in a dimension of size {}")
    return _loaded(out, x, _along(x, dim, indices, failure))


@lowers(aten.gather)
def gather(out: Spec, x: View, dim: int, indices: View, sparse_grad: bool = False) -> View:
    if 0 in out.shape:  # The ranks need not match then.
        return _filled(out.shape, out.dtype, 0)
    return _loaded(out, x, _elementwise(x, dim_of(dim, x.rank), indices))


@lowers(aten.take)
def take(out: Spec, x: View, indices: View) -> View:
    failure = Failure(IndexError, "out of range: tried to access index {} on a tensor of {} elements.")
    flat = x.reindexed([x.numel], lambda i: unflatten(i[0], x.shape))
    return _loaded(out, flat, lambda i: [Datum(indices[i], x.numel, failure, wraps=True)])


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(out: Spec, x: View, indices: Sequence[View | None]) -> View:
    return _loaded(out, x, _advanced(x, indices)[1])


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(out: Spec, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    if accumulate:
        return accumulating(out)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.numel == 1:
        ((dim, mask),), value = given, reshaped(values, ())
        if mask.shape == x.shape[dim : dim + mask.rank]:
            return computed(x.shape, x.dtype, lambda i: where(mask[i[dim : dim + mask.rank]], value[()], x[i]))
    shape, locate = _advanced(x, indices)
    values = reshaped(values, values.shape[max(values.rank - len(shape), 0) :])
    return _stored(x, values.broadcast(shape), locate)


@lowers(aten.index_copy)
def index_copy(out: Spec, x: View, dim: int, indices: View, source: View) -> View:
    dim = dim_of(dim, x.rank)
    return _stored(x, source, _along(x, dim, indices, _out_of_bounds(IndexError, dim, "index_copy_(): ")))


@lowers(aten.index_fill)
def index_fill(out: Spec, x: View, dim: int, indices: View, value: Any) -> View:
    dim = dim_of(dim, x.rank)
    update = _filled(with_item(x.shape, dim, indices.numel), x.dtype, value)
    return _stored(x, update, _along(x, dim, indices, _out_of_bounds(IndexError, dim), wraps=True))


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(out: Spec, x: View, dim: int, indices: View, source: Any) -> View:
    if isinstance(source, View):
        update = _at_least_1d(source).reindexed(indices.shape, lambda i: i or (0,))
    else:
        update = _filled(indices.shape, x.dtype, source)
    return _stored(x, update, _elementwise(x, dim_of(dim, x.rank), indices))


@lowers(aten.embedding_dense_backward, aten.index_add, aten.scatter_add, aten.scatter_reduce)
@lowers(aten.scatter.reduce, aten.scatter.value_reduce)
def accumulating(out: Spec, *_: Any, **__: Any) -> View:
    raise Rejected("a scatter that accumulates is not fused, since several threads could add to one element")
