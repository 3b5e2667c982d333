"""Expressions: the value of one element.

Operators build nodes, widening narrow types and giving Python numbers the other operand's type.
Nothing promotes by itself: operands of different types are a mistake of the rule that mixed them.
`==` is identity, as for every node; use `eq` and `ne` to compare values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from torch_backend._ir.dtypes import NAMES, extremes, holds, wide
from torch_backend._symbolic.index import Axis, Extent, Index, Ix, divide_exactly
from torch_backend._symbolic.node import Node
from torch_backend._symbolic.ranges import decide, reduced

Operand: TypeAlias = "Expr | float"

# Every target implements exactly these. Floats follow IEEE and C's libm; `min` and `max` propagate NaN.
# Integers wrap. `quot` and `rem` truncate, and give something harmless for a divisor of 0 (see `Check`).
# `shl` and `shr` (arithmetic) need a count below the width. `round` goes to even.
# Booleans take only `and`, `or`, `xor`, `not`, `eq`, `ne` and `where`.
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
ARITHMETIC = frozenset(
    "add sub mul div neg abs min max fma quot rem and or xor not shl shr sqrt floor ceil trunc round copysign".split()
)
MATH = frozenset(
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc "
    "lgamma pow atan2 fmod hypot nextafter".split()
)
OPS = COMPARISONS | ARITHMETIC | MATH | {"where", "cast", "bitcast"}


def _operator(op: str, swapped: bool = False) -> Any:
    return (lambda a, b: apply(op, b, a)) if swapped else (lambda a, b: apply(op, a, b))


class Expr(Node):
    dtype: torch.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __and__, __or__, __xor__ = _operator("shr"), _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__, __le__, __ge__ = _operator("lt"), _operator("lt", True), _operator("le"), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def to(self, dtype: torch.dtype) -> Expr:
        return cast(self, dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'...' if self.depth > 6 else ', '.join(map(str, self.children))})"


@dataclass(frozen=True, eq=False, repr=False)
class Buffer(Node):
    """Flat memory. One with a `length` is local: each outer index of a kernel has its own."""

    name: str
    dtype: torch.dtype
    length: Extent | None

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"reads": True}

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    text: str  # Not a number, since NaN != NaN and -0.0 == 0.0 would defeat interning.
    dtype: torch.dtype

    @property
    def value(self) -> float:
        return float(self.text) if self.dtype.is_floating_point else int(self.text)

    def __repr__(self) -> str:
        return f"{self.text}:{NAMES[self.dtype]}"


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Expr):
    """An index as an int32 or int64 value."""

    index: Index
    dtype: torch.dtype

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return iota(children[0], self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    buffer: Buffer
    index: Ix

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.buffer.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...]

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        if self.op == "cast":
            return cast(children[0], self.dtype)
        if self.op == "and" and (known := _known_parity(*children)):
            return known
        return where(*children) if self.op == "where" else Apply(self.op, self.dtype, tuple(children))


@dataclass(frozen=True, eq=False, repr=False)
class Cases(Expr):
    """`then` where `condition >= 0`, else `otherwise`. Loads and checks in a case happen only where it holds."""

    condition: Index
    then: Expr
    otherwise: Expr
    dtype: torch.dtype

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return cases(*children)


@dataclass(frozen=True)
class Failure:
    """An error found in data. `message` has a `{}` for each detail of the check."""

    kind: type[Exception]
    message: str


@dataclass(frozen=True, eq=False, repr=False)
class Check(Expr):
    """`value`, provided that `ok`; otherwise the kernel stops. Up to three int64 `details` go in the message."""

    ok: Expr
    value: Expr
    failure: Failure
    details: tuple[Expr, ...]

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """`value` combined over the axes `over` by add, mul, min or max (or, for booleans, `and` or `or`).

    With `upto`, it is a scan: there is one axis, and only its indices up to that one count.
    """

    op: str
    over: tuple[Axis, ...]
    value: Expr
    upto: Ix | None

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        return summary | {"axes": summary["axes"] - set(self.over)}


@dataclass(frozen=True, eq=False, repr=False)
class OfStoredRow(Reduce):
    """Element `upto` of `count`, which a microkernel computes from all of `value` along the one axis."""

    upto: Ix
    count: Extent


@dataclass(frozen=True, eq=False, repr=False)
class Order(OfStoredRow):
    """The index of the `value` that is `upto`-th from the least.

    Values are integers. `op` is a `Ties` of `csrc/cpu/sort.h`: the order among equal values.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Rotated(OfStoredRow):
    """The row after a Hadamard transform of each block of it. `op` is the length of a block."""


