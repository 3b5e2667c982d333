"""Reductions and scans."""

import math
from typing import Any

import torch

from torch_backend._ir.expr import Expr, identity, iota, where
from torch_backend._ir.view import Indices, View, computed, scan
from torch_backend._lower.formulas.elementwise import (
    Scalar,
    as_type,
    element,
    exp,
    greatest,
    is_inf,
    is_nan,
    log,
    number,
    opmath,
    require_floats,
    sqrt,
)
from torch_backend._lower.formulas.positions import position_type
from torch_backend._lower.formulas.rowwise import Dims, RowWise, same
from torch_backend._lower.rules.arithmetic import power
from torch_backend._lower.table import Rule, Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.layout import flatten
from torch_backend.errors import Rejected


def _rows(x: View, dims: Dims, dtype: torch.dtype | None = None) -> RowWise:
    """To most reductions, an empty list of dimensions means all of them."""
    return RowWise(x, None if dims in ([], ()) else dims, dtype)


def _accumulating(op: str, skip_nan: bool = False) -> Rule:
    def rule(out: Spec, x: View, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
        rows = _rows(x, dims, opmath(out.dtype))
        terms = computed(x.shape, x.dtype, lambda i: _without_nan(x[i])) if skip_nan else x
        return rows.result(out, rows.reduce(op, same, as_type(terms, out.dtype)))

    return rule


def _without_nan(x: Expr) -> Expr:
    return where(is_nan(x), 0, x) if x.dtype.is_floating_point else x


lowers(aten.sum.default, aten.sum.dim_IntList)(_accumulating("add"))
lowers(aten.nansum.default)(_accumulating("add", skip_nan=True))
lowers(aten.prod.default, aten.prod.dim_int)(_accumulating("mul"))


@lowers(aten.mean.default, aten.mean.dim)
def mean(out: Spec, x: View, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    require_floats(out)
    rows = _rows(x, dims, opmath(out.dtype))
    return rows.result(out, rows.mean(same, x))


@lowers(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(out: Spec, x: View, dims: Dims = None) -> View:
    rows = _rows(x, dims, torch.int64)
    return rows.result(out, rows.sum(same, as_type(x, torch.bool)))


def _logical(op: str) -> Rule:
    def rule(out: Spec, x: View, dims: Dims = None, keepdim: bool = False) -> View:
        rows = RowWise(x, dims, torch.bool)
        return rows.result(out, rows.reduce(op, same, x))

    return rule


lowers(aten.any.default, aten.any.dim, aten.any.dims)(_logical("or"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(_logical("and"))


def _extreme(op: str, x: View, dims: Dims) -> tuple[RowWise, View]:
    rows = _rows(x, dims)
    if rows.length == 0:
        raise Rejected(f"an empty row has no {op}")
    return rows, rows.reduce(op, same, x)


def _first_position(rows: RowWise, x: View, extreme: View) -> View:
    """Where in its row, counted in logical order, the extreme first occurs. A NaN is the extreme of its row."""
    dtype = position_type(rows.length)

    def candidate(i: Indices) -> Expr:
        value = element(x, i, rows.dtype)
        found = value.eq(extreme[i]) | is_nan(value) if x.dtype.is_floating_point else value.eq(extreme[i])
        return where(found, iota(flatten([i[dim] for dim in rows.dims], rows.extents), dtype), identity("min", dtype))

    return RowWise(x, rows.dims, dtype).reduce("min", same, computed(x.shape, dtype, candidate))


def _register_extreme(op: str, packet: Any, over_dims: Any, position_only: Any) -> None:
    @lowers(packet.default, over_dims.default)
    def value(out: Spec, x: View, dims: Dims = None, keepdim: bool = False) -> View:
        rows, extreme = _extreme(op, x, dims)
        return rows.result(out, extreme)

    @lowers(position_only.default)
    def position(out: Spec, x: View, dim: int | None = None, keepdim: bool = False) -> View:
        rows, extreme = _extreme(op, x, dim)
        return rows.result(out, _first_position(rows, x, extreme))

    @lowers(packet.dim)
    def both(outs: tuple[Spec, Spec], x: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
        rows, extreme = _extreme(op, x, dim)
        return rows.result(outs[0], extreme), rows.result(outs[1], _first_position(rows, x, extreme))


_register_extreme("max", aten.max, aten.amax, aten.argmax)
_register_extreme("min", aten.min, aten.amin, aten.argmin)


@lowers(aten.aminmax.default)
def aminmax(outs: tuple[Spec, Spec], x: View, dim: int | None = None, keepdim: bool = False) -> tuple[View, View]:
    (rows, low), (_, high) = _extreme("min", x, dim), _extreme("max", x, dim)
    return rows.result(outs[0], low), rows.result(outs[1], high)


def _spread(root: bool, with_mean: bool) -> Rule:
    def rule(out: Any, x: View, dims: Dims = None, correction: "Scalar | None" = None, keepdim: bool = False) -> Any:
        require_floats(x)
        # Eager's CPU kernel works in float64, where no square overflows or vanishes. Nor do float16's in float32.
        on_cpu = (out[0] if with_mean else out).device.type == "cpu"
        rows = _rows(x, dims, torch.float64 if on_cpu and x.dtype != torch.float16 else None)
        mean, squares = rows.moments(x)
        freedom = greatest(rows.count - element(1 if correction is None else correction, (), rows.dtype), 0)
        spread = rows.per_row(lambda squares: sqrt(squares / freedom) if root else squares / freedom, squares)
        return (rows.result(out[0], spread), rows.result(out[1], mean)) if with_mean else rows.result(out, spread)

    return rule


lowers(aten.var.correction)(_spread(root=False, with_mean=False))
lowers(aten.std.correction)(_spread(root=True, with_mean=False))
lowers(aten.var_mean.correction)(_spread(root=False, with_mean=True))
lowers(aten.std_mean.correction)(_spread(root=True, with_mean=True))


@lowers(aten.linalg_vector_norm.default)
@lowers(aten.norm.Scalar, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(
    out: Spec, x: View, order: "Scalar | None" = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> View:
    require_floats(x, out)
    rows, p = _rows(x, dims, opmath(out.dtype)), 2 if order is None else number(order, "the order")
    if rows.length == 0 and (p < 0 or p == math.inf):
        raise Rejected(f"an empty row has no norm of order {p}")
    if p == 0:
        return rows.result(out, rows.sum(lambda x: x.ne(0), x))
    if math.isinf(p) or rows.length == 1:
        return rows.result(out, rows.reduce("max" if p > 0 else "min", abs, x))
    total = rows.sum(lambda x: power(x if p == 2 else abs(x), p), x)
    return rows.result(out, rows.per_row(lambda total: power(total, 1 / p), total))


@lowers(aten.logsumexp.default)
def logsumexp(out: Spec, x: View, dims: Dims, keepdim: bool = False) -> View:
    rows = _rows(x, dims, opmath(out.dtype))
    shift = rows.per_row(lambda peak: where(is_inf(peak), 0, peak), rows.reduce("max", same, x))
    total = rows.sum(lambda x, shift: exp(x - shift), x, shift)
    return rows.result(out, rows.per_row(lambda total, shift: log(total) + shift, total, shift))


def _cumulative(op: str) -> Rule:
    def rule(out: Spec, x: View, dim: int, dtype: Any = None) -> View:
        if x.rank == 0:
            return as_type(x, out.dtype)
        dim = dim_of(dim, x.rank)
        length = hint(x.shape[dim])
        if out.device.type == "cuda" and length > 1 << 16 and hint(x.numel) < 32 * length:  # One block scans a row.
            raise Rejected("a scan of a few very long rows is faster in eager")
        # Eager's CPU kernel keeps a float32 running total in float64.
        running = torch.float64 if (out.device.type, out.dtype) == ("cpu", torch.float32) else opmath(out.dtype)

        def at(i: Indices) -> Expr:
            return scan(op, x.shape[dim], i[dim], lambda k: x[with_item(i, dim, k)].to(out.dtype).to(running))

        return computed(out.shape, out.dtype, at)

    return rule


lowers(aten.cumsum.default)(_cumulative("add"))
lowers(aten.cumprod.default)(_cumulative("mul"))
