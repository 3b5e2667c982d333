"""Extents as sympy expressions, which is the form that they have in a program."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy

from torch_backend._symbolic.index import Div, Extent, Pick, Size, Sum
from torch_backend._symbolic.node import find, replace


class FloorQuotient(sympy.Function):
    """`Div`. Unlike torch's FloorDiv it takes a divisor of 0, and spends no time on simplifying again."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Any, divisor: Any) -> Any:
        return dividend // (divisor or 1) if dividend.is_Integer and divisor.is_Integer else None


class IfNonnegative(sympy.Function):
    """`Pick`: the second argument if the first is not negative, and else the third."""

    is_integer = True

    @classmethod
    def eval(cls, condition: Any, then: Any, otherwise: Any) -> Any:
        return (then if condition >= 0 else otherwise) if condition.is_Integer else None


class Truncated(sympy.Function):
    """An expression of torch's that is no polynomial, such as a size times a float, as an int."""

    is_integer = True

    @classmethod
    def eval(cls, value: Any) -> Any:
        return sympy.Integer(int(value)) if value.is_Number else None


@functools.lru_cache(1 << 12)  # Extents share their parts, and sympy is slow to build them.
def to_sympy(extent: Extent) -> Any:
    """A static extent stays an int."""
    match extent:
        case Size():
            return extent.expr
        case Sum():
            return sympy.Add(*(sympy.Mul(factor, *map(to_sympy, atoms)) for atoms, factor in extent.terms))
        case Div():
            return FloorQuotient(to_sympy(extent.dividend), to_sympy(extent.divisor))
        case Pick():
            return IfNonnegative(*map(to_sympy, (extent.condition, extent.then, extent.otherwise)))
    assert isinstance(extent, int), f"{extent} is not known at launch"
    return extent


def value_of(extent: Extent, variables: Mapping[str, Any]) -> int:
    """`variables` has the value of each symbol, by its name."""

    def evaluated(size: Size) -> int:
        return int(size.expr.xreplace({s: sympy.Integer(variables[s.name]) for s in size.expr.free_symbols}))

    value = replace(extent, {size: evaluated(size) for size in find(Size, extent)})
    assert isinstance(value, int)
    return value
