"""Softmax and its logarithm, forward and backward."""

import math
from typing import Any

from torch_backend._ir.expr import where
from torch_backend._ir.view import View
from torch_backend._lower.formulas.elementwise import as_type, exp, log, opmath, require_floats
from torch_backend._lower.formulas.rowwise import RowWise, same
from torch_backend._lower.table import Spec, aten, lowers


def _normalized(out: Spec, rows: RowWise, weights: View, total: View) -> View:
    return rows.each(lambda w, share: w * share, weights, rows.per_row(lambda total: 1 / total, total), dtype=out.dtype)


@lowers(aten._softmax.default)
def softmax(out: Spec, x: View, dim: int, half_to_float: bool) -> View:
    require_floats(x)
    rows = RowWise(x, dim)
    weights = rows.each(lambda x, peak: exp(x - peak), x, rows.reduce("max", same, x))
    return _normalized(out, rows, weights, rows.sum(same, weights))


@lowers(aten._safe_softmax.default)
def safe_softmax(out: Spec, x: View, dim: int, dtype: Any = None) -> View:
    """A row that is all -inf gives zeros rather than NaN."""
    require_floats(out)
    rows = RowWise(x, dim, opmath(out.dtype))
    x = as_type(x, out.dtype)
    peak = rows.per_row(lambda peak: where(peak.eq(-math.inf), 0, peak), rows.reduce("max", same, x))
    weights = rows.each(lambda x, peak: exp(x - peak), x, peak)
    total = rows.per_row(lambda total: where(total.eq(0), 1, total), rows.sum(same, weights))
    return _normalized(out, rows, weights, total)


@lowers(aten._log_softmax.default)
def log_softmax(out: Spec, x: View, dim: int, half_to_float: bool) -> View:
    require_floats(x)
    rows = RowWise(x, dim)
    peak = rows.reduce("max", same, x)
    log_total = rows.per_row(log, rows.sum(lambda x, peak: exp(x - peak), x, peak))
    return rows.each(lambda x, peak, log_total: x - peak - log_total, x, peak, log_total, dtype=out.dtype)


@lowers(aten._softmax_backward_data.default)
def softmax_backward(out: Spec, grad: View, y: View, dim: int, input_dtype: Any) -> View:
    rows = RowWise(y, dim)
    average = rows.sum(lambda grad, y: grad * y, grad, y)
    return rows.each(lambda grad, y, average: y * (grad - average), grad, y, average, dtype=out.dtype)


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(out: Spec, grad: View, y: View, dim: int, input_dtype: Any) -> View:
    rows = RowWise(y, dim)
    return rows.each(lambda grad, y, total: grad - exp(y) * total, grad, y, rows.sum(same, grad), dtype=out.dtype)
