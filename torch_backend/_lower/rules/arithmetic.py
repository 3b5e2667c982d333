"""Sums, products, quotients, remainders and powers."""

import math
from collections.abc import Callable

import torch
from torch._inductor import inductor_prims

from torch_backend._ir.expr import Check, Const, Expr, Failure, Operand, apply, const, where
from torch_backend._ir.view import HostScalar, View, computed
from torch_backend._lower.formulas.elementwise import (
    Formula,
    Scalar,
    Value,
    copysign,
    element,
    elementwise,
    fitting,
    floor,
    fma,
    opmath,
    pointwise,
    promoting,
    require_floats,
    scaled,
    sqrt,
)
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend.errors import Rejected

ZERO_DIVISION = Failure(RuntimeError, "ZeroDivisionError")


def _is_number(x: Value) -> bool:
    return isinstance(x, HostScalar) or not isinstance(x, View)


def _keeps_precision(out: Spec, x: Value, is_second: bool = True) -> bool:
    """Whether eager takes an operand to float32 directly, rather than through the half type of the result."""
    if out.device.type == "cpu":
        return out.dtype.is_floating_point and is_second and (not isinstance(x, View) or x.numel == 1)
    return out.dtype.is_floating_point and _is_number(x)


def _binary(out: Spec, formula: Formula, a: Value, b: Value) -> View:
    wide = opmath(out.dtype)
    first, second = (wide if _keeps_precision(out, x, bool(n)) else out.dtype for n, x in enumerate((a, b)))
    return computed(
        out.shape, out.dtype, lambda i: formula(element(a, i, first).to(wide), element(b, i, second).to(wide))
    )


