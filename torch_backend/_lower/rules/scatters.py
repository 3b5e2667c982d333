"""Scatters that accumulate."""

from typing import Any

import torch

from torch_backend._ir.expr import Expr, iota, where
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.elementwise import Scalar, element, fitting, greatest, opmath, scaled
from torch_backend._lower.formulas.places import (
    OUT_OF_RANGE,
    PAST_THE_ELEMENTS,
    Datum,
    Locate,
    accumulated,
    along,
    filled,
    out_of_bounds,
    scattering,
    stored,
)
from torch_backend._lower.rules.arithmetic import div
from torch_backend._lower.rules.views import reshaped
from torch_backend._lower.table import Spec, aten, dim_of, lowers
from torch_backend._symbolic.index import Extent
from torch_backend.errors import Rejected

_OPS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _reduced(out: Spec, x: View, update: View, locate: Locate, how: str, include_self: bool) -> View:
    if how not in _OPS or (how, x.dtype) == ("mean", torch.bool):
        raise Rejected(f"{x.dtype} has no reduction called {how}")
    total = accumulated(out, x, update, locate, _OPS[how], include_self)
    if how != "mean":
        return total
    counts = accumulated(out, filled(x.shape, x.dtype, int(include_self)), filled(update.shape, x.dtype, 1), locate)
    divisor = computed(x.shape, x.dtype, lambda i: where(counts[i].eq(0), 1, counts[i]))
    return div(out, total, divisor, None if x.dtype.is_floating_point else "floor")


@lowers(aten.scatter_add.default, aten.scatter_reduce.two, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_reduce(
    out: Spec, x: View, dim: int, indices: View, source: Any, reduce: str = "sum", include_self: bool = True
) -> View:
    return _reduced(out, x, *scattering(x, dim, indices, source), reduce, include_self)


@lowers(aten.index_reduce.default)
def index_reduce(
    out: Spec, x: View, dim: int, indices: View, source: View, reduce: str, include_self: bool = True
) -> View:
    return _reduced(out, x, source, along(x, dim_of(dim, x.rank), indices, OUT_OF_RANGE), reduce, include_self)


@lowers(aten.index_add.default)
def index_add(out: Spec, x: View, dim: int, indices: View, source: View, alpha: Scalar = 1) -> View:
    dim, dtype = dim_of(dim, x.rank), opmath(x.dtype)
    factor = element(fitting(alpha, x.dtype), (), x.dtype).to(dtype)
    update = computed(source.shape, dtype, lambda i: scaled(source[i].to(dtype), factor))
    # Eager hands these to scatter_add, whose error they then have.
    as_scatter = x.rank > 1 and dim in (0, x.rank - 1) and indices.dtype == torch.int64 and alpha == 1
    failure = out_of_bounds(RuntimeError, dim) if as_scatter else OUT_OF_RANGE
    return accumulated(out, x, update, along(x, dim, indices, failure))


@lowers(aten.put.default)
def put(out: Spec, x: View, indices: View, source: View, accumulate: bool = False) -> View:
    flat, places, update = (reshaped(each, [each.numel]) for each in (x, indices, source))
    locate = along(flat, 0, places, PAST_THE_ELEMENTS, wraps=True)
    return reshaped(accumulated(out, flat, update, locate) if accumulate else stored(flat, update, locate), x.shape)


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    out: Spec, grad: View, indices: View, rows: Extent, padding: Extent, scale_by_frequency: bool
) -> View:
    def row(i: Indices) -> Datum:
        return Datum(indices[i], rows, OUT_OF_RANGE)

    ones = filled(indices.shape, torch.int32, 1)
    counts = scale_by_frequency and accumulated(out, filled((rows,), torch.int32, 0), ones, lambda i: [row(i)])

    def term(i: Indices) -> Expr:
        value = grad[i].to(opmath(out.dtype))
        value = value / greatest(counts[(row(i[:-1]).index,)], 1).to(value.dtype) if counts else value
        return value if padding == -1 else where(indices[i[:-1]].to(torch.int64).eq(iota(padding)), 0, value)

    update = computed(grad.shape, opmath(out.dtype), term)
    return accumulated(out, filled(out.shape, out.dtype, 0), update, lambda i: (row(i[:-1]), i[-1]))
