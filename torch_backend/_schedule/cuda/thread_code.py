"""What instruction selection adds to the loop IR: predicates, predicated vector accesses and exchanges in a team."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.expr import Buffer, Expr, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Statement
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._symbolic.index import Axis, Index, Ix, terms_of
from torch_backend._symbolic.ranges import decide

TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


@dataclass(frozen=True, eq=False, repr=False)
class Coordinate(Axis):
    """An index worked out from the thread's number. It is in range in every thread whose accesses count."""

    value: Index

    not_children = ("start", "stop")


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Expr):
    """`condition >= 0`."""

    condition: Index
    dtype = torch.bool

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return holds(*children)


@dataclass(frozen=True, eq=False, repr=False)
class Live(Expr):
    """Stands for the predicate that the thread's index for `axis` is in range, until a loop is unrolled."""

    axis: Axis
    dtype = torch.bool

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return TRUE


@dataclass(frozen=True, eq=False, repr=False)
class Logic(Expr):
    """`and`, `or` or `not` of guards. Unlike `Apply`, it folds constants."""

    op: str
    args: tuple[Expr, ...]
    dtype = torch.bool

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return negated(*children) if self.op == "not" else _joined(self.op, children)


@dataclass(frozen=True, eq=False, repr=False)
class Fetch(Expr):
    """`width` adjacent elements where `guard` holds, else zeros."""

    buffer: Buffer
    index: Ix
    guard: Expr
    width: int

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.buffer.dtype

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        buffer, index, guard = children
        return const(0, self.dtype) if guard is FALSE else Fetch(buffer, index, guard, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Lane(Expr):
    """One element of a wide fetch."""

    fetch: Fetch
    number: int

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.fetch.dtype

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return Lane(children[0], self.number) if isinstance(children[0], Fetch) else children[0]


@dataclass(frozen=True, eq=False)
class Put(Store):
    """Store `value` and then `others` side by side, in one instruction, where `guard` holds. To combine is atomic."""

    guard: Expr
    others: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Exchange(Statement):
    """Set the register `result` to `value` combined over the thread's team, by shuffles.

    With a `carry` it is an exclusive scan that starts from that register, which then takes in the whole team's values.
    """

    op: str
    result: Load
    value: Expr
    carry: Load | None


def holds(condition: Ix) -> Expr:
    if isinstance(condition, int):
        return TRUE if condition >= 0 else FALSE
    known = decide(condition)
    return Holds(condition) if known is None else TRUE if known else FALSE


def negated(guard: Expr) -> Expr:
    if isinstance(guard, Logic) and guard.op == "not":
        return guard.args[0]
    return FALSE if guard is TRUE else TRUE if guard is FALSE else Logic("not", (guard,))


def every(*guards: Expr) -> Expr:
    return _joined("and", guards)


def some(*guards: Expr) -> Expr:
    return _joined("or", guards)


def _joined(op: str, guards: Sequence[Expr]) -> Expr:
    neutral, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    implied = {arg for guard in guards if isinstance(guard, Logic) and guard.op == op for arg in guard.args}
    args = sorted(set(guards) - implied - {neutral}, key=lambda guard: guard.key)
    if decisive in args:
        return decisive
    return Logic(op, tuple(args)) if len(args) > 1 else args[0] if args else neutral


def split_constant(x: Ix) -> tuple[Ix, int]:
    """The indices of a thread's elements mostly differ only in this."""
    constant = next((factor for monomial, factor in terms_of(x) if not monomial), 0)
    return x - constant, constant


def split_immediate(index: Ix) -> tuple[Ix, int]:
    """A small constant is added after the rest has been widened, inside the instruction that uses the index."""
    base, constant = split_constant(index)
    return (base, constant) if abs(constant) < TUNING.immediate else (index, 0)
