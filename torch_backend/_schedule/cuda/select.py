"""Instruction selection: from the grid's nest to one thread's code.

thread for k in 256b..min(256b + 256, n): vector for w in 4k..4k + 4: out[w] = x[w]
    =>  k = 256 * blockIdx.x + threadIdx.x;  put<4>(out, 4k, fetch<4>(x, 4k, guard = k < n), guard = k < n)

Only serial loops stay loops. The others give a thread its points, and each statement is done for all its points at
once. A thread past the end of a loop goes on with its accesses predicated, since barriers and shuffles need it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch_backend._ir.expr import Apply, Buffer, Expr, Load, identity, where
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import (
    Allocate,
    Assign,
    Block,
    For,
    If,
    Kind,
    Space,
    Statement,
    allocated,
    band,
    block,
    loops_in,
    nested,
    updated,
)
from torch_backend._schedule.cuda.guards import as_tile_fill, branched, guarded
from torch_backend._schedule.cuda.mapping import Innermost, Position
from torch_backend._schedule.cuda.teams import team_reduction, team_scan
from torch_backend._schedule.cuda.thread_code import TRUE, Coordinate, Live, Put, every, holds
from torch_backend._schedule.cuda.variant import Assumptions, CudaVariant
from torch_backend._schedule.cuda.vectors import join_guards, join_loads, join_stores
from torch_backend._symbolic.index import Axis, Extent, Ix, Pick, bounds, product
from torch_backend._symbolic.node import axes_of, find, replace, rewrite
from torch_backend._target import CudaTarget

Point = dict[Any, Any]  # For each loop around, the index of its axis and the predicate that its `Live` stands for.

_ROW = Axis("which row", 0, 1 << 20)  # Of a thread's rows, each of which has its own accumulators.
_POINT = Axis("which point", 0, 1 << 20)  # Of a thread's points in a pass of a scan.
_REGION = Axis("region", 0, 1)  # Live where the conditions of the predicated `If`s around hold.


def select_instructions(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    loops, step, size = loops_in(variant.nest), variant.team.step, variant.team.size
    blocks = [loop for loop in reversed(loops) if loop.kind is Kind.GPU_BLOCK]
    teams, *members = (loop for loop in loops if loop.kind is Kind.GPU_THREAD)
    thread = Axis("threadIdx.x", 0, teams.longest * size)
    offsets: dict[Axis, Ix] = {teams.axis: thread // (step * size) * step + thread % step}
    offsets |= {loop.axis: thread // step % size for loop in members}
    offsets |= {b.axis: 0 if b.length == 1 else Axis(f"blockIdx.{x}", 0, b.length) for b, x in zip(blocks, "xy")}

    selector = _ThreadSelector(Assumptions(variant), offsets)
    code = selector.select(variant.nest, [{_REGION: 0, Live(_REGION): TRUE}])
    shared = [allocation.buffer for allocation in find(Allocate, code)]
    code = allocated([b for b in find(Buffer, code) if b.length is not None and b not in shared], Space.REGISTERS, code)
    grid, positions = tuple(loop.length for loop in blocks), tuple(selector.positions)
    launch = {"grid": grid, "threads": thread.extent, "least_blocks": _least_blocks(variant)}
    return [selector.assumed.variant(code=code, positions=positions, **launch)]


def _least_blocks(variant: CudaVariant) -> int:
    """Left to aim at full occupancy, ptxas spills around the long argument reduction of these functions."""
    return 1 if any(x.op in ("sin", "cos", "tan") for x in find(Apply, variant.kernel)) else 0


class _ThreadSelector:
    """`offsets` has, for each block and thread loop, how far this thread's index is from the loop's start."""

    def __init__(self, assumed: Assumptions, offsets: dict[Axis, Ix]) -> None:
        self.assumed, self.offsets = assumed, offsets
        self.positions: dict[Extent, None] = {}

    def select(self, statement: Statement, points: list[Point]) -> Statement:
        match statement:
            case Block(parts):
                return block(*(self.select(part, points) for part in parts))
            case For():
                loops, inner = band(statement)
                rows = len(points)
                for loop in loops:
                    points = [found for point in points for found in self._iterations(loop, point)]
                if isinstance(inner, Assign) and inner.stores[0].combine and not inner.stores[0].accumulates:
                    return self._accumulation(loops, inner.stores, points, rows)
                return nested(_serial(loops), self.select(inner, points))
            case If(condition, then, otherwise) if otherwise is block():
                tests = [every(p[Live(_REGION)], self._below(-1 - _at(condition, p), 0)) for p in points]
                return self.select(then, [point | {Live(_REGION): test} for point, test in zip(points, tests)])
            case If(condition, then, otherwise):
                (point,) = points
                return If(holds(_at(condition, point)), self.select(then, points), self.select(otherwise, points))
            case Allocate(buffer, Space.REGISTERS, body):
                rows_at = [p | {_ROW: n, Live(_ROW): _at(_all_live(p), p)} for n, p in enumerate(points)]
                return self.select(_for_each_row(body, buffer, len(points)), rows_at)
            case Allocate():
                return statement.around(self.select(statement.body, points))
            case Assign(stores) if stores[0].index is _ROW:
                return block()  # A team's instructions set their accumulators to the identity themselves.
            case Assign(stores):
                code = self._writes(stores, points)
                may_branch = _ROW not in points[0] and any(store.buffer.length is None for store in stores)
                return branched(code) if may_branch else code
        return statement

    def _iterations(self, loop: For, point: Point) -> Iterator[Point]:
        """An index is live if it is below its loop's stop, and the indices that it is worked out from are live."""
        inherited = [point[Live(axis)] for axis in (_REGION, *axes_of(loop.start, loop.stop))]
        if isinstance(loop.axis, Innermost):
            inherited.append(_at(_all_live(point), point))
        start, limit = _at(loop.start, point), _limit(loop)
        if loop.kind is Kind.SERIAL or loop.axis in self.offsets:
            indices = [start + self.offsets.get(loop.axis, loop.axis)]
        else:
            assert isinstance(loop.longest, int)
            indices = [start + n for n in range(loop.longest)]
        for index in indices:
            live = every(*inherited, TRUE if limit is None else self._below(index, _at(limit, point)))
            if loop.kind is Kind.LET and not isinstance(loop.axis, Position):
                index = _coordinate(index, loop.axis.extent)
            yield point | {loop.axis: index, Live(loop.axis): live}

    def _below(self, index: Ix, limit: Ix) -> Expr:
        greatest = bounds(index)[1]
        assert greatest is not None
        self.positions[greatest] = None
        return holds(limit - 1 - index)

    def _unrolled(self, stores: Sequence[Store], points: Sequence[Point]) -> Assign:
        code = Assign(tuple(store for point in points for store in _at(Assign(tuple(stores)), point).stores))
        return join_loads(self.assumed, join_guards(self.assumed, code) if len(points) > 1 else code)

    def _writes(self, stores: Sequence[Store], points: Sequence[Point]) -> Assign:
        """A tile has a slot for every point, live or not, so its stores need no guard."""
        live = _all_live(points[0])
        stores = [as_tile_fill(store) or general for store, general in zip(stores, guarded(stores), strict=True)]
        puts = [Put(s.buffer, s.index, s.value, s.combine, TRUE if s.buffer.length else live, ()) for s in stores]
        return join_stores(self.assumed, self._unrolled(puts, points))

    def _accumulation(self, loops: list[For], stores: Sequence[Store], points: list[Point], rows: int) -> Statement:
        """A reduction, or a scan if other stores take the results so far. Dead points give the identity."""
        updates, writes = [s for s in stores if s.combine], [s for s in stores if not s.combine]
        live, passes = every(*(Live(loop.axis) for loop in loops)), _serial(loops)
        masked = [
            Store(s.buffer, 0, where(live, s.value, identity(s.combine, s.value.dtype)), None) for s in guarded(updates)
        ]
        copies, count = self._unrolled(masked, points).stores, len(points) // rows
        results = {updated(s): Buffer(f"{s.buffer.name}_at", s.buffer.dtype, len(points)) for s in updates}
        phases = []
        for row in range(rows):
            mine = range(row * count, (row + 1) * count)
            for n, update in enumerate(updates):
                op, total = str(update.combine), Load(update.buffer, row)
                terms = [copies[point * len(updates) + n].value for point in mine]
                if writes:
                    places = [Load(results[updated(update)], point) for point in mine]
                    phases.append(team_scan(op, total, terms, places, loops[-1].lanes))
                else:
                    phases.append(team_reduction(op, total, terms, product(loop.length for loop in passes)))
        before, steps, after = ([s for part in phase for s in part] for phase in zip(*phases))
        if writes:
            scanned = replace(Assign(tuple(writes)), {value: Load(buffer, _POINT) for value, buffer in results.items()})
            numbered = [p | {_POINT: n, Live(_POINT): _at(_all_live(p), p)} for n, p in enumerate(points)]
            steps.append(self._writes(scanned.stores, numbered))
        return block(*before, nested(passes, block(*steps)), *after)


