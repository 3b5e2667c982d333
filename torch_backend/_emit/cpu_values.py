"""C++ for the indices and values of one block of a CPU loop nest."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torch_backend._emit.rounding import has_short_nans, is_rounded, is_small_quotient
from torch_backend._ir.dtypes import NAMES, wide
from torch_backend._ir.expr import Apply, Cases, Check, Const, Expr, Failure, Iota, Load
from torch_backend._ir.nest import Vectors
from torch_backend._schedule.accesses import SHORT
from torch_backend._symbolic.index import Axis, Div, Index, Ix, Lookup, Pick, Sum, grouped, hint, product, total
from torch_backend._symbolic.node import Node
from torch_backend._symbolic.ranges import bounds


class Lines:
    """Indented text, the names of a kernel's arguments and loops, and fresh names for the rest."""

    def __init__(self, failures: list[Failure]) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.failures = failures
        self.names: dict[Node, str] = {}
        self.count = 0

    def add(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.add(opening)
        self.depth += 1
        yield
        self.depth -= 1
        self.add(closing)

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def let(self, kind: str, text: str) -> str:
        name = self.fresh("n" if kind == "i64" else "v")
        self.add(f"const {kind} {name} = {text};")
        return name


def literal(constant: Const) -> str:
    value = constant.value
    if constant.dtype == torch.bool:
        return str(-value)
    if not constant.dtype.is_floating_point:
        return integer(int(value))
    if not math.isfinite(value):
        return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"
    return repr(value)


def integer(value: int) -> str:
    return str(value) if abs(value) < 2**31 else f"{value}ll" if value > -(2**63) else f"({value + 1}ll - 1)"


class Values:
    """Prints each node once. Values are vectors along `axis`; `on` names the lanes in use, and `masked` says
    that it is a mask. What is computed under a mask or inside a branch is forgotten after it."""

    def __init__(self, out: Lines) -> None:
        self.out = out
        self.axis: Axis | None = None
        self.on = "1"
        self.masked = False
        self.unzipped: Mapping[Load, tuple[int, int]] = {}
        self.known: ChainMap[Any, str] = ChainMap()

    def hoist(self, statement: Vectors, axis: Axis) -> None:
        """Print what comes before the statement's loop, and from here on print vectors along `axis`."""
        for node in statement.hoisted:
            if isinstance(node, Expr):
                self.value(node)
            elif isinstance(node, Index):
                self.scalar(node)
        self.axis, self.on, self.unzipped = axis, "on", statement.unzipped

    def _once(self, key: Any, kind: str, make: Callable[[], str]) -> str:
        if key not in self.known:
            text = make()
            self.known[key] = text if text.isidentifier() else self.out.let(kind, text)
        return self.known[key]

    @contextmanager
    def _scope(self, mask: str | None = None) -> Iterator[None]:
        saved = self.known, self.on, self.masked
        self.known = self.known.new_child()
        if mask is not None:
            self.on, self.masked = self.out.let("I32", f"active({self.on}) & {mask}"), True
        yield
        self.known, self.on, self.masked = saved

    def _varies(self, x: Ix) -> bool:
        if isinstance(x, Sum):
            return any(map(self._varies, x.children))
        # Under a mask the first lane may be unused, so an index read from memory cannot be taken from it.
        return not isinstance(x, int) and (self.axis in x.axes or (self.masked and x.reads and x not in self.known))

    def scalar(self, x: Ix) -> str:
        """An index at the vector's first lane."""
        if isinstance(x, int):
            return integer(x)
        if x in self.out.names:
            return self.out.names[x]
        if isinstance(x, Sum):
            terms = ([integer(c)] * (c != 1 or not atoms) + [self.scalar(a) for a in atoms] for atoms, c in x.terms)
            return (
                "(" + " + ".join(" * ".join(term) for term in terms).replace("+ -1 * ", "- ").replace("+ -", "- ") + ")"
            )
        return self._once(x, "i64", lambda: self._scalar_atom(x))

    def _scalar_atom(self, x: Any) -> str:
        if isinstance(x, Div):
            dividend, divisor = self.scalar(x.dividend), self.scalar(x.divisor)
            return f"floor_div({dividend}, {divisor})"
        if isinstance(x, Pick):
            return f"{self.scalar(x.condition)} >= 0 ? {self.scalar(x.then)} : {self.scalar(x.otherwise)}"
        return f"lane({self.value(x.value)}, 0)"

    def vector(self, x: Ix, kind: str) -> str:
        """An index in every lane, as i32 or i64. Wrapping in between is harmless if the result fits."""
        if not self._varies(x):
            return f"splat<{kind}>(({kind}){self.scalar(x)})"
        return self._once((x, kind), "auto", lambda: self._vector_index(x, kind))

    def _vector_index(self, x: Any, kind: str) -> str:
        if isinstance(x, Axis):
            return f"v_add(splat<{kind}>({self.scalar(x)}), {_converted('ramp()', 'i32', kind)})"
        if isinstance(x, Lookup):
            return _converted(self.value(x.value), NAMES[x.value.dtype], kind)
        if isinstance(x, Pick):
            return f"v_where({self._holds(x.condition)}, {self.vector(x.then, kind)}, {self.vector(x.otherwise, kind)})"
        if isinstance(x, Div):
            own = _kind(x.dividend, x.divisor)
            return _converted(f"v_floor_div({self.vector(x.dividend, own)}, {self.vector(x.divisor, own)})", own, kind)
        fixed, moving = self._parts(x)
        text = self.vector(fixed, kind)
        for atom, factor in moving:
            term = self.vector(atom, kind)
            text = f"v_add({text}, {term if factor == 1 else f'v_mul({term}, {self.vector(factor, kind)})'})"
        return text

    def _holds(self, condition: Ix) -> str:
        kind = _kind(condition)
        return self._once((condition, ">="), "I32", lambda: f"v_le(splat<{kind}>(0), {self.vector(condition, kind)})")

    def _parts(self, x: Ix) -> tuple[Ix, list[tuple[Any, Ix]]]:
        """What all lanes share, and each atom that differs between them with its factor."""
        fixed, moving = [], []
        for atoms, factor in grouped(x).items():
            atom = next((atom for atom in atoms if self._varies(atom)), None)
            if atom is None:
                fixed.append(factor * product(atoms))
            else:
                rest = list(atoms)
                rest.remove(atom)
                moving.append((atom, factor * product(rest)))
        return total(fixed), moving

    def address(self, buffer: Node, index: Ix) -> tuple[str, Any, str]:
        """A pointer, how lanes lie from it (a stride, or a vector of offsets), and the offsets' scale."""
        fixed, moving = self._parts(index)
        name = self.out.names[buffer]
        match moving:
            case []:
                return f"{name} + {self.scalar(index)}", 0, "0"
            case [(atom, factor)] if not self._varies(factor):
                if atom is self.axis:
                    return (
                        f"{name} + {self.scalar(index)}",
                        factor if isinstance(factor, int) else "ramp()",
                        self.scalar(factor),
                    )
                kind = NAMES[atom.value.dtype] if isinstance(atom, Lookup) else _kind(atom)
                return f"{name} + {self.scalar(fixed)}", self.vector(atom, kind), self.scalar(factor)
        return f"{name} + {self.scalar(fixed)}", self.vector(index - fixed, _kind(index - fixed)), "1"

    def value(self, x: Expr) -> str:
        if isinstance(x, Const):
            return f"splat<{NAMES[x.dtype]}>({literal(x)})"
        return self._once(x, "auto", lambda: self._compute(x))

    def stored(self, x: Expr) -> str:
        """`x` for a store, which rounds and wraps by itself."""
        if isinstance(x, Apply) and x.op == "cast" and x.dtype != wide(x.dtype):
            return self._to_pack(x.args[0], x.dtype)
        return self.value(x)

    def _to_pack(self, x: Expr, dtype: torch.dtype) -> str:
        """Packing a bfloat16 only drops the low half."""
        if dtype != torch.bfloat16 or is_rounded(x, dtype):
            return self.value(x)
        return self._once((x, dtype), "F32", lambda: f"round_high_half<{int(has_short_nans(x))}>({self.value(x)})")

    def _compute(self, x: Expr) -> str:
        match x:
            case Iota():
                return self.vector(x.index, NAMES[x.dtype])
            case Load():
                return self._load(x)
            case Cases():
                return self._cases(x)
            case Check():
                return self._check(x)
        assert isinstance(x, Apply)
        if x.op == "cast":
            return self._cast(x.args[0], x.dtype)
        match x:
            case Apply("where", _, (Apply("lt", _, (low, high)), then, otherwise)) if {low, high} == {then, otherwise}:
                return f"v_{'larger' if then is high else 'smaller'}({self.value(then)}, {self.value(otherwise)})"
            case Apply("div", _, (dividend, Const() as divisor)) if is_small_quotient(dividend, divisor):
                return f"small_quotient({self.value(dividend)}, {literal(divisor)})"
        # `min` and `max` test their first operand for NaN, which is free if it stays the same along the row.
        operands = sorted(x.args, key=lambda arg: self.axis in arg.axes) if x.op in ("min", "max") else x.args
        args = ", ".join(map(self.value, operands))
        return f"bitcast<{NAMES[x.dtype]}>({args})" if x.op == "bitcast" else f"v_{x.op}({args})"

    def _cast(self, x: Expr, dtype: torch.dtype) -> str:
        if isinstance(x, Iota) and dtype.is_floating_point and _kind(x.index) == "i32":
            return f"convert<{NAMES[dtype]}>({self.vector(x.index, 'i32')})"
        if x.dtype == torch.bool:
            return _converted(f"v_neg({self.value(x)})", "i32", NAMES[dtype])
        if dtype != wide(dtype):
            if dtype.is_floating_point and is_rounded(x, dtype):
                return self.value(x)
            return f"narrow<{NAMES[dtype]}>({self._to_pack(x, dtype)})"
        return _converted(self.value(x), NAMES[wide(x.dtype)], NAMES[dtype])

    def _load(self, x: Load) -> str:
        pointer, lanes, scale = self.address(x.buffer, x.index)
        if lanes == 1:
            return f"load({pointer}, {self.on})"
        if not self.masked:
            if lanes == 0:
                return f"load_one({pointer})"
            if isinstance(lanes, int) and abs(lanes) <= SHORT:
                position, count = self.unzipped.get(x, (0, 1))
                return f"load_every<{lanes}, {position}, {count}>({pointer} - {position}, {self.on})"
            match self._parts(x.index)[1]:
                case [(Lookup(ordered=True) as lookup, stride)] if lookup.value.dtype == torch.int32:
                    assert self.axis is not None
                    step = abs(hint(lookup.within * stride)) / max(hint(self.axis.extent), 1) * x.dtype.itemsize / 4
                    kind = f"Window<{x.dtype.itemsize}, {min(int(step * 1.1) + 1, 16)}>"
                    text = f"{kind}({lanes}, {scale}, {self.scalar(lookup.within)}, {self.on})"
                    return f"load({pointer}, {self._once(text, 'auto', lambda: text)}, {self.on})"
        return f"gather({pointer}, {'ramp()' if isinstance(lanes, int) else lanes}, {scale}, {self.on})"

    def _cases(self, x: Cases) -> str:
        if self._varies(x.condition):
            mask, sides = self._holds(x.condition), []
            for side, lanes in ((x.then, mask), (x.otherwise, f"~{mask}")):
                with self._scope(lanes if side.reads else None):
                    sides.append(self.value(side))
            return f"v_where({mask}, {', '.join(sides)})"
        name, condition = self.out.fresh("v"), self.scalar(x.condition)
        self.out.add(f"Vec<{NAMES[x.dtype]}> {name};")
        for side, opening in ((x.then, f"if ({condition} >= 0) {{"), (x.otherwise, "else {")):
            with self.out.block(opening), self._scope():
                self.out.add(f"{name} = {self.value(side)};")
        return name

    def _check(self, x: Check) -> str:
        with self.out.block(f"if (u32 bad = lane_bits(~{self.value(x.ok)}) & lane_bits({self.on})) {{"), self._scope():
            for position, detail in enumerate(x.details):
                self.out.add(f"details[{position}] = lane({self.value(detail)}, __builtin_ctz(bad));")
            self.out.add(f"return {self.out.failures.index(x.failure) + 1};")
        return self.value(x.value)


def _kind(*indices: Ix) -> str:
    """The narrowest lanes that are proven to hold these. Unused lanes may overflow."""
    ends = [end for index in indices for end in bounds(index)]
    return "i32" if all(isinstance(end, int) and abs(end) < 2**30 for end in ends) else "i64"


def _converted(text: str, old: str, new: str) -> str:
    return text if old == new else f"convert<{new}>({text})"
