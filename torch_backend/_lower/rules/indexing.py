"""Loads and stores at indices that are read from data."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_backend._ir.expr import Failure, where
from torch_backend._ir.view import View, computed
from torch_backend._lower.formulas.places import (
    OUT_OF_RANGE,
    PAST_THE_ELEMENTS,
    Datum,
    accumulated,
    advanced,
    along,
    each_along,
    filled,
    loaded,
    out_of_bounds,
    scattering,
    stored,
)
from torch_backend._lower.rules.views import reshaped
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.layout import unflatten


@lowers(aten.embedding)
def embedding(out: Spec, weight: View, indices: View, *_: Any) -> View:
    failure = Failure(IndexError, "index out of range in self: {} in an embedding of {} rows")
    return loaded(out, weight, lambda i: (Datum(indices[i[:-1]], weight.shape[0], failure), i[-1]))


@lowers(aten.index_select)
def index_select(out: Spec, x: View, dim: int, indices: View) -> View:
    dim = dim_of(dim, x.rank)
    if dim == 1:  # Eager has a kernel of its own for this one.
        failure = Failure(RuntimeError, "INDICES element is out of DATA bounds, id={} axis_dim={}")
    else:
        failure = OUT_OF_RANGE
    return loaded(out, x, along(x, dim, indices, failure))


@lowers(aten.gather)
def gather(out: Spec, x: View, dim: int, indices: View, sparse_grad: bool = False) -> View:
    if 0 in out.shape:  # The ranks need not match then.
        return filled(out.shape, out.dtype, 0)
    return loaded(out, x, each_along(x, dim_of(dim, x.rank), indices))


@lowers(aten.take)
def take(out: Spec, x: View, indices: View) -> View:
    flat = x.reindexed([x.numel], lambda i: unflatten(i[0], x.shape))
    return loaded(out, flat, lambda i: [Datum(indices[i], x.numel, PAST_THE_ELEMENTS, wraps=True)])


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(out: Spec, x: View, indices: Sequence[View | None]) -> View:
    return loaded(out, x, advanced(x, indices)[1])


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(out: Spec, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.numel == 1 and not accumulate:
        ((dim, mask),), value = given, reshaped(values, ())
        if mask.shape == x.shape[dim : dim + mask.rank]:
            return computed(x.shape, x.dtype, lambda i: where(mask[i[dim : dim + mask.rank]], value[()], x[i]))
    shape, locate = advanced(x, indices)
    values = reshaped(values, values.shape[max(values.rank - len(shape), 0) :])
    update = values.broadcast(shape)
    return accumulated(out, x, update, locate) if accumulate else stored(x, update, locate)


@lowers(aten.index_copy)
def index_copy(out: Spec, x: View, dim: int, indices: View, source: View) -> View:
    dim = dim_of(dim, x.rank)
    return stored(x, source, along(x, dim, indices, out_of_bounds(IndexError, dim, "index_copy_(): ")))


@lowers(aten.index_fill)
def index_fill(out: Spec, x: View, dim: int, indices: View, value: Any) -> View:
    dim = dim_of(dim, x.rank)
    update = filled(with_item(x.shape, dim, indices.numel), x.dtype, value)
    return stored(x, update, along(x, dim, indices, out_of_bounds(IndexError, dim), wraps=True))


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(out: Spec, x: View, dim: int, indices: View, source: Any) -> View:
    return stored(x, *scattering(x, dim, indices, source))