def _limit(loop: For) -> Ix | None:
    """What cuts the loop short of its longest, if anything can: n, for a stop of min(start + longest, n)."""
    full = loop.start + loop.longest
    if isinstance(loop.stop, Pick) and loop.stop.then == full:
        return loop.stop.otherwise
    return None if loop.stop == full else loop.stop


def _serial(loops: Sequence[For]) -> list[For]:
    return [loop for loop in loops if loop.kind is Kind.SERIAL]


def _coordinate(value: Ix, extent: Extent) -> Ix:
    return 0 if extent == 1 else value if isinstance(value, int | Axis) else Coordinate("c", 0, extent, value)


def _all_live(point: Point) -> Expr:
    return every(*(key for key in point if isinstance(key, Live)))


def _for_each_row(body: Statement, accumulator: Buffer, rows: int) -> Statement:
    copies = Buffer(f"{accumulator.name}_of_row", accumulator.dtype, rows)

    def own(node: Any) -> Any:
        is_access = isinstance(node, Load | Store) and node.buffer is accumulator
        return node.rebuilt([copies, _ROW, *node.children[2:]]) if is_access else None

    return rewrite(body, own, again=True)


def _at(root: Any, point: Point) -> Any:
    return rewrite(root, lambda node: node if node.axes.isdisjoint(point) else point.get(node))
