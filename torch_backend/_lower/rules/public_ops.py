"""The ops of `torch_backend.ops`."""

from collections.abc import Sequence

import torch

from torch_backend._ir.dtypes import extremes
from torch_backend._ir.expr import Check, Const, Expr, Failure, cases, const, iota, where
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.elementwise import clamped, elementwise
from torch_backend._lower.table import Spec, lowers
from torch_backend._ops.fixed_point import BAD_SHIFT, GREATEST_SHIFT, LEAST_SHIFT
from torch_backend._ops.shapes import MISMATCH, NEGATIVE

ONE: Const = const(1, torch.int64)


def _scaled(value: Expr, multiplier: Expr, shift: Expr, rounding: str) -> Expr:
    allowed = (shift >= LEAST_SHIFT) & (shift <= GREATEST_SHIFT)
    shift = Check(allowed, where(allowed, shift, LEAST_SHIFT), Failure(ValueError, BAD_SHIFT), (shift,))
    half = ONE << (shift - 1)
    if rounding == "double":
        nudge = (shift > 31).to(torch.int64) << 30
        half = where(value >= 0, half + nudge, half - nudge)
    return ((value * multiplier + half) >> shift).to(torch.int32)


@lowers(torch.ops.restride.apply_scale.default)
def apply_scale(out: Spec, value: View, multiplier: View, shift: View, rounding: str) -> View:
    return elementwise(out, lambda v, m, s: _scaled(v, m, s, rounding), value, multiplier, shift, dtype=torch.int64)


@lowers(torch.ops.restride.rescale.default)
def rescale(
    out: Spec, x: View, multiplier: View, shift: View, zero_in: View, zero_out: View, dtype: torch.dtype, rounding: str
) -> View:
    def formula(x: Expr, multiplier: Expr, shift: Expr, zero_in: Expr, zero_out: Expr) -> Expr:
        return clamped(_scaled(x - zero_in, multiplier, shift, rounding).to(torch.int64) + zero_out, *extremes(dtype))

    return elementwise(out, formula, x, multiplier, shift, zero_in, zero_out, dtype=torch.int64)


@lowers(torch.ops.restride.broadcast_shapes.default)
def broadcast_shapes(out: Spec, shapes: Sequence[View]) -> View:
    def at(i: Indices) -> Expr:
        axis = iota(i[0])
        result: Expr = ONE
        for shape in shapes:
            place = i[0] - (out.shape[0] - shape.shape[0])  # Shapes align at their ends.
            extent = ONE if shape.shape[0] == 0 else cases(place, shape[(place,)], ONE)
            extent = Check(extent >= 0, extent, Failure(RuntimeError, NEGATIVE), (axis, extent))
            agree = result.eq(extent) | result.eq(1) | extent.eq(1)
            merged = where(result.eq(1), extent, result)
            result = Check(agree, merged, Failure(RuntimeError, MISMATCH), (axis, result, extent))
        return result

    return computed(out.shape, out.dtype, at)
