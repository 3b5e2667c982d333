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

from torch_backend._ir.expr import Expr, Load
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import Barrier, Kind, Space, Statement, allocated, assign, band, block, loop_over
from torch_backend._schedule.accesses import Access, accesses, pace
from torch_backend._schedule.cuda.guards import hoistable_loads
from torch_backend._schedule.cuda.mapping import Innermost, coalesce, counter, let, looped, pin, unflattened
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._schedule.cuda.variant import Assumptions, CudaVariant
from torch_backend._schedule.cuda.vectors import most_points, power_of_two_above, widest_lanes
from torch_backend._schedule.primitives.stage import local_copy
from torch_backend._symbolic.index import Axis, Ix, product
from torch_backend._symbolic.layout import points, unflatten
from torch_backend._symbolic.node import axes_of, find, replace
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CudaTarget

_SLOT = Innermost("slot", 0, 1 << 20)  # A point's place in the tile. Only the slot of a live point holds data.


@dataclass(frozen=True)
class SharedTile:
    """`sizes` and `lanes` are for each side, starting with the output's."""

    threads: int
    sizes: tuple[int, ...]
    lanes: tuple[int, ...]


@dataclass(eq=False)
class _Side:
    axes: list[Axis]
    items: list[Access] = field(default_factory=list)
    size: int = 1
    lanes: int = 1

    @property
    def origin(self) -> Axis:
        """Which tile along it a block has."""
        return Axis(f"{self.axes[-1].name}t", 0, ceil_divide(product(axis.extent for axis in self.axes), self.size))

    @property
    def width(self) -> int:
        """The threads along it."""
        return self.size // self.lanes


