"""What one GPU thread does: straight-line code over a few elements, with a guard on each access to memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from torch_backend._ir.expr import Buffer, Expr, const
from torch_backend._ir.kernel import Kernel
from torch_backend._symbolic.index import Axis, Extent, Index, Ix, terms_of
from torch_backend._symbolic.node import Node
from torch_backend._symbolic.ranges import decide

TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)
THREAD_NAME, BLOCK_NAMES = "threadIdx.x", ("blockIdx.x", "blockIdx.y")


@dataclass(frozen=True, eq=False, repr=False)
class Coordinate(Axis):
    """An index worked out from the thread's number. It is in range in every thread whose accesses count."""

    value: Index

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.value,)

    def rebuilt(self, children: Sequence[Any]) -> Ix:
        return Coordinate(self.name, self.start, self.stop, *children)


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Expr):
    """`condition >= 0`."""

    condition: Index
    dtype = torch.bool

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.condition,)

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return holds(*children)


@dataclass(frozen=True, eq=False, repr=False)
class Live(Expr):
    """Whether the thread's index for `axis` is in range. It is, unless the mapping to threads says otherwise."""

    axis: Axis
    dtype = torch.bool

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.axis,)

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return TRUE


@dataclass(frozen=True, eq=False, repr=False)
class Logic(Expr):
    """`and`, `or` or `not` of guards. Unlike `Apply`, it folds constants."""

    op: str
    args: tuple[Expr, ...]
    dtype = torch.bool

    @property
    def children(self) -> tuple[Any, ...]:
        return self.args

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return negated(*children) if self.op == "not" else _joined(self.op, children)


@dataclass(frozen=True, eq=False, repr=False)
class Fetch(Expr):
    """`width` adjacent elements where `guard` holds, else zeros. A buffer with a length is in shared memory."""

    buffer: Buffer
    index: Ix
    guard: Expr
    width: int

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def children(self) -> tuple[Any, ...]:
        return self.buffer, self.index, self.guard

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

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.fetch,)

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return Lane(children[0], self.number) if isinstance(children[0], Fetch) else children[0]


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Expr):
    """A register. A thread with several rows has a `copy` for each. It is read only after its last update."""

    name: str
    dtype: torch.dtype
    copy: Ix

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.copy,)

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return Variable(self.name, self.dtype, *children)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"reads": True}


@dataclass(frozen=True, eq=False)
class Put(Node):
    """Store `values` side by side, in one instruction, where `guard` holds."""

    buffer: Buffer
    index: Ix
    guard: Expr
    values: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Any, ...]:
        return self.buffer, self.index, self.guard, *self.values

    def rebuilt(self, children: Sequence[Any]) -> Put:
        return Put(children[0], children[1], children[2], tuple(children[3:]))


@dataclass(frozen=True, eq=False)
class Group(Node):
    """Several nodes as one, so that a rewrite visits what they share once."""

    items: tuple[Any, ...]

    @property
    def children(self) -> tuple[Any, ...]:
        return self.items

    def rebuilt(self, children: Sequence[Any]) -> Group:
        return Group(tuple(children))


@dataclass(frozen=True)
class Write:
    """All the values are computed before any is stored."""

    puts: tuple[Put, ...]


@dataclass(frozen=True)
class Define:
    variable: Variable
    value: Expr


@dataclass(frozen=True)
class Update:
    variable: Variable
    op: str
    value: Expr


@dataclass(frozen=True)
class Team:
    """`size` threads of a block, `step` apart, that share a row."""

    step: int
    size: int


@dataclass(frozen=True)
class Exchange:
    """Define `variable` as `value` combined over the team; with a `carry`, over it and the earlier members only."""

    variable: Variable
    op: str
    value: Expr
    team: Team
    carry: Variable | None = None


@dataclass(frozen=True)
class Barrier:
    pass


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Body
    otherwise: Body


@dataclass(frozen=True)
class Loop:
    axis: Axis
    body: Body


Statement: TypeAlias = Write | Define | Update | Exchange | Barrier | If | Loop
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Program:
    """One `__global__` function, and the launches that it is right for."""

    tactic: str
    reason: str
    grid: tuple[Extent, ...]
    threads: int
    body: Body
    requires: tuple[Extent, ...]  # Each must be at least 0.
    aligned: tuple[tuple[Buffer, int], ...]  # Each pointer must be a multiple of so many bytes.
    scratch: tuple[tuple[Buffer, Extent], ...]  # Global memory that the launcher provides, in elements.
    positions: tuple[Extent, ...]  # The greatest indices that the mapping to threads forms.
    index_bits: int = 64


@dataclass(frozen=True)
class Schedule:
    """A launch runs the first program whose conditions hold. The last has none."""

    kernel: Kernel
    programs: tuple[Program, ...]
    tactic: str
    reason: str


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
    args = sorted({guard for guard in guards if guard is not neutral}, key=lambda guard: guard.key)
    if decisive in args:
        return decisive
    return Logic(op, tuple(args)) if len(args) > 1 else args[0] if args else neutral


def split_constant(x: Ix) -> tuple[Ix, int]:
    """The indices of a thread's elements mostly differ only in this."""
    constant = next((factor for monomial, factor in terms_of(x) if not monomial), 0)
    return x - constant, constant
