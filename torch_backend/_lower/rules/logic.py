"""Comparisons, logical and bit operations, and choices between values."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_backend._ir.expr import Const, Expr, const, where
from torch_backend._ir.view import View, computed
from torch_backend._lower.formulas.elementwise import (
    Formula,
    Value,
    clamped,
    common_type,
    copysign,
    element,
    elementwise,
    fitting,
    greatest,
    is_inf,
    is_nan,
    least,
    promoting,
)
from torch_backend._lower.table import Rule, Spec, aten, lowers
from torch_backend.errors import Rejected


def _comparison(formula: Formula) -> Rule:
    return lambda out, a, b: elementwise(out, formula, a, b, dtype=common_type(a, b))


def _bitwise(formula: Formula, dtype: torch.dtype | None = None) -> Rule:
    """Unlike `elementwise`, this leaves booleans as they are."""

    def rule(out: Spec, *operands: Value) -> View:
        if out.dtype.is_floating_point:
            raise Rejected("floating-point tensors have no bit operations")
        return computed(out.shape, out.dtype, lambda i: formula(*(element(x, i, dtype or out.dtype) for x in operands)))

    return rule


def _float_test(formula: Formula, otherwise: Formula = lambda x: const(False, torch.bool)) -> Rule:
    return lambda out, x: elementwise(out, formula if x.dtype.is_floating_point else otherwise, x, dtype=x.dtype)


_COMPARISONS: dict[Any, Formula] = {
    aten.eq: Expr.eq,
    aten.ne: Expr.ne,
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
}
for _op, _formula in _COMPARISONS.items():
    lowers(_op.Tensor, _op.Scalar)(_comparison(_formula))

for _name, _formula in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    _op = getattr(aten, f"bitwise_{_name}")
    lowers(_op.Tensor, _op.Scalar, _op.Scalar_Tensor)(_bitwise(_formula))
    lowers(getattr(aten, f"logical_{_name}").default)(_bitwise(_formula, torch.bool))
lowers(aten.bitwise_not.default)(_bitwise(operator.invert))
lowers(aten.logical_not.default)(_bitwise(operator.invert, torch.bool))

lowers(aten.isnan.default)(_float_test(is_nan))
lowers(aten.isinf.default)(_float_test(is_inf))
lowers(aten.isposinf.default)(_float_test(lambda x: x.eq(math.inf)))
lowers(aten.isneginf.default)(_float_test(lambda x: x.eq(-math.inf)))
lowers(aten.signbit.default)(_float_test(lambda x: copysign(1, x) < 0, lambda x: x < 0))


def _shift(packet: Any, dunder: Any, formula: Callable[[Expr, Expr, Expr], Expr]) -> None:
    """A count that is negative, or not below the width, shifts every bit out."""

    @lowers(packet.Tensor, packet.Tensor_Scalar, packet.Scalar_Tensor, dunder.Tensor, dunder.Scalar)
    def rule(out: Spec, a: Value, b: Value) -> View:
        if out.dtype.is_floating_point or out.dtype == torch.bool:
            raise Rejected(f"{out.dtype} cannot be shifted")
        width = 8 * out.dtype.itemsize

        def shifted(a: Expr, count: Expr) -> Expr:
            allowed = (
                const(0 <= count.value < width, torch.bool) if isinstance(count, Const) else (count & -width).eq(0)
            )
            return formula(a, where(allowed, count, 8 * a.dtype.itemsize - 1), allowed)

        return elementwise(out, shifted, a, b)


_shift(aten.bitwise_left_shift, aten.__lshift__, lambda a, count, allowed: where(allowed, a << count, 0))
_shift(aten.bitwise_right_shift, aten.__rshift__, lambda a, count, allowed: a >> count)


@lowers(aten.where.self)
def choose(out: Spec, condition: View, a: Value, b: Value) -> View:
    return computed(
        out.shape,
        out.dtype,
        lambda i: where(element(condition, i, torch.bool), element(a, i, out.dtype), element(b, i, out.dtype)),
    )


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(out: Spec, x: View, mask: View, value: Value) -> View:
    return choose(out, mask, fitting(value, out.dtype), x)


promoting(aten.maximum.default, aten.clamp_min.Tensor)(greatest)
promoting(aten.minimum.default, aten.clamp_max.Tensor)(least)
promoting(aten.fmax.default)(lambda a, b: where((a > b) | is_nan(b), a, b))
promoting(aten.fmin.default)(lambda a, b: where((a < b) | is_nan(b), a, b))
promoting(aten.heaviside.default)(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))


@lowers(aten.clamp.Tensor)
def clamp_to_tensors(out: Spec, x: View, low: "Value | None" = None, high: "Value | None" = None) -> View:
    def formula(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
        x = x if low is None else greatest(x, low)
        return x if high is None else least(x, high)

    return elementwise(out, formula, x, low, high)


@lowers(aten.clamp.default, aten.clamp_min.default)
def clamp(out: Spec, x: View, low: "Value | None" = None, high: "Value | None" = None) -> View:
    if any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high)):
        return clamp_to_tensors(out, x, low, high)
    return elementwise(out, clamped, x, fitting(low, out.dtype), fitting(high, out.dtype))


@lowers(aten.clamp_max.default)
def clamp_max(out: Spec, x: View, high: Value) -> View:
    return clamp(out, x, None, high)


@lowers(aten.nan_to_num.default)
def nan_to_num(
    out: Spec, x: View, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> View:
    if not x.dtype.is_floating_point:
        return elementwise(out, lambda x: x, x)
    largest = torch.finfo(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf

    def formula(x: Expr) -> Expr:
        return where(is_nan(x), 0 if nan is None else nan, where(x.eq(math.inf), high, where(x.eq(-math.inf), low, x)))

    return elementwise(out, formula, x)