def transpose(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    kernel, assumed = variant.kernel, Assumptions(variant)
    hoistable = hoistable_loads(kernel.stores)
    sides = _sides(kernel, hoistable)
    if len(sides) < 2:
        return []
    _grow(sides, kernel.outer)
    numbers = _choose_sizes(assumed, sides)
    slots = _pitches(sides)[-1]
    each_slot = loop_over(_SLOT, block()).between(0, slots, slots)
    tiles: dict[Access, Load] = {}
    for item in (item for side in sides[1:] for item in side.items):
        if slots * sum(map(_slot_bytes, (*tiles, item))) <= TUNING.shared_bytes:
            tiles[item] = local_copy(Load(item.buffer, item.index), f"tile{len(tiles)}", [], [each_slot]).place

    thread, fills, drains = Axis("thread", 0, numbers.threads), [], []
    for side in sides[1:]:
        staged = [(item, tiles[item]) for item in side.items if item in tiles]
        if loads := [Store(tile.buffer, _SLOT, hoistable[x], None) for x, tile in staged if isinstance(x, Load)]:
            fills.append(_sweep(assumed, sides, side, thread, loads))
        if stores := [Store(x.buffer, x.index, tile, None) for x, tile in staged if isinstance(x, Store)]:
            drains.append(_sweep(assumed, sides, side, thread, stores))
    held = {item: tile for item, tile in tiles.items() if isinstance(item, Load)}
    stores = [replace(Store(tiles[s].buffer, _SLOT, s.value, None) if s in tiles else s, held) for s in kernel.stores]
    compute = _sweep(assumed, sides, sides[0], thread, stores)
    body = block(*fills, Barrier(), compute) if fills else compute
    body = block(body, Barrier(), *drains) if drains else body
    body = allocated([tile.buffer for tile in tiles.values()], Space.SHARED, looped([(thread, Kind.GPU_THREAD)], body))

    place = [axis for axis in kernel.outer if not any(axis in side.axes for side in sides)]
    place += [side.origin for side in reversed(sides)]
    blocks = Axis("block", 0, product(axis.extent for axis in place))
    nest = looped([(blocks, Kind.GPU_BLOCK)], unflattened(blocks, place, body))
    reason = f"accesses differ in their low axes: {' x '.join(map(str, numbers.sizes))} tiles in shared memory"
    return [assumed.variant(tactic="transpose", reason=reason, numbers=numbers, nest=nest)]


def _sides(kernel: Kernel, hoistable: dict[Load, Expr]) -> list[_Side]:
    """The output's side, and one for each other axis that some access is contiguous along."""
    axes, near = kernel.outer, TUNING.near_stride
    sides = {axis: _Side([axis]) for axis in axes[-1:]}
    for item in sorted(accesses(kernel.stores), key=lambda item: -points(axes_of(item.index))) if axes else ():
        paces = {axis: step for axis in reversed(axes) if (step := pace(item.index, axis))}
        low = min(paces, key=paces.__getitem__, default=None)
        movable = item in hoistable if isinstance(item, Load) else not find(Load, item.index)
        if 0 < paces.get(axes[-1], 0) <= near:
            sides[axes[-1]].items.append(item)
        elif low and axes[-1] in paces and paces[low] <= near and movable:
            if low in sides or len(sides) < TUNING.tile_sides:
                sides.setdefault(low, _Side([low])).items.append(item)
    return list(sides.values()) if all(side.items for side in sides.values()) else []


def _grow(sides: Sequence[_Side], axes: Sequence[Axis]) -> None:
    """Give the shortest side the next axis that is contiguous for it, until the sides fill their tiles."""
    free = [axis for axis in axes if not any(axis in side.axes for side in sides)]
    growing = list(sides)
    while growing:
        side = min(growing, key=lambda side: points(side.axes))
        index, length = side.items[0].index, points(side.axes)
        reach = TUNING.near_stride * length * pace(index, side.axes[-1])
        following = [axis for axis in free if 0 < pace(index, axis) <= reach]
        if following and length < TUNING.long_side and length % TUNING.tile_side:
            side.axes.insert(0, min(following, key=lambda axis: pace(index, axis)))
            free.remove(side.axes[0])
        else:
            growing.remove(side)


def _choose_sizes(assumed: Assumptions, sides: Sequence[_Side]) -> SharedTile:
    staged_bytes = sum(_slot_bytes(item) for side in sides[1:] for item in side.items)
    roomy = assumed.speculative and most_points(assumed.kernel) >= TUNING.large_tile // TUNING.threads
    volume = TUNING.large_tile if roomy and staged_bytes <= TUNING.large_tile_bytes else TUNING.small_tile
    for side in sides:
        length, full = points(side.axes), TUNING.tile_side
        wasteful = -length % full - -length % (full // 2) > length // TUNING.least_tile_saving
        side.size = min(power_of_two_above(length), full // 2 if wasteful else full)
    while math.prod(side.size for side in sides) > volume:
        max(reversed(sides), key=lambda side: side.size).size //= 2
    longest = max(sides, key=lambda side: points(side.axes) / side.size)
    while math.prod(side.size for side in sides) < TUNING.small_tile and longest.size < points(longest.axes):
        longest.size *= 2
    volume = math.prod(side.size for side in sides)
    threads = min(TUNING.threads, volume)
    for side in sides:
        stores = [item for item in side.items if isinstance(item, Store)]
        side.lanes = widest_lanes(assumed, side.axes, stores or side.items[:1], min(side.size, volume // threads))
    return SharedTile(threads, tuple(side.size for side in sides), tuple(side.lanes for side in sides))


def _sweep(assumed: Assumptions, sides: Sequence[_Side], fast: _Side, thread: Axis, stores: list[Store]) -> Statement:
    """`stores` at each point of the tile, with adjacent threads along `fast`."""
    others = [side for side in sides if side is not fast]
    pitches, shape = dict(zip(sides, _pitches(sides), strict=False)), [*(side.size for side in others), fast.width]
    step = counter("step", math.prod(shape) // thread.extent)
    *rows, column = unflatten(step * thread.extent + thread, shape)
    rows[-1] = _spread(rows[-1], others[-1].size, fast.width)
    loops = band(coalesce(assumed, fast.axes, fast.lanes, block()))[0]
    lane = loops[-1].axis - loops[-1].start if fast.lanes > 1 else 0
    slot = (lane * fast.width + column) * pitches[fast] + sum(row * pitches[side] for side, row in zip(others, rows))
    vectors = coalesce(assumed, fast.axes, fast.lanes, let(_SLOT, slot, assign(stores)))
    nest = pin(vectors, fast.origin * fast.width + column)
    for side, row in reversed(list(zip(others, rows, strict=True))):
        position = side.origin * side.size + row % side.width * side.lanes + row // side.width
        nest = pin(coalesce(assumed, side.axes, 1, nest), position)
    return looped([(step, Kind.UNROLLED)], nest)


def _spread(row: Ix, rows: int, width: int) -> Ix:
    """Renumber rows so that those of one warp, each `width` banks wide, lie `width` apart."""
    if width >= TUNING.warp or rows < TUNING.warp:
        return row
    together = TUNING.warp // width
    return row % together * width + row // together % width + row // TUNING.warp * TUNING.warp


def _pitches(sides: Sequence[_Side]) -> list[int]:
    """The step in slots along each side, and then the slots in all."""
    pitches = [1]
    for side in sides:
        pitches.append(pitches[-1] * side.size | 1)
    return pitches


def _slot_bytes(item: Access) -> int:
    return max(item.buffer.dtype.itemsize, TUNING.bank_bytes)
