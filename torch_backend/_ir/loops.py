"""The loop IR of every target. Statements are nodes, so what finds and rewrites values does the same for nests.

A nest means what running it in order gives. A loop's kind and a buffer's space say only how that is done.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.expr import Buffer, Expr, Load, apply, identity
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._symbolic.index import Axis, Extent, Ix, decide, pick
from torch_backend._symbolic.node import Node


class Kind(enum.Enum):
    SERIAL = "for"
    UNROLLED = "unrolled for"
    COUNTED = "counted for"  # Serial, by a count from 0 that stays below `longest`. Selection chooses it.
    LET = "let"  # At most one iteration, which gives the axis a value.
    VECTOR = "vector for"
    CPU_THREAD = "parallel for"  # Each thread repeats what lies outside these, which may write only local buffers.
    ROUND = "round for"  # Serial, and outermost. The threads finish each iteration before any starts the next.
    GPU_BLOCK = "block for"
    GPU_THREAD = "thread for"


class Space(enum.Enum):
    REGISTERS = "registers"
    SCRATCH = "scratch"  # A thread's own memory.
    SHARED = "shared"  # A GPU block's.


class Statement(Node):
    """A part of a nest."""


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    """All the values are computed before any is stored. A store with `combine` updates its element by that op."""

    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)
class Block(Statement):
    statements: tuple[Statement, ...]

    def rebuilt(self, children: Sequence[Any]) -> Statement:
        return block(*children)


@dataclass(frozen=True, eq=False)
class For(Statement):
    """`body` for the part [start, stop) of an axis, which may depend on outer loops and may be empty.

    `longest` bounds its length. A vector loop takes `lanes` indices at a time.
    """

    axis: Axis
    start: Ix
    stop: Ix
    longest: Extent
    kind: Kind
    lanes: int
    body: Statement

    not_children = ("axis", "longest")

    @property
    def length(self) -> Ix:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return (self.start, self.stop) == (self.axis.start, self.axis.stop)

    def between(self, start: Ix, stop: Ix, longest: Extent | None = None) -> For:
        return For(self.axis, start, stop, longest or self.longest, self.kind, self.lanes, self.body)

    def around(self, body: Statement) -> For:
        return For(self.axis, self.start, self.stop, self.longest, self.kind, self.lanes, body)

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        return summary | {"axes": summary["axes"] - {self.axis}}


@dataclass(frozen=True, eq=False)
class If(Statement):
    """The condition is a boolean value, or an index, which holds if it is at least 0."""

    condition: Ix | Expr
    then: Statement
    otherwise: Statement


@dataclass(frozen=True, eq=False)
class Allocate(Statement):
    """A local buffer for the duration of `body`. Each iteration of the loops around has its own."""

    buffer: Buffer
    space: Space
    body: Statement

    def around(self, body: Statement) -> Allocate:
        return Allocate(self.buffer, self.space, body)


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """Fetch an element, which may be out of range, into the cache of this `level`."""

    buffer: Buffer
    index: Ix
    level: int


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """All threads of a GPU block finish what comes before it, and then go on."""


@dataclass(frozen=True, eq=False)
class Record(Node):
    """Several operands of a microkernel, which its routine takes as one value of this `type`."""

    type: str
    fields: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Microkernel(Statement):
    """`body`, done by one call of a `routine` in `csrc/` that is written for the registers.

    `parameters` are fixed when that is compiled. An operand is a number, an index, a record, or a load for its address.
    """

    routine: str
    parameters: tuple[Any, ...]
    operands: tuple[Any, ...]
    body: Statement

    not_children = ("parameters",)


def block(*statements: Statement) -> Statement:
    flat = [part for s in statements for part in (s.statements if isinstance(s, Block) else [s])]
    return flat[0] if len(flat) == 1 else Block(tuple(flat))


def assign(stores: Sequence[Store]) -> Statement:
    return Assign(tuple(stores)) if stores else block()


def when(condition: Ix, then: Statement) -> Statement:
    holds = decide(condition)
    return If(condition, then, block()) if holds is None else then if holds else block()


def if_unequal(a: Ix, b: Ix, then: Statement) -> Statement:
    return If(pick(a - b, a - b, b - a) - 1, then, block())


def loop_over(axis: Axis, body: Statement) -> For:
    return For(axis, axis.start, axis.stop, axis.extent, Kind.SERIAL, 1, body)


def nested(outside: Sequence[For | Axis], body: Statement) -> Statement:
    """`body` in loops, outermost first. An axis stands for a loop over all of it."""
    for loop in reversed(outside):
        body = loop_over(loop, body) if isinstance(loop, Axis) else loop.around(body)
    return body


def allocated(buffers: Sequence[Buffer], space: Space, body: Statement) -> Statement:
    for buffer in reversed(buffers):
        body = Allocate(buffer, space, body)
    return body


def band(nest: Statement) -> tuple[list[For], Statement]:
    """The perfectly nested loops that `nest` starts with, and what is inside them."""
    loops = []
    while isinstance(nest, For):
        loops.append(nest)
        nest = nest.body
    return loops, nest


def statements(nest: Statement) -> Iterator[Statement]:
    """In the order of the text."""
    yield nest
    for child in nest.children:
        if isinstance(child, Statement):
            yield from statements(child)


def rebound(nest: Statement, outside: frozenset[Node] = frozenset()) -> Iterator[Node]:
    """The buffers and axes that are introduced again where they are already in scope."""
    if isinstance(nest, Allocate | For):
        variable = nest.buffer if isinstance(nest, Allocate) else nest.axis
        if variable in outside:
            yield variable
        outside |= {variable}
    for child in nest.children:
        if isinstance(child, Statement):
            yield from rebound(child, outside)


def loops_in(nest: Statement) -> list[For]:
    return [statement for statement in statements(nest) if isinstance(statement, For)]


def stores_in(nest: Statement) -> list[Store]:
    return [store for statement in statements(nest) if isinstance(statement, Assign) for store in statement.stores]


def map_children(nest: Statement, change: Callable[[Statement], Statement]) -> Statement:
    """`nest` with each statement directly in it changed."""
    children = tuple(change(child) if isinstance(child, Statement) else child for child in nest.children)
    return nest if children == nest.children else nest.rebuilt(children)


def each_loop(nest: Statement, axis: Axis, change: Callable[[For], Statement]) -> Statement:
    """`nest` with each loop over `axis` changed. There are several once it has been cut."""
    if isinstance(nest, For) and nest.axis is axis:
        return change(nest)
    return map_children(nest, lambda statement: each_loop(statement, axis, change))


def updated(store: Store) -> Expr:
    """What the element holds after the store."""
    if store.combine is None:
        return store.value
    return apply(store.combine, Load(store.buffer, store.index), store.value).to(store.buffer.dtype)


def nest_of(kernel: Kernel) -> Statement:
    """The kernel as serial loops, with an accumulator for each reduction and scan."""
    local = dict.fromkeys(store.buffer for store in kernel.stores if store.buffer.length is not None)
    return nested(kernel.outer, allocated([*local], Space.SCRATCH, block(*map(_nest_of_stage, kernel.stages))))


def _nest_of_stage(stage: Stage) -> Statement:
    starts, steps, ends = [], [], []
    for store in stage.stores:
        if store.combine is None or store.accumulates:
            steps.append(store)
            continue
        accumulator = Buffer(f"{store.buffer.name}_so_far", store.buffer.dtype, 1)
        starts.append(Store(accumulator, 0, identity(store.combine, accumulator.dtype), None))
        steps.append(step := Store(accumulator, 0, store.value, store.combine))
        if store.index == 0:
            ends.append(Store(store.buffer, 0, Load(accumulator, 0), None))
        else:
            steps.append(Store(store.buffer, store.index, updated(step), None))
    body = block(assign(starts), nested(stage.inner, assign(steps)), assign(ends))
    return allocated([store.buffer for store in starts], Space.REGISTERS, body)
