"""Signs, rounding and the functions of a math library."""

import functools
import math

from torch_backend._ir.expr import Expr, apply, const, where
from torch_backend._ir.view import Indices, View
from torch_backend._lower.formulas.eager_loops import in_vector_loop
from torch_backend._lower.formulas.elementwise import (
    Formula,
    clamped,
    copysign,
    elementwise,
    exp,
    greatest,
    is_inf,
    is_nan,
    log,
    log1p,
    opmath,
    pointwise,
    promoting,
    require_floats,
    sqrt,
)
from torch_backend._lower.table import Spec, aten, lowers

_SAME_NAME = (
    "neg abs sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erf erfc lgamma atan2 hypot"
)
for _name in _SAME_NAME.split():
    promoting(getattr(aten, _name).default)(functools.partial(apply, _name))


def _rounding(op: str) -> Formula:
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc", "round"):
    promoting(getattr(aten, _name).default)(_rounding(_name))

promoting(aten.reciprocal.default)(lambda x: 1 / x)
promoting(aten.rsqrt.default)(lambda x: 1 / sqrt(x))
promoting(aten.deg2rad.default)(lambda x: x * (math.pi / 180))
promoting(aten.rad2deg.default)(lambda x: x * (180 / math.pi))
promoting(aten.copysign.Tensor, aten.copysign.Scalar)(copysign)
pointwise(aten.frac.default, floats=True)(lambda x: x - apply("trunc", x))


@promoting(aten.sign.default, aten.sgn.default)
def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, const(0, x.dtype)))


@pointwise(aten.round.decimals, floats=True)
def round_to_decimals(x: Expr, decimals: int) -> Expr:
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals >= 0 else apply("round", x / scale) * scale


@promoting(aten.sinc.default)
def sinc(x: Expr) -> Expr:
    return where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi))


@promoting(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def xlogy(x: Expr, y: Expr) -> Expr:
    return where(x.eq(0) & ~is_nan(y), 0, x * log(y))


@promoting(aten.special_xlog1py.default, aten.special_xlog1py.self_scalar, aten.special_xlog1py.other_scalar)
def xlog1py(x: Expr, y: Expr) -> Expr:
    return where(x.eq(0) & ~is_nan(y), 0, x * log1p(y))


@pointwise(aten.logaddexp.default, floats=True)
def logaddexp(a: Expr, b: Expr) -> Expr:
    return where(is_inf(a) & a.eq(b), a, greatest(a, b) + log1p(exp(-abs(a - b))))


@pointwise(aten.logaddexp2.default, floats=True)
def logaddexp2(a: Expr, b: Expr) -> Expr:
    return where(is_inf(a) & a.eq(b), a, greatest(a, b) + log1p(apply("exp2", -abs(a - b))) * (1 / math.log(2)))


def _logit_bounds(out: Spec, eps: float) -> tuple[Expr, Expr]:
    """The CPU rounds them to a half type, where the upper one may be 1."""
    dtype = out.dtype if out.device.type == "cpu" else opmath(out.dtype)
    low = const(eps, dtype).to(opmath(dtype))
    return low, (1 - low).to(dtype).to(opmath(dtype))


@pointwise(aten.logit.default, with_place=True)
def logit(out: Spec, i: Indices, x: Expr, eps: float | None = None) -> Expr:
    if eps is not None and eps >= 0:
        low, high = _logit_bounds(out, eps)
        x = where(x < low, low, clamped(x, None, high))
    return log(x / (1 - x))


@pointwise(aten.logit_backward.default, floats=True, with_place=True)
def logit_backward(out: Spec, i: Indices, grad: Expr, x: Expr, eps: float | None = None) -> Expr:
    slope = grad / (x * (1 - x))
    if eps is None or eps < 0:
        return where((x < 0) | (x > 1), math.nan, slope)
    low, high = _logit_bounds(out, eps)
    is_vector = in_vector_loop(out, i, has_avx512_form=True)  # That loop counts a NaN as clamped.
    return where(is_vector, where((x >= low) & (x <= high), slope, 0), where((x < low) | (x > high), 0, slope))


@lowers(aten.ldexp.Tensor)
def ldexp(out: Spec, x: View, exponent: View) -> View:
    def formula(x: Expr, n: Expr) -> Expr:
        if exponent.dtype.is_floating_point:
            return x * apply("exp2", n)
        third = apply("trunc", n / 3)  # 2**n alone may overflow where the product does not.
        return x * apply("exp2", third) * apply("exp2", third) * apply("exp2", n - 2 * third)

    require_floats(out)
    return elementwise(out, formula, x, exponent)
