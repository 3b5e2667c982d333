"""Move a tile through shared memory, so that every access to global memory runs along its own low axes.

The low axes of an access are the run of axes that is contiguous for it. The output's make one side of the tile, and
each other permutation adds a side. A block loads the permuted operands along their sides, computes along the output's,
and then stores any permuted outputs along theirs.

The tile is swizzled. Along each side, all first lanes of the vectors come before all second lanes, and the pitch is
odd; a warp takes the rows whose banks fill the gaps between each other's. So no access has a bank conflict, and a
thread's slots differ only by constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_backend._ir.expr import Buffer
from torch_backend._ir.kernel import Kernel
from torch_backend._schedule.accesses import pace
from torch_backend._schedule.cuda.guards import branched, guarded_stores
from torch_backend._schedule.cuda.plan import (
    THREADS,
    WARP,
    Plan,
    Point,
    combined,
    coordinate,
    most_points,
    power_of_two_above,
)
from torch_backend._schedule.cuda.program import TRUE, Barrier, Fetch, Group, Program, Put, Statement, Write
from torch_backend._symbolic.index import Axis, Extent, Ix, product
from torch_backend._symbolic.layout import points, unflatten
from torch_backend._symbolic.node import axes_of, find, replace
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CudaTarget

_SHARED_BYTES = 48 << 10  # What a block may declare on every architecture.
_LARGE_TILE, _SMALL_TILE = 64 * 64, 32 * 32
_MOST_SIDES = 3
_NEAR = 2  # A step of up to so many elements still counts as contiguous.
_SLOT = Axis("slot", 0, 1 << 20)


@dataclass(eq=False)
class _Side:
    axes: list[Axis]
    items: list[Fetch | Put] = field(default_factory=list)
    size: int = 1
    lanes: int = 1

    @property
    def extent(self) -> Extent:
        return product(axis.extent for axis in self.axes)

    @property
    def width(self) -> int:
        """The threads along it."""
        return self.size // self.lanes


def transpose(kernel: Kernel, target: CudaTarget, vectors: bool) -> list[Program]:
    puts = guarded_stores(kernel.stores, kernel.outer)
    sides = _sides(kernel.outer, [*puts, *find(Fetch, *puts)])
    if len(sides) < 2:
        return []
    _grow(sides, kernel.outer)
    plan = Plan(vectors)
    _choose_sizes(plan, sides, most_points(kernel) if vectors else 1)
    slots = _pitches(sides)[-1]
    tiles: dict[Fetch | Put, Buffer] = {}
    for item in (item for side in sides[1:] for item in side.items):
        if slots * sum(_slot_bytes(staged) for staged in (*tiles, item)) <= _SHARED_BYTES:
            tiles[item] = Buffer(f"tile{len(tiles)}", item.buffer.dtype, slots)

    high = [axis for axis in kernel.outer if not any(axis in side.axes for side in sides)]
    counts = [*(axis.extent for axis in high), *(ceil_divide(side.extent, side.size) for side in reversed(sides))]
    place = list(map(coordinate, unflatten(plan.block(product(counts)), counts), counts))
    origins = dict(zip(reversed(sides), place[len(high) :], strict=True))

    def along(side: _Side, puts: Sequence[Put]) -> tuple[Put, ...]:
        return plan.puts(puts, combined([dict(zip(high, place, strict=False))], _points(plan, side, sides, origins)))

    held = {item: Fetch(tile, _SLOT, TRUE, 1) for item, tile in tiles.items()}
    before: list[Statement] = []
    after: list[Statement] = []
    for side in sides[1:]:
        staged = [item for item in side.items if item in tiles]
        if loads := [Put(tiles[item], _SLOT, TRUE, (item,)) for item in staged if isinstance(item, Fetch)]:
            before.append(Write(along(side, loads)))
        if stores := [
            Put(item.buffer, item.index, item.guard, (held[item],)) for item in staged if isinstance(item, Put)
        ]:
            after.append(Write(along(side, stores)))
    main = Group(tuple(Put(tiles[put], _SLOT, TRUE, put.values) if put in tiles else put for put in puts))
    body = branched(along(sides[0], replace(main, held).items))
    body = (*before, *[Barrier()][: len(before)], *body, *[Barrier()][: len(after)], *after)
    shape = " x ".join(str(side.size) for side in sides)
    return [plan.program("transpose", f"accesses differ in their low axes: {shape} tiles in shared memory", body)]


def _sides(axes: Sequence[Axis], items: Sequence[Fetch | Put]) -> list[_Side]:
    """The output's side, and one for each other axis that some access is contiguous along."""
    sides = {axis: _Side([axis]) for axis in axes[-1:]}
    for item in sorted(items, key=lambda item: -points(axes_of(item.index))) if axes else ():
        paces = {axis: step for axis in reversed(axes) if (step := pace(item.index, axis))}
        low = min(paces, key=paces.__getitem__, default=None)
        if 0 < paces.get(axes[-1], 0) <= _NEAR:
            sides[axes[-1]].items.append(item)
        elif low and axes[-1] in paces and paces[low] <= _NEAR and not find(Fetch, item.index, item.guard):
            if low in sides or len(sides) < _MOST_SIDES:
                sides.setdefault(low, _Side([low])).items.append(item)
    return list(sides.values()) if all(side.items for side in sides.values()) else []


