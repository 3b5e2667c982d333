"""Loop nests: a kernel with every decision made, ready to print."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch_backend._ir.expr import Apply, Buffer, Expr, Load
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._symbolic.index import Axis, Extent, Ix, Size
from torch_backend._symbolic.node import Node, walk

Statement: TypeAlias = "Loop | Branch | Vectors | Tiles | Packed | Accumulate"
Body: TypeAlias = "tuple[Statement, ...]"


@dataclass(frozen=True)
class Span:
    """The part [start, stop) of an axis, which may depend on outer loops and may be empty.

    `longest` bounds its length.
    """

    axis: Axis
    start: Ix
    stop: Ix
    longest: Extent

    @staticmethod
    def whole(axis: Axis) -> Span:
        return Span(axis, axis.start, axis.stop, axis.extent)

    def between(self, start: Ix, stop: Ix) -> Span:
        return replace(self, start=start, stop=stop)


@dataclass(frozen=True)
class Loop:
    span: Span
    body: Body


@dataclass(frozen=True)
class Branch:
    condition: Ix
    then: Body
    otherwise: Body


@dataclass(frozen=True)
class Vectors:
    """Stores for a vector of `span` at a time, the last one masked; without a span, for a single element.

    `hoisted` is evaluated first, and only if the span is not empty. The stores of a group are interleaved
    in memory. `unzipped` gives a strided load its position among neighbours that are read together, and their count.
    `prefetched` places are fetched into the second cache and `upcoming` ones into the first; both may be out of range.
    If it `aligns`, the first vector is cut short so that the first store's later ones start on their own boundaries.
    """

    span: Span | None
    hoisted: tuple[Node, ...]
    groups: tuple[tuple[Store, ...], ...]
    unzipped: Mapping[Load, tuple[int, int]]
    prefetched: tuple[Load, ...] = ()
    aligns: bool = False
    upcoming: tuple[Load, ...] = ()


@dataclass(frozen=True)
class Tile:
    """`loads` are neighbours in memory, in order. They move by `step` with each row, and by `stride` with each lane.

    What lies `ahead` of them is prefetched.
    """

    loads: tuple[Load, ...]
    step: int
    stride: Extent
    ahead: Extent


@dataclass(frozen=True)
class Tiles:
    """`vectors` for each index of `rows`, a square at a time, with the loads of `tiles` transposed in registers.

    If the square's rows are `unrolled`, the tiles never leave the registers. One square follows another
    `downwards`, or else along the vectors.
    """

    rows: Span
    tiles: tuple[Tile, ...]
    vectors: Vectors
    unrolled: bool
    downwards: bool


@dataclass(frozen=True)
class Packed:
    """A store of a narrow type, a whole register at a time, with nothing widened."""

    span: Span
    store: Store
    upcoming: tuple[Load, ...] = ()

    @property
    def nodes(self) -> list[Expr]:
        """The value's operands and then itself, down to loads and to what stays the same along the span."""
        axis = self.span.axis
        return list(walk([self.store.value], lambda x: x.args if isinstance(x, Apply) and axis in x.axes else ()))


@dataclass(frozen=True)
class Accumulate:
    """The combining stores of `body` go to registers, and from there to `place` in their buffers when it ends.

    If they are `scans`, each result so far is stored at once.
    """

    totals: tuple[tuple[Buffer, str], ...]
    place: Ix
    scans: bool
    body: Body


@dataclass(frozen=True)
class Nest:
    """Each thread runs `setup`, then `body` for its share of the indices of `shared`.

    It applies when the sizes have the values in `requires`, and `excess >= 0`. `work` is the bytes moved, with
    arithmetic counted as bytes too. Stores to `streamed` bypass the caches. Those of them that are `ragged` may
    need ordinary stores too.
    """

    tactic: str
    reason: str
    requires: Mapping[Size, int]
    setup: Body
    shared: tuple[Axis, ...]
    body: Body
    work: Extent
    streamed: frozenset[Buffer] = frozenset()
    ragged: frozenset[Buffer] = frozenset()
    excess: Extent = 0


@dataclass(frozen=True)
class Schedule:
    """A kernel's nests: the first whose requirements hold is run, by one thread for each `grain` of work."""

    kernel: Kernel
    nests: tuple[Nest, ...]
    grain: int

    @property
    def tactic(self) -> str:
        return self.nests[0].tactic

    @property
    def reason(self) -> str:
        return self.nests[0].reason


def nested(spans: Sequence[Span], body: Body) -> Body:
    for span in reversed(spans):
        body = (Loop(span, body),)
    return body


def statements(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | Accumulate):
            yield from statements(statement.body)
        elif isinstance(statement, Tiles):
            yield statement.vectors
        elif isinstance(statement, Branch):
            yield from statements(statement.then + statement.otherwise)
