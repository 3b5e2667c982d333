"""What every tactic does: give each thread a few points of the kernel, and join adjacent accesses into vectors.

A thread with the points w = 4t, ..., 4t + 3:  x[4t], x[4t + 1], x[4t + 2], x[4t + 3]  =>  one 128-bit load.

That needs aligned pointers, and sizes that are multiples of 4. What held in tracing is assumed, and noted for the
launcher to check.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Expr
from torch_backend._schedule.accesses import Access, large, pace
from torch_backend._schedule.cuda.program import (
    BLOCK_NAMES,
    FALSE,
    THREAD_NAME,
    Body,
    Coordinate,
    Fetch,
    Group,
    Holds,
    Lane,
    Live,
    Program,
    Put,
    holds,
    split_constant,
)
from torch_backend._symbolic.index import Axis, Extent, Ix, divide_exactly, grouped, hint, product
from torch_backend._symbolic.layout import unflatten
from torch_backend._symbolic.node import Node, find, replace, rewrite, substitute, walk
from torch_backend._symbolic.ranges import bounds, ceil_divide, nonnegative

Point = dict[Any, Any]  # Each axis's index, and for an axis that may be out of range, the guard for its `Live`.

THREADS, WARP, VECTOR_BYTES = 256, 32, 16
_NODES_A_THREAD = 2400  # Bounds the registers and the build time of an unrolled body.


class Plan:
    """A program in the making. Without `vectors` it assumes nothing, so that it is right for any launch."""

    def __init__(self, vectors: bool, threads: int = THREADS) -> None:
        self.vectors, self.threads = vectors, threads
        self.grid: list[Extent] = []
        self.requires: dict[Extent, None] = {}
        self.aligned: dict[Buffer, int] = {}
        self.scratch: dict[Buffer, Extent] = {}
        self.positions: dict[Extent, None] = {}

    @property
    def thread(self) -> Axis:
        return Axis(THREAD_NAME, 0, self.threads)

    def block(self, count: Extent) -> Ix:
        """The block's index along the grid's next dimension."""
        self.grid.append(count)
        return 0 if count == 1 else Axis(BLOCK_NAMES[len(self.grid) - 1], 0, count)

    def one_thread_each(self, count: Extent) -> Ix:
        """The thread's number, among enough blocks for `count` threads."""
        return self.block(ceil_divide(count, self.threads)) * self.threads + self.thread

    def program(self, tactic: str, reason: str, body: Body) -> Program:
        conditions = tuple(self.requires), tuple(self.aligned.items())
        needs = tuple(self.scratch.items()), tuple(self.positions)
        return Program(tactic, reason, tuple(self.grid), self.threads, body, *conditions, *needs)

    def require(self, condition: Extent) -> None:
        """Run only where `condition >= 0`."""
        if not nonnegative(condition):
            self.requires[condition] = None

    def divides(self, n: int, *extents: Extent) -> bool:
        """Whether all are multiples of `n`, or may be assumed to be."""
        return all(hint(x) % n == 0 if self.vectors else divide_exactly(x, n) is not None for x in extents)

    def assume_divides(self, n: int, *extents: Extent) -> bool:
        if not self.divides(n, *extents):
            return False
        for extent in extents:
            self.require(-(extent % n))
        return True

    def live(self, position: Ix, count: Extent) -> Expr:
        greatest = bounds(position)[1]
        assert greatest is not None
        self.positions[greatest] = None
        return holds(count - 1 - position)

    def points(self, axes: Sequence[Axis], chunk: Ix, lanes: int = 1) -> list[Point]:
        """The points at positions lanes * chunk, lanes * chunk + 1, ... of `axes` flattened, while all are in range."""
        extents = [axis.extent for axis in axes]
        if not axes:
            return [{}]
        if self.assume_divides(lanes, extents[-1]):
            extents[-1] //= lanes
            count = product(extents)
            *above, last = map(coordinate, unflatten(chunk, extents), extents)
            places = [(*above, last * lanes + lane) for lane in range(lanes)]
        else:
            count = product(extents) // lanes
            places = [unflatten(coordinate(chunk, count) * lanes + lane, extents) for lane in range(lanes)]
        guards = dict.fromkeys(map(Live, axes), self.live(chunk, count))
        return [guards | dict(zip(axes, place, strict=True)) for place in places]

    def lanes(
        self, axes: Sequence[Axis], items: Sequence[Access | Fetch | Put], most: int, ragged: bool = False
    ) -> int:
        """The widest run of `axes`, flattened, that each of `items` can move as a vector. `ragged` may cross rows."""
        if not (self.vectors and axes and items):
            return 1
        lanes = min(most, VECTOR_BYTES // max(item.buffer.dtype.itemsize for item in items))
        lanes = min(lanes, power_of_two_below(hint(product(axis.extent for axis in axes))))
        while lanes > 1 and not all(self._is_vector(item.index, axes, lanes, ragged) for item in items):
            lanes //= 2
        return lanes

    def _is_vector(self, index: Ix, axes: Sequence[Axis], lanes: int, ragged: bool) -> bool:
        if not (ragged or self.divides(lanes, axes[-1].extent)):
            return False
        points = Plan(True).points(axes, Axis("probe", 0, product(axis.extent for axis in axes)), lanes)
        first, last = substitute(index, points[0]), substitute(index, points[-1])
        return last - first == lanes - 1 and self.divides(lanes, *grouped(first).values())

    def at(self, roots: Sequence[Node], points: Sequence[Point]) -> list[tuple[Any, ...]]:
        """`roots` at each point, with their loads joined."""
        group = Group(tuple(roots))
        copies = self._with_common_guards(Group(tuple(_at(group, point) for point in points)), len(points))
        lanes: dict[Fetch, Lane] = {}
        for run in self._runs(find(Fetch, copies)):
            whole = Fetch(run[0].buffer, run[0].index, run[0].guard, len(run))
            lanes |= {fetch: Lane(whole, number) for number, fetch in enumerate(run) if len(run) > 1}
        return [copy.items for copy in replace(copies, lanes).items]

    def puts(self, puts: Sequence[Put], points: Sequence[Point]) -> tuple[Put, ...]:
        return self.joined([put for copy in self.at(puts, points) for put in copy])

    def joined(self, puts: Sequence[Put]) -> tuple[Put, ...]:
        puts = [put for put in dict.fromkeys(puts) if put.guard is not FALSE]
        order = {put: number for number, put in enumerate(puts)}  # Where a scatter hits one place twice, the last wins.
        runs = sorted(self._runs(puts), key=lambda run: order[run[0]])
        return tuple(
            Put(run[0].buffer, run[0].index, run[0].guard, tuple(put.values[0] for put in run)) for run in runs
        )

    def _runs(self, items: Sequence[Any]) -> list[list[Any]]:
        """Fetches or puts, grouped into aligned runs of adjacent elements."""
        families: dict[tuple[Buffer, Ix, Any], dict[int, Any]] = {}
        for item in items:
            base, offset = split_constant(item.index)
            families.setdefault((item.buffer, base, item.guard), {})[offset] = item
        runs = []
        for (buffer, _, _), family in families.items():
            for offset in sorted(family):
                if offset in family:
                    width = self._width(buffer, family, offset) if self.vectors and buffer.length is None else 1
                    runs.append([family.pop(offset + lane) for lane in range(width)])
        return runs

    def _width(self, buffer: Buffer, family: dict[int, Any], offset: int) -> int:
        width = VECTOR_BYTES // buffer.dtype.itemsize
        while width > 1:
            complete = all(offset + lane in family for lane in range(width))
            if complete and self.assume_divides(width, *grouped(family[offset].index).values()):
                self.aligned[buffer] = max(self.aligned.get(buffer, 0), width * buffer.dtype.itemsize)
                break
            width //= 2
        return width

    def _with_common_guards(self, root: Group, count: int) -> Group:
        """4t - 64 >= 0, ..., 4t - 61 >= 0 are all t - 16 >= 0."""
        families: dict[Ix, list[Holds]] = {}
        for test in find(Holds, root) if count > 1 else ():
            families.setdefault(split_constant(test.condition)[0], []).append(test)
        common: dict[Holds, Expr] = {}
        for base, tests in families.items():
            groups = grouped(base)
            sizes = [n for n in (16, 8, 4, 2) if n <= len(tests) and self.divides(n, *groups.values())]
            if sizes and self.assume_divides(n := sizes[0], *groups.values()):
                scaled = sum(factor // n * product(atoms) for atoms, factor in groups.items())
                common |= {test: holds(scaled + split_constant(test.condition)[1] // n) for test in tests}
        return replace(root, common)


def coordinate(value: Ix, extent: Extent) -> Ix:
    return 0 if extent == 1 else value if isinstance(value, int | Axis) else Coordinate("c", 0, extent, value)


def combined(*choices: Sequence[Point]) -> list[Point]:
    """Every combination of points over different axes, with the last varying fastest."""
    return [{key: value for point in points for key, value in point.items()} for points in itertools.product(*choices)]


def most_points(*roots: Node) -> int:
    """How many copies of `roots` one thread should hold: a power of two."""
    return power_of_two_below(_NODES_A_THREAD // sum(1 for _ in walk(roots)))


def streams(items: Sequence[Access], axis: Axis) -> list[Access]:
    """The large accesses that move one element with each step of `axis`."""
    return [item for item in large(items) if item.buffer.length is None and pace(item.index, axis) == 1]


def power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _at(root: Group, point: Point) -> Group:
    return rewrite(root, lambda node: node if node.axes.isdisjoint(point) else point.get(node))
