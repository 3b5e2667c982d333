"""A team of threads takes each row through the kernel's stages.

    along rows    a team's threads are adjacent, from part of a warp to a whole block, and load vectors of the row
    across rows   adjacent threads take adjacent rows, up to a cache line of them; a small window has a team of one
    both          when some accesses run along and others across, a warp is a patch that fills whole sectors either way

A row that fits the team's registers is unrolled, and later stages reuse what earlier ones loaded and computed.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from torch_backend._ir.expr import Buffer, Load, identity
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._ir.loops import Barrier, Kind, Space, Statement, allocated, assign, block
from torch_backend._schedule.accesses import SHORT, Access, accesses, footprint, large, pace
from torch_backend._schedule.cuda.mapping import coalesce, counter, looped, pin, to_grid
from torch_backend._schedule.cuda.scan import fuse_scan, spill_scan
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._schedule.cuda.variant import Assumptions, CudaVariant, Team
from torch_backend._schedule.cuda.vectors import most_points, power_of_two_above, streams, widest_lanes
from torch_backend._symbolic.index import Axis, Extent, Ix, hint, product
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.ranges import ceil_div, ceil_divide
from torch_backend._target import CudaTarget

_ONCE = Axis("once", 0, 1)  # Leaves a stage without axes to the team's first thread.


@dataclass(frozen=True)
class RowShape:
    team: Team
    row_lanes: int
    inner_lanes: int
    direction: str
    shares: int = 1  # The blocks that share out the last stage. Each does all the others itself.


def reduce(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    kernel = variant.kernel
    if len(kernel.stages) == 1:
        return []
    items = large([item for item in accesses(kernel.stores) if item.buffer.length is None])
    guide = max(items, key=lambda item: (footprint(item), isinstance(item, Load)))
    outer = sorted(kernel.outer, key=lambda axis: -(pace(guide.index, axis) or float("inf")))
    variant = dataclasses.replace(variant, kernel=Kernel(tuple(outer), kernel.stages))
    length = _length(max(kernel.stages, key=lambda stage: points(stage.inner)))
    shape = _shape(assumed := Assumptions(variant), items, hint(length), target)
    shape = dataclasses.replace(shape, shares=_shares(kernel, shape, target))
    found = [_in_teams(assumed, shape)]
    if not variant.speculative and not isinstance(length, int) and shape.team.size < TUNING.threads // 2:
        roomy = _shape(grown := Assumptions(variant), items, TUNING.grown_row_hint, target)
        grown.require(length - max(TUNING.grown_row, TUNING.growth * hint(length)))
        found.insert(0, _in_teams(grown, dataclasses.replace(roomy, shares=shape.shares)))
    return found


def _shape(assumed: Assumptions, items: Sequence[Access], length: int, target: CudaTarget) -> RowShape:
    kernel, warp, most = assumed.kernel, TUNING.warp, TUNING.team_threads
    across = [item for item in items if kernel.outer and 0 < pace(item.index, kernel.outer[-1]) <= SHORT]
    lasts = [stage.inner[-1] for stage in kernel.stages if stage.inner and hint(stage.inner[-1].extent) > SHORT]
    along = [x for x in items if x not in across and any(0 < pace(x.index, a) <= TUNING.near_stride for a in lasts)]
    budget, rows = most_points(kernel), points(kernel.outer)
    itemsize = min((item.buffer.dtype.itemsize for item in across), default=1)

    def team_size(least: int, row_lanes: int, inner_lanes: int) -> int:
        """Enough threads for one pass over the row, and more if the rows are too few to fill the device."""
        size = max(least, power_of_two_above(ceil_div(length * row_lanes, TUNING.pass_elements)))
        while size * rows < target.multiprocessors * TUNING.busy_threads * row_lanes and size * inner_lanes < length:
            size *= 2
        return size

    if across and not along:
        wanted = min(TUNING.row_lanes, max(budget // TUNING.pass_repeats, 1))
        lanes = widest_lanes(assumed, kernel.outer, streams(across, kernel.outer[-1]), wanted)
        size, width = team_size(1, lanes, 1) if length > TUNING.resident_elements else 1, lanes * itemsize
        run = min(max(most // size, 2 * TUNING.sector_bytes // width), TUNING.line_bytes // width)
        step = min(warp, run, power_of_two_above(hint(kernel.outer[-1].extent) // lanes))
        return RowShape(Team(step, min(size, most // step)), lanes, 1, "across")
    step = TUNING.sector_bytes // itemsize if across else 1
    lanes = min((_inner_lanes(assumed, stage, budget) for stage in kernel.stages if stage.inner), default=1)
    size = team_size(min(warp // step, max(warp // lanes, 1), power_of_two_above(ceil_div(length, lanes))), 1, lanes)
    return RowShape(Team(step, min(size, most // step)), 1, lanes, "along and across" if across else "along")


def _shares(kernel: Kernel, shape: RowShape, target: CudaTarget) -> int:
    """A short reduction that is broadcast far is worth repeating in many blocks, if none can see another's stores."""
    *early, last = kernel.stages
    written = {store.buffer for store in kernel.stores if not store.combine}
    if any(stage.scans for stage in early) or any(load.buffer in written for load in kernel.loads):
        return 1
    repeated = max(sum(points(stage.inner) for stage in early), shape.team.size * TUNING.pass_elements)
    threads = max(points(kernel.outer) * shape.team.size // shape.row_lanes, TUNING.threads)
    wanted = TUNING.waves * target.multiprocessors * TUNING.busy_threads // threads
    return max(min(wanted, points(last.inner) // (2 * repeated)), 1)


def _inner_lanes(assumed: Assumptions, stage: Stage, most: int) -> int:
    moving = streams(accesses(stage.stores), stage.inner[-1])
    stores = [item for item in moving if isinstance(item, Store)]
    if not moving and assumed.speculative:  # It has no vectors of its own, and can follow the other stages'.
        return max(n for n in (1, 2, 4, 8) if n <= most and assumed.divides(n, _length(stage)))
    return widest_lanes(assumed, stage.inner, stores or sorted(moving, key=footprint, reverse=True)[:1], most)


def _in_teams(assumed: Assumptions, shape: RowShape) -> CudaVariant:
    kernel, team, share = assumed.kernel, shape.team, counter("share", shape.shares)
    stages = [Stage(stage.inner or (_ONCE,), stage.stores) for stage in kernel.stages]
    scratch: dict[Buffer, Extent] = {}
    parts, totals = [], []
    while stages:
        spills: dict[Buffer, Extent] = {}
        if stages[0].scans:
            stages, spills = (fused, {}) if (fused := fuse_scan(stages)) else spill_scan(stages, kernel.outer)
        stage, *stages = stages
        starts = [Store(s.buffer, 0, identity(s.combine, s.buffer.dtype), None) for s in stage.stores if s.combine]
        parts += [assign(starts), _passes(assumed, shape, stage, 0 if stages else share)]
        if spills:
            parts.append(Barrier())
        totals += [store.buffer for store in starts]
        scratch |= spills
    rows = coalesce(assumed, kernel.outer, shape.row_lanes, allocated(totals, Space.REGISTERS, block(*parts)))
    nest = looped([(share, Kind.GPU_BLOCK)], to_grid(rows, max(TUNING.threads // team.size, team.step)))
    reason = f"{shape.direction} rows, with {team.size} {'threads' if team.size > 1 else 'thread'} a row"
    needs = tuple(scratch.items())
    return assumed.variant(tactic="reduce", reason=reason, numbers=shape, nest=nest, team=team, scratch=needs)


def _passes(assumed: Assumptions, shape: RowShape, stage: Stage, share: Ix) -> Statement:
    """The team takes the stage's vectors in order: in each pass, a few for each member."""
    size, length, shares = shape.team.size, _length(stage), 1 if share == 0 else shape.shares
    lanes = 1 if length == 1 else shape.inner_lanes
    if not assumed.divides(lanes, stage.inner[-1].extent):
        assumed.assume_divides(lanes, length)
    chunks, elements = length // lanes, lanes * shape.row_lanes
    most = max(min(TUNING.resident_elements, most_points(assumed.kernel)) // elements, 1)
    repeats = ceil_div(hint(chunks), size)
    count: Extent = 1
    if shares == 1 and 0 < repeats <= most and (assumed.speculative or isinstance(chunks, int)):
        assumed.require(repeats * size - chunks, chunks - 1)  # An empty row has no element for a hoisted load to read.
    else:
        repeats = min(max(TUNING.pass_elements // elements, 1), most, TUNING.pass_repeats)
        count = ceil_divide(chunks, shares * repeats * size)
    step, repeat, member = counter("pass", count), counter("repeat", repeats), counter("member", size)
    vectors = coalesce(assumed, stage.inner, lanes, assign(stage.stores))
    mine = pin(vectors, ((share * count + step) * repeats + repeat) * size + member)
    return looped([(step, Kind.SERIAL), (repeat, Kind.UNROLLED), (member, Kind.GPU_THREAD)], mine)


def _length(stage: Stage) -> Extent:
    return product(axis.extent for axis in stage.inner)
