"""Extents as steps of a program, each of which does one operation.

2*s0*s1 + 1    =>    size0 = s0 * s1;  size1 = size0 * 2;  size2 = size1 + 1
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy

from torch_backend._ir.program import ComputeSize, Integer, Ref
from torch_backend._symbolic.extents import FloorQuotient, IfNonnegative, Truncated, to_sympy
from torch_backend._symbolic.index import Extent


class SizeSteps:
    """Gives each step to `add` once, before its first use. A run leaves what is no polynomial to the `outer` steps."""

    def __init__(self, add: Callable[[ComputeSize], None], prefix: str, outer: "SizeSteps | None" = None) -> None:
        self._add, self._prefix, self._outer = add, prefix, outer
        self._steps: dict[tuple[Any, ...], Ref] = {}
        self._values: dict[sympy.Expr, Integer] = {}

    def of(self, extent: Extent) -> Integer:
        return extent if isinstance(extent, int) else self._value(to_sympy(extent))

    def _value(self, x: sympy.Expr) -> Integer:
        if x not in self._values:
            self._values[x] = self._computed(x)
        return self._values[x]

    def _computed(self, x: sympy.Expr) -> Integer:
        match x:
            case int() | sympy.Integer():
                return int(x)
            case sympy.Symbol():
                return Ref(x.name)
            case Truncated():
                return self._outer._value(x) if self._outer else self._step("evaluate", *x.args)
            case FloorQuotient():
                return self._step("divide", *map(self._value, x.args))
            case IfNonnegative():
                return self._step("pick", *map(self._value, x.args))
        assert x.is_Add or x.is_Mul or x.is_Pow, f"{x} is not an extent"
        operands = [x.base] * int(x.exp) if x.is_Pow else reversed(x.args)  # Constants last, so that more is shared.
        step = functools.partial(self._step, "add" if x.is_Add else "multiply")
        return functools.reduce(step, map(self._value, operands))

    def _step(self, op: Any, *operands: Any) -> Integer:
        if (op, operands) not in self._steps:
            self._steps[op, operands] = Ref(name := f"{self._prefix}{len(self._steps)}")
            self._add(ComputeSize(name, op, operands))
        return self._steps[op, operands]
