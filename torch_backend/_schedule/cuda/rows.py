"""Which rows a thread works on, and which of a row's points it takes in each pass over a stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_backend._ir.expr import Expr, apply, identity, where
from torch_backend._ir.kernel import Kernel, Stage
from torch_backend._schedule.cuda.guards import guarded
from torch_backend._schedule.cuda.plan import THREADS, Plan, Point, combined, most_points
from torch_backend._schedule.cuda.program import Body, Live, Loop, Statement, Team, every
from torch_backend._symbolic.index import Axis, Extent, hint, product
from torch_backend._symbolic.ranges import ceil_divide

IN_REGISTERS, IN_A_PASS = 32, 16  # Elements a thread: of a row that is unrolled whole, and of a longer one.
ROW = Axis("row", 0, 1 << 20)  # Which of a thread's rows.


@dataclass(frozen=True)
class Shape:
    team: Team
    row_lanes: int
    inner_lanes: int
    reason: str
    shares: int = 1  # The blocks that share out the last stage. Each does all the others itself.


@dataclass(frozen=True)
class Passes:
    """In each of `count` passes, a thread has `points`, in runs of `lanes` adjacent ones."""

    count: Extent
    points: list[Point]
    lanes: int

    def around(self, statements: Sequence[Statement]) -> Body:
        return tuple(statements) if self.count == 1 else (Loop(Axis("pass", 0, self.count), tuple(statements)),)


class Rows:
    """Threads past the last row go on with their accesses guarded, since barriers and shuffles need them all."""

    def __init__(self, plan: Plan, kernel: Kernel, shape: Shape) -> None:
        self.plan, self.kernel, self.shape = plan, kernel, shape
        step, size = shape.team.step, shape.team.size
        plan.threads = max(THREADS, step * size)
        count, teams = product(axis.extent for axis in kernel.outer) // shape.row_lanes, plan.threads // size
        row = plan.block(ceil_divide(count, teams)) * teams + plan.thread // (step * size) * step + plan.thread % step
        self.member = plan.thread // step % size
        live = {Live(ROW): plan.live(row, count)}
        self.points = [
            point | live | {ROW: n} for n, point in enumerate(plan.points(kernel.outer, row, shape.row_lanes))
        ]

    def passes(self, stage: Stage, shares: int = 1) -> Passes:
        plan, size, length = self.plan, self.shape.team.size, length_of(stage)
        lanes = 1 if length == 1 else self.shape.inner_lanes
        if not plan.divides(lanes, stage.inner[-1].extent):
            plan.assume_divides(lanes, length)
        chunks, elements = length // lanes, lanes * len(self.points)
        most = max(min(IN_REGISTERS, most_points(self.kernel)) // elements, 1)
        repeats = -(-hint(chunks) // size)
        count: Extent = 1
        if shares == 1 and 0 < repeats <= most and (plan.vectors or isinstance(chunks, int)):
            plan.require(repeats * size - chunks)
            plan.require(chunks - 1)  # Or a load that is the same all along the row might have nothing to read.
        else:
            repeats = min(max(IN_A_PASS // elements, 1), most, 4)
            count = ceil_divide(chunks, shares * repeats * size)
        share = 0 if shares == 1 else plan.block(shares)
        first = (share * count + (0 if count == 1 else Axis("pass", 0, count))) * repeats
        runs = [plan.points(stage.inner, (first + repeat) * size + self.member, lanes) for repeat in range(repeats)]
        return Passes(count, [point for run in runs for point in run], lanes)

    def values(self, stage: Stage, passes: Passes) -> list[list[tuple[Expr, ...]]]:
        """What a combining stage stores, by row, point and store. Past the row's end, it is the op's identity."""
        live, count = every(*map(Live, stage.inner)), len(passes.points)
        values = [where(live, s.value, identity(s.combine, s.value.dtype)) for s in guarded(stage.stores)]
        copies = self.plan.at(values, combined(self.points, passes.points))
        return [copies[start : start + count] for start in range(0, len(copies), count)]


def length_of(stage: Stage) -> Extent:
    return product(axis.extent for axis in stage.inner)


def tree(op: str, values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return apply(op, tree(op, values[:half]), tree(op, values[half:])) if half else values[0]
