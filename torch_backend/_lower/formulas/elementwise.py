"""What the rules that compute share: eager's type promotion, and formulas over broadcast operands."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, Operand, apply, const, iota, where
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.table import Spec, lowers
from torch_backend._symbolic.index import Index
from torch_backend.errors import Rejected

Scalar: TypeAlias = "float | Index"
Value: TypeAlias = "View | Scalar"
Formula = Callable[..., Expr]
F = TypeVar("F", bound=Formula)


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type in which one op does its arithmetic."""
    return torch.int32 if dtype == torch.bool else wide(dtype)


def common_type(*operands: Value) -> torch.dtype:
    """Eager's promotion: a rank-0 tensor, and then a number, counts only if it is of a higher kind."""

    def tier(x: Value) -> int:
        return 2 if not isinstance(x, View) else int(x.rank == 0)

    def dtype_of(x: Value) -> torch.dtype:
        if isinstance(x, View):
            return x.dtype
        return torch.bool if isinstance(x, bool) else torch.get_default_dtype() if isinstance(x, float) else torch.int64

    result = torch.bool
    for level in range(3):
        dtype = functools.reduce(torch.promote_types, (dtype_of(x) for x in operands if tier(x) == level), torch.bool)
        if result == torch.bool or (dtype.is_floating_point and not result.is_floating_point):
            result = dtype
    return result


def element(x: Value, index: Indices, dtype: torch.dtype) -> Expr:
    """The element of `x` that broadcasting puts at `index`, as a `dtype`."""
    if isinstance(x, View):
        return x[index[len(index) - x.rank :]].to(dtype)
    return iota(x).to(dtype) if isinstance(x, Index) else const(x, dtype)


def as_type(x: View, dtype: torch.dtype) -> View:
    return x if x.dtype == dtype else computed(x.shape, dtype, x.__getitem__)


def elementwise(out: Spec, formula: Formula, *operands: "Value | None", dtype: torch.dtype | None = None) -> View:
    """`formula` of the operands, each rounded to `dtype` (the result's by default) and then widened."""
    common = dtype or out.dtype

    def at(i: Indices) -> Expr:
        return formula(*(None if x is None else element(x, i, common).to(opmath(common)) for x in operands))

    return computed(out.shape, out.dtype, at)


def pointwise(*ops: Any, floats: bool = False, with_place: bool = False) -> Callable[[F], F]:
    """Register a formula as a rule. Tensors reach it as elements; parameters such as a slope stay as they are.

    `with_place`, it first gets the result's `Spec` and the indices, for an op whose loops in eager differ.
    """

    def register(formula: F) -> F:
        @lowers(*ops)
        def rule(out: Spec, *args: Any, **kwargs: Any) -> View:
            if floats:
                require_floats(out)

            def at(i: Indices) -> Expr:
                def given(x: Any) -> Any:
                    return element(x, i, opmath(out.dtype)) if isinstance(x, View | Index) else x

                place = (out, i) if with_place else ()
                return formula(*place, *map(given, args), **{name: given(x) for name, x in kwargs.items()})

            return computed(out.shape, out.dtype, at)

        return formula

    return register


def promoting(*ops: Any) -> Callable[[F], F]:
    """Register a formula whose arguments, tensors or numbers, all take the result's type."""

    def register(formula: F) -> F:
        lowers(*ops)(lambda out, *operands: elementwise(out, formula, *operands))
        return formula

    return register


def require_floats(*tensors: View | Spec) -> None:
    for tensor in tensors:
        if not tensor.dtype.is_floating_point:
            raise Rejected(f"it is fused for floating-point tensors, not {tensor.dtype}")


def fitting(value: Any, dtype: torch.dtype) -> Any:
    """A number that eager converts with a check for overflow. If it would not pass, eager gets to say so."""
    if isinstance(value, int | float) and dtype != torch.bool:
        if dtype.is_floating_point:
            fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
        else:
            limits = torch.iinfo(dtype)
            fits = (limits.min or (-limits.max if isinstance(value, int) else 0)) <= value <= limits.max
        if not fits:
            raise Rejected(f"{value} does not fit in {dtype}", "use a value within the type's range")
    return value


def fill_value(value: Any, dtype: torch.dtype) -> Expr:
    if not isinstance(value, int | float | Index):
        raise Rejected("the fill value is not a constant real number")
    return element(fitting(value, dtype), (), dtype)


def number(value: Any, name: str) -> float:
    """A parameter that chooses the formula, and so must be known in tracing."""
    if isinstance(value, Index):
        raise Rejected(f"{name} is symbolic", f"pass {name} as a constant")
    return value


def _function(op: str) -> Formula:
    return functools.partial(apply, op)


exp, expm1, log, log1p, sqrt, tanh, erf = map(_function, "exp expm1 log log1p sqrt tanh erf".split())
floor, fma, copysign, greatest, least = map(_function, "floor fma copysign max min".split())


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def is_inf(x: Expr) -> Expr:
    return abs(x).eq(math.inf)


def scaled(x: Expr, factor: Operand) -> Expr:
    """`x * factor`, without the work for a parameter left at 1."""
    return x if factor == 1 or factor is const(1, wide(x.dtype)) else x * factor


def clamped(x: Expr, low: "Operand | None", high: "Operand | None") -> Expr:
    """For bounds that are not NaN. It keeps the NaN and the -0.0 of `x`, and is cheaper than `min` and `max`."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)
