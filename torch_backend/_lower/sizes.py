"""From torch's symbolic ints, which are sympy expressions, to extents.

One extent can arrive under several spellings that are equal only by the ShapeEnv's guards; they are unified here.
Each size keeps the expression that computes it at run time. Nothing here adds a guard.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy import functions

from torch_backend._ir.program import Define, Ref
from torch_backend._symbolic.extents import FloorQuotient, Truncated
from torch_backend._symbolic.index import Div, Extent, Index, Pick, Size, long_divide, product, terms_of, total
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.node import find, replace
from torch_backend._symbolic.ranges import ceil_div, maximum, minimum, nonnegative
from torch_backend.errors import Rejected

_UNKNOWN_HINT = 1024  # For a size that depends on data.
_MODULOS = (functions.Mod, functions.PythonMod, sympy.Mod)


class Sizes:
    def __init__(self) -> None:
        self._env: Any = None
        self._known: dict[sympy.Expr, Extent] = {}
        self._converted: dict[sympy.Expr, Extent] = {}  # Before unifying.
        self._bound: dict[sympy.Expr, Size] = {}
        self._equal: dict[Index, Extent] = {}

    def bind(self, value: Any, source: Ref) -> list[Define]:
        """Learn that `value` is found at `source`. Returns the assignment to make, if that is news."""
        if not isinstance(value, torch.SymInt):
            return []
        if value.node.is_nested_int():
            raise Rejected("the ragged size of a nested tensor is not a number")
        self._env, expr = value.node.shape_env, value.node.expr
        if expr in self._bound or expr.free_symbols <= self._bound.keys():
            return []
        symbol = expr if expr.is_Symbol else sympy.Symbol(f"derived{len(self._bound)}", integer=True)
        self._bound[expr] = self._size(symbol, expr, value.node.hint)
        return [Define(symbol.name, source)]

    def bind_tensor(self, tensor: torch.Tensor, source: Ref, as_traced: bool) -> list[Define]:
        """Its strides tell something only if it is laid out `as_traced`."""
        name, items = source.variable, source.items
        parts = [(size, Ref(name, items, "size", dim)) for dim, size in enumerate(tensor.shape)]
        parts += [(stride, Ref(name, items, "stride", dim)) for dim, stride in enumerate(tensor.stride()) if as_traced]
        return [binding for part in parts for binding in self.bind(*part)]

    def unify(self) -> None:
        """Call once the inputs are bound, and before any extent is asked for."""
        for guard in self._env.guards if self._env else ():
            if isinstance(guard.expr, sympy.Eq) and all(side.is_integer for side in guard.expr.args):
                try:
                    left, right = (self._unified(self._convert(self._env.replace(side))) for side in guard.expr.args)
                except Rejected:
                    continue
                self._equate(left - right)

    def _equate(self, zero: Extent) -> None:
        """Use `zero == 0` to get rid of a division or a choice."""
        atoms = [monomial[0] for monomial, factor in terms_of(zero) if len(monomial) == 1 and abs(factor) == 1]
        for atom in sorted(atoms, key=lambda atom: -atom.depth):
            sign, rest = long_divide(zero, atom)
            if sign not in (1, -1):
                continue
            value = -sign * rest
            if isinstance(atom, Size):
                step = math.gcd(*(factor for _, factor in terms_of(value)))
                if step < 2 or atom.least is None or atom not in find(Size, value):
                    continue
                value = step * Size(FloorQuotient(atom.expr, step), ceil_div(atom.least, step), atom.hint // step)
            elif atom in find(Div | Pick, value):  # type: ignore[arg-type]
                continue
            self._equal = {old: replace(new, {atom: value}) for old, new in self._equal.items()} | {atom: value}
            return

    def _unified(self, extent: Extent) -> Extent:
        return replace(replace(extent, self._equal), self._equal)

    def extent(self, value: int | torch.SymInt) -> Extent:
        if isinstance(value, int):
            return value
        expr = value.node.expr
        if expr not in self._known:
            # Only a literal 1 broadcasts, and a guard may have fixed an extent at 1 in a way that `unify` cannot use.
            is_one = value.node.hint == 1 and statically_known_true(value == 1)
            self._known[expr] = 1 if is_one else self._unified(self._convert(expr))
        return self._known[expr]

    def shape(self, values: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.extent, values))

    def _convert(self, expr: Any) -> Extent:
        if expr not in self._converted:
            self._converted[expr] = self._convert_anew(expr)
        return self._converted[expr]

    def _convert_anew(self, expr: Any) -> Extent:
        if expr.is_Integer:
            return int(expr)
        if expr in self._bound:
            return self._bound[expr]
        if expr.is_Symbol:
            raise Rejected("a size is not known when the op runs")
        if all(arg.is_integer for arg in expr.args) and expr.is_integer:
            args = [self._convert(arg) for arg in expr.args]
            if expr.is_Add or expr.is_Mul:
                return total(args) if expr.is_Add else product(args)
            if isinstance(expr, sympy.Pow | functions.PowByNatural) and isinstance(args[1], int) and args[1] >= 0:
                return product([args[0]] * args[1])
            if isinstance(expr, functions.Max | sympy.Max | functions.Min | sympy.Min):
                return functools.reduce(maximum if isinstance(expr, functions.Max | sympy.Max) else minimum, args)
            if isinstance(expr, (functions.FloorDiv, *_MODULOS)) and nonnegative(args[1]):
                return args[0] % args[1] if isinstance(expr, _MODULOS) else args[0] // args[1]
        if not expr.free_symbols <= self._bound.keys():
            raise Rejected("a size is not known when the op runs")
        example = expr.xreplace({symbol: sympy.Integer(self._bound[symbol].hint) for symbol in expr.free_symbols})
        return self._size(Truncated(expr), expr, int(example) if example.is_number else None)

    def _size(self, expr: sympy.Expr, traced: sympy.Expr, hint: int | None) -> Size:
        """A size that the program computes as `expr`, and that torch knows as `traced`."""
        lower = self._env.bound_sympy(traced).lower
        least = int(lower) if isinstance(lower, sympy.Integer) else None
        return Size(expr, least, _UNKNOWN_HINT if hint is None else int(hint))
