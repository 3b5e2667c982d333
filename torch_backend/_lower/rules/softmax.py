"""Softmax and its logarithm, forward and backward."""

from typing import Any

from torch_backend._ir.view import View
from torch_backend._lower.formulas.elementwise import exp, log, require_floats
from torch_backend._lower.formulas.rowwise import RowWise, same
from torch_backend._lower.formulas.softmaxes import normalized, softmax_or_zeros
from torch_backend._lower.table import Spec, aten, lowers


@lowers(aten._softmax.default)
def softmax(out: Spec, x: View, dim: int, half_to_float: bool) -> View:
    require_floats(x)
    rows = RowWise(x, dim)
    weights = rows.each(lambda x, peak: exp(x - peak), x, rows.reduce("max", same, x))
    return normalized(rows, weights, rows.sum(same, weights), out.dtype)


@lowers(aten._safe_softmax.default)
def safe_softmax(out: Spec, x: View, dim: int, dtype: Any = None) -> View:
    require_floats(out)
    return softmax_or_zeros(x, dim, out.dtype)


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
