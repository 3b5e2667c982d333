"""The softmax that the rules and attention share."""

import math

import torch

from torch_backend._ir.expr import where
from torch_backend._ir.view import View
from torch_backend._lower.formulas.elementwise import as_type, exp, opmath
from torch_backend._lower.formulas.rowwise import RowWise, same


def normalized(rows: RowWise, weights: View, total: View, dtype: torch.dtype) -> View:
    return rows.each(lambda w, share: w * share, weights, rows.per_row(lambda total: 1 / total, total), dtype=dtype)


def softmax_or_zeros(x: View, dim: int, dtype: torch.dtype) -> View:
    """A row that is all -inf gives zeros rather than NaN."""
    rows = RowWise(x, dim, opmath(dtype))
    x = as_type(x, dtype)
    peak = rows.per_row(lambda peak: where(peak.eq(-math.inf), 0, peak), rows.reduce("max", same, x))
    weights = rows.each(lambda x, peak: exp(x - peak), x, peak)
    total = rows.per_row(lambda total: where(total.eq(0), 1, total), rows.sum(same, weights))
    return normalized(rows, weights, total, dtype)