def _grow(sides: Sequence[_Side], axes: Sequence[Axis]) -> None:
    """Give the shortest side the next axis that is contiguous for it, until the sides fill their tiles."""
    free = [axis for axis in axes if not any(axis in side.axes for side in sides)]
    growing = list(sides)
    while growing:
        side = min(growing, key=lambda side: points(side.axes))
        index, length = side.items[0].index, points(side.axes)
        reach = _NEAR * length * pace(index, side.axes[-1])
        following = [axis for axis in free if 0 < pace(index, axis) <= reach]
        if following and length < 512 and length % 64:
            side.axes.insert(0, min(following, key=lambda axis: pace(index, axis)))
            free.remove(side.axes[0])
        else:
            growing.remove(side)


def _choose_sizes(plan: Plan, sides: Sequence[_Side], points_a_thread: int) -> None:
    staged_bytes = sum(_slot_bytes(item) for side in sides[1:] for item in side.items)
    roomy = points_a_thread >= _LARGE_TILE // THREADS and staged_bytes <= 8
    volume = _LARGE_TILE if roomy else _SMALL_TILE
    for side in sides:
        length = points(side.axes)
        wasteful = -length % 64 - -length % 32 > length // 8
        side.size = min(power_of_two_above(length), 32 if wasteful else 64)
    while math.prod(side.size for side in sides) > volume:
        max(reversed(sides), key=lambda side: side.size).size //= 2
    longest = max(sides, key=lambda side: points(side.axes) / side.size)
    while math.prod(side.size for side in sides) < _SMALL_TILE and longest.size < points(longest.axes):
        longest.size *= 2
    volume = math.prod(side.size for side in sides)
    plan.threads = min(THREADS, volume)
    for side in sides:
        most = min(side.size, volume // plan.threads)
        stores = [item for item in side.items if isinstance(item, Put)]
        side.lanes = plan.lanes(side.axes, stores or side.items[:1], most)


def _points(plan: Plan, fast: _Side, sides: Sequence[_Side], origins: dict[_Side, Ix]) -> list[Point]:
    """A thread's share of the tile, when threads run along `fast`."""
    others = [side for side in sides if side is not fast]
    pitches = dict(zip(sides, _pitches(sides), strict=False))
    found = []
    for first in range(0, fast.width * math.prod(side.size for side in others), plan.threads):
        *rows, column = unflatten(plan.thread + first, [*(side.size for side in others), fast.width])
        rows[-1] = _spread(rows[-1], others[-1].size, fast.width)
        across, slot = [], column * pitches[fast]
        for side, row in zip(others, rows, strict=True):
            position = origins[side] * side.size + row % side.width * side.lanes + row // side.width
            across.append(plan.points(side.axes, position))
            slot += row * pitches[side]
        lanes = plan.points(fast.axes, origins[fast] * fast.width + column, fast.lanes)
        found += combined(*across, [p | {_SLOT: slot + n * fast.width * pitches[fast]} for n, p in enumerate(lanes)])
    return found


def _spread(row: Ix, rows: int, width: int) -> Ix:
    """Renumber rows so that those of one warp, each `width` banks wide, lie `width` apart."""
    if width >= WARP or rows < WARP:
        return row
    together = WARP // width
    return row % together * width + row // together % width + row // WARP * WARP


def _pitches(sides: Sequence[_Side]) -> list[int]:
    """The step in slots along each side, and then the slots in all."""
    pitches = [1]
    for side in sides:
        pitches.append(pitches[-1] * side.size | 1)
    return pitches


def _slot_bytes(item: Fetch | Put) -> int:
    return max(item.buffer.dtype.itemsize, 4)