def _add_multiple(out: Spec, a: Value, b: Value, alpha: Scalar) -> View:
    def formula(a: Expr, b: Expr) -> Expr:
        if alpha in (1, -1):
            return a + b if alpha == 1 else a - b
        factor = element(alpha, (), a.dtype)
        return fma(b, factor, a) if a.dtype.is_floating_point else a + b * factor

    fitting(alpha, out.dtype)
    if out.device.type == "cpu":  # Its sums round every operand, unlike its products.
        return elementwise(out, formula, a, b)
    return _binary(out, formula, a, b)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(out: Spec, a: Value, b: Value, alpha: Scalar = 1) -> View:
    return _add_multiple(out, a, b, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(out: Spec, a: Value, b: Value, alpha: Scalar = 1) -> View:
    if any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (a, b)):
        raise Rejected("booleans cannot be subtracted", "use ^ or ~")
    return _add_multiple(out, a, b, -alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(out: Spec, a: Value, b: Value, alpha: Scalar = 1) -> View:
    return sub(out, b, a, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(out: Spec, a: Value, b: Value) -> View:
    return _binary(out, lambda a, b: a * b, a, b)


@pointwise(aten.addcmul.default)
def addcmul(x: Expr, a: Expr, b: Expr, value: Operand = 1) -> Expr:
    return multiply_add(scaled(a, value), b, x)  # Eager's is an FMA too, whose product does not overflow.


@promoting(inductor_prims.fma)
def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """Dynamo writes `add_` and `addcmul_` with this."""
    return fma(a, b, c) if a.dtype.is_floating_point else a * b + c


@pointwise(aten.addcdiv.default, floats=True)
def addcdiv(x: Expr, a: Expr, b: Expr, value: Operand = 1) -> Expr:
    return x + scaled(a, value) / b


@lowers(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(out: Spec, start: View, end: View, weight: Value) -> View:
    def formula(start: Expr, end: Expr, weight: Expr) -> Expr:
        near = abs(weight) < 0.5  # Measuring from the nearer end makes both ends exact.
        return fma(where(near, weight, weight - 1), end - start, where(near, start, end))

    require_floats(out)
    return elementwise(out, formula, start, end, weight, dtype=opmath(out.dtype))


def _power_of_two(x: Expr) -> int | None:
    """n, if `x` is the constant 2**n."""
    fraction, exponent = math.frexp(x.value) if isinstance(x, Const) else (0, 0)
    return exponent - 1 if fraction == 0.5 and x is const(2 ** (exponent - 1), x.dtype) else None


def _true_divide(out: Spec, a: Value, b: Value) -> View:
    def formula(a: Expr, divisor: Expr) -> Expr:
        exponent = _power_of_two(divisor)
        exact = exponent is not None and abs(exponent) < 100
        # Eager's CUDA kernel multiplies by the reciprocal of any number, so the last bit differs from the CPU's.
        return a * (1 / divisor) if exact or (out.device.type == "cuda" and _is_number(b)) else a / divisor

    return _binary(out, formula, a, b)


def _dividing(out: Spec, formula: Formula) -> Formula:
    """On the CPU, an integer divisor of 0 is an error. On CUDA the result is unspecified."""
    if out.dtype == torch.bool:
        raise Rejected("booleans cannot be divided with rounding")
    if out.dtype.is_floating_point or out.device.type != "cpu":
        return formula
    return lambda a, b: formula(a, b if isinstance(b, Const) and b.value else Check(b.ne(0), b, ZERO_DIVISION, ()))


def _truncated_remainder(a: Expr, b: Expr) -> Expr:
    return apply("fmod" if a.dtype.is_floating_point else "rem", a, b)


def _overshoots(rest: Expr, b: Expr) -> Expr:
    """Whether the truncated quotient that left `rest` is above the floored one."""
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _floored_remainder(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point and _power_of_two(b) is not None:
        return a & (b - 1)
    rest = _truncated_remainder(a, b)
    return where(_overshoots(rest, b), rest + b, rest)


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point:
        if (exponent := _power_of_two(b)) is not None:
            return a >> exponent
        quotient = apply("quot", a, b)
        return where(_overshoots(a - quotient * b, b), quotient - 1, quotient)
    # floor(a / b) is wrong where the quotient rounds up to an integer. This is Python's way.
    rest = apply("fmod", a, b)
    quotient = (a - rest) / b
    quotient = where(_overshoots(rest, b), quotient - 1, quotient)
    nearest = where(quotient - floor(quotient) > 0.5, floor(quotient) + 1, floor(quotient))
    return where(b.eq(0), a / b, where(quotient.eq(0), copysign(0, a / b), nearest))


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(out: Spec, a: Value, b: Value) -> View:
    return _binary(out, _dividing(out, _floored_quotient), a, b)


@lowers(aten.div.Tensor, aten.true_divide.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(out: Spec, a: Value, b: Value, rounding_mode: str | None = None) -> View:
    if rounding_mode == "floor":
        return floor_divide(out, a, b)
    if rounding_mode is None:
        return _true_divide(out, a, b)
    if not out.dtype.is_floating_point:
        return elementwise(out, _dividing(out, lambda a, b: apply("quot", a, b)), a, b)
    rounded = opmath(out.dtype) if _keeps_precision(out, b) else out.dtype
    return _binary(out, lambda a, b: apply("trunc", (a / b).to(rounded)), a, b)


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(out: Spec, a: Value, b: Value) -> View:
    return elementwise(out, _dividing(out, _floored_remainder), a, b)


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(out: Spec, a: Value, b: Value) -> View:
    return elementwise(out, _dividing(out, _truncated_remainder), a, b)


# The exponents that eager does not send to pow(). They differ from it at -0.0 and -inf.
_SPECIAL_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _whole_power(x: Expr, n: int) -> Expr:
    if n < 2:
        return x if n else const(1, x.dtype)
    root = _whole_power(x, n // 2)
    return root * root * x if n % 2 else root * root


def power(x: Expr, exponent: float) -> Expr:
    if exponent in (0, 1, 2, 3) or not x.dtype.is_floating_point:
        return _whole_power(x, int(exponent))
    return _SPECIAL_POWERS[exponent](x) if exponent in _SPECIAL_POWERS else apply("pow", x, exponent)


@promoting(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def tensor_power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_floating_point:
        return apply("pow", base, exponent)
    result: Expr = const(1, base.dtype)
    square = base
    for bit in range(8 * base.dtype.itemsize - 1):
        result, square = where((exponent & (1 << bit)).ne(0), result * square, result), square * square
    return where((exponent < 0) & abs(base).ne(1), 0, result)


@lowers(aten.pow.Tensor_Scalar)
def scalar_power(out: Spec, x: View, exponent: Scalar) -> View:
    if not isinstance(exponent, int | float):
        return elementwise(out, tensor_power, x, exponent)
    if exponent < 0 and not out.dtype.is_floating_point:
        raise Rejected("integers cannot be raised to negative integer powers")
    if abs(exponent) == 0.5 and (out.device.type, out.dtype) == ("cpu", torch.float16):  # Eager calls pow() for these.
        return elementwise(out, tensor_power, x, exponent)
    rounded = const(fitting(exponent, out.dtype), out.dtype).value if out.dtype.is_floating_point else exponent
    return elementwise(out, lambda x: power(x, rounded), x)