@dataclass(frozen=True, eq=False, repr=False)
class Bucketed(OfStoredRow):
    """A counting sort by a `value` in [0, op]: where each key's indices start, and then the sorted indices."""


def const(value: float, dtype: torch.dtype) -> Const:
    """A Python number, rounded or wrapped to `dtype`."""
    if dtype == torch.bool:
        return Const(str(int(bool(value))), dtype)
    if not dtype.is_floating_point:
        low, high = map(int, extremes(dtype))
        return Const(str((int(value) - low) % (high - low + 1) + low), dtype)
    with np.errstate(over="ignore"):
        rounded = np.float64(value) if dtype == torch.float64 else np.float32(value)
        if dtype == torch.float16:
            return Const(repr(float(np.float16(rounded))), dtype)
    if dtype == torch.bfloat16 and not math.isnan(rounded):
        bits = int(rounded.view(np.uint32))
        rounded = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return Const(repr(float(rounded)), dtype)


def identity(op: str, dtype: torch.dtype) -> Const:
    low, high = extremes(dtype)
    return const({"add": 0, "or": 0, "mul": 1, "and": 1, "max": low, "min": high}[op], dtype)


def iota(index: Ix, dtype: torch.dtype = torch.int64) -> Expr:
    return const(index, dtype) if isinstance(index, int) else Iota(index, dtype)


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    """As C++ converts: floats truncate toward integers, and narrowing rounds or wraps."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Const) and (dtype.is_floating_point or not x.dtype.is_floating_point):
        return const(x.value, dtype)
    if isinstance(x, Apply) and x.op == "cast" and x.args[0].dtype == dtype and holds(x.dtype, dtype):
        return x.args[0]
    if dtype == torch.bool:
        return x.ne(0)
    if x.dtype != wide(x.dtype) and dtype != wide(x.dtype):  # Targets convert narrow types only to and from wide.
        return cast(cast(x, wide(x.dtype)), dtype)
    if dtype != wide(dtype) and x.dtype != wide(dtype):
        return cast(cast(x, wide(dtype)), dtype)
    return Apply("cast", dtype, (x,))


def _known_parity(x: Expr, mask: Expr) -> Expr | None:
    """`x & 1` and `x & -2`, once unrolling shows an index to be even or odd. Neighbours then share the latter."""
    if isinstance(x, Iota) and isinstance(mask, Const) and mask.value in (1, -2):
        for parity in (0, 1):
            if divide_exactly(x.index - parity, 2) is not None:
                return iota(parity if mask.value == 1 else x.index - parity, x.dtype)
    return None


def bitcast(x: Expr, dtype: torch.dtype) -> Expr:
    """The same bits as another 32- or 64-bit type."""
    return Apply("bitcast", dtype, (x,))


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    (dtype,) = {wide(x.dtype) for x in operands if isinstance(x, Expr)}
    return tuple(cast(x, dtype) if isinstance(x, Expr) else const(x, dtype) for x in operands)


def apply(op: str, *operands: Operand) -> Expr:
    assert op in OPS, op
    args = _alike(operands)
    return Apply(op, torch.bool if op in COMPARISONS else args[0].dtype, args)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """A choice between two values that are both computed; `cases` is the one that guards loads."""
    assert condition.dtype == torch.bool
    if not (isinstance(then, Expr) and isinstance(otherwise, Expr) and then.dtype == otherwise.dtype):
        then, otherwise = _alike((then, otherwise))
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Apply("where", then.dtype, (condition, then, otherwise))


def cases(condition: Ix, then: Expr, otherwise: Expr) -> Expr:
    assert then.dtype == otherwise.dtype
    holds = True if then is otherwise else decide(condition)
    if holds is None:
        return Cases(reduced(condition), then, otherwise, then.dtype)
    return then if holds else otherwise


def inside(index: Ix, start: Ix, stop: Ix, then: Expr, otherwise: Expr) -> Expr:
    """`then` where start <= index < stop."""
    return cases(index - start, cases(stop - 1 - index, then, otherwise), otherwise)
