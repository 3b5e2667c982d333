"""The numbers of a transpose: which axes it tiles, the shape of its cache blocks, and the order in which they go."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For
from torch_backend._schedule.accesses import SHORT, accesses, footprint, large, pace, scattered_by
from torch_backend._schedule.cpu.stream import outgrows_caches
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Lookup, hint, stride_along
from torch_backend._symbolic.node import axes_of, find
from torch_backend._target import LINE_BYTES, PAGE_BYTES, CpuTarget


class Blocking(NamedTuple):
    down: Axis  # The input is contiguous along it.
    across: Axis  # The output is.
    height: int
    width: int
    order: list[Axis]  # Of the loops around a block. The two tiled axes stand for their blocks.
    staged: bool
    downwards: bool  # Whether one tile follows another along the input's rows, or else along the output's.
    prefetches_next: bool  # Whether a block, too low to prefetch for itself, does so for the next.


def choose_blocking(loops: Sequence[For], stores: Sequence[Store], target: CpuTarget) -> Blocking | None:
    """None if no input is contiguous along another axis than the output."""
    if len(loops) < 2 or scattered_by(stores):
        return None
    *others, across = loops
    loads = [load for load in find(Load, *stores) if across.axis not in axes_of(*find(Lookup, load.index))]
    crossed = [load for load in loads if pace(load.index, across.axis) > SHORT]
    choices = [(load, loop) for load in crossed for loop in others if _runs_along(load, loop)]
    if not choices:
        return None
    load, down = max(choices, key=lambda pair: (footprint(pair[0]), -pace(pair[0].index, pair[1].axis)))
    from_memory = outgrows_caches(stores, target)
    tiles_a_line = LINE_BYTES // (target.lanes * min(load.dtype.itemsize, 4))
    is_narrow, is_far = tiles_a_line > 1, footprint(load) > target.l2_bytes
    collides = _aliases_in_l1(stores[0], down) and (_aliases_in_l1(load, across) or (tiles_a_line > 2 and is_far))
    has_long_rows = is_far and _needs_long_rows(down, across, stores, from_memory)
    staged = has_long_rows or (from_memory or collides if is_narrow else is_far and collides and not from_memory)
    staged = chosen("staged block", staged, [not staged])
    height, width = _block_shape(load.dtype.itemsize, from_memory, staged, has_long_rows, target)
    if not staged and is_narrow_copy(stores, down, across):
        height, width = TUNING.near_block_lines * LINE_BYTES // load.dtype.itemsize, TUNING.copied_block_width
    height = chosen("block height", height, [max(height // 4, TUNING.least_height), height // 2, 2 * height])
    width = chosen("block width", width, [width // 2, 2 * width, 4 * width])

    def least_stride(axis: Axis) -> float:
        return min(filter(None, (pace(access.index, axis) for access in (load, *large(accesses(stores))))), default=0)

    strides = {loop.axis: least_stride(loop.axis) for loop in others if loop is not down}
    strides |= {down.axis: height, across.axis: width * 1.001}  # It goes outside in a tie.
    order = sorted(strides, key=lambda axis: -strides[axis])
    width *= 1 if hint(across.longest) > 2 * width else 2
    downwards, is_low = _follows_input(load, down, across, stores, from_memory), hint(down.longest) <= height
    downwards = chosen("downwards", downwards, [not downwards])
    return Blocking(down.axis, across.axis, height, width, order, staged, downwards, from_memory and is_low)


def is_narrow_copy(stores: Sequence[Store], down: For, across: For) -> bool:
    """Whether it only transposes 8- or 16-bit elements, with room for a square of whole cache lines."""
    match stores:
        case [Store(buffer, index, Load() as load, None)] if buffer.dtype.itemsize < 4 and not find(Lookup, *stores):
            steps = stride_along(load.index, down.axis), stride_along(index, across.axis)
            pitches = stride_along(index, down.axis), stride_along(load.index, across.axis)
            has_room = min(hint(down.longest), hint(across.longest)) * buffer.dtype.itemsize >= LINE_BYTES
            return steps == (1, 1) and None not in pitches and has_room and load.buffer is not buffer
    return False


def _runs_along(load: Load, loop: For) -> bool:
    is_near = 1 <= pace(load.index, loop.axis) <= TUNING.longest_tile_step
    return is_near and hint(loop.longest) > 2 and loop.axis not in axes_of(*find(Lookup, load.index))


def _aliases_in_l1(access: Load | Store, loop: For) -> bool:
    """Whether the loop's steps all fall in the same one or two sets of the first cache."""
    step = pace(access.index, loop.axis) * access.buffer.dtype.itemsize
    return step > LINE_BYTES and (step + LINE_BYTES // 8) % (PAGE_BYTES // 2) <= LINE_BYTES // 4


def _needs_long_rows(down: For, across: For, stores: Sequence[Store], from_memory: bool) -> bool:
    """A line that two blocks share cannot be streamed, and a narrow input is prefetched only along long rows."""
    size = stores[0].buffer.dtype.itemsize
    if hint(across.longest) * size < TUNING.least_long_row or pace(stores[0].index, across.axis) != 1:
        return False
    others = [x for x in large(accesses(stores)) if isinstance(x, Load) and pace(x.index, across.axis) == 1]
    return bool(size < 4 and others) or (from_memory and pace(stores[0].index, down.axis) * size % LINE_BYTES != 0)


def _follows_input(load: Load, down: For, across: For, stores: Sequence[Store], from_memory: bool) -> bool:
    """Going along the input's rows suits a kernel with one stream in and one out."""
    if large(accesses(stores))[1:] != [load]:
        return False
    if stores[0].buffer.dtype.itemsize < 4:  # Narrow ones do so only if the input's lines would be evicted half used.
        return _aliases_in_l1(load, across) and not _aliases_in_l1(stores[0], down)
    is_long = hint(across.longest) >= TUNING.long_for_its_height * hint(down.longest)
    return from_memory or not (is_long or _aliases_in_l1(stores[0], down))


def _block_shape(
    itemsize: int, from_memory: bool, staged: bool, has_long_rows: bool, target: CpuTarget
) -> tuple[int, int]:
    """Rows and columns. Streamed stores want long rows, which suit only tiles that use up each line at once."""
    width_bytes = min(max(itemsize, 2), 4)  # What an element counts as in a row's length.
    if staged and has_long_rows:
        width = TUNING.long_block_bytes // width_bytes
        fitting = whole_units(target.l2_bytes // TUNING.far_block_parts // (width * itemsize), TUNING.least_height)
        return min(fitting, TUNING.most_narrow_height if itemsize < 4 else TUNING.most_height), width
    if staged:  # Square, and twice the first cache in 32-bit elements. With narrow tiles of those, half of it.
        side = whole_units(math.isqrt(2 * target.l1_bytes // 4), TUNING.block_unit)
        return (side // 4 if itemsize >= 4 and target.vector_bytes < LINE_BYTES else side), side
    row_bytes = LINE_BYTES * (TUNING.far_block_lines if from_memory else TUNING.near_block_lines)
    block_bytes = target.l2_bytes // (TUNING.far_block_parts if from_memory else TUNING.near_block_parts)
    return whole_units(block_bytes // row_bytes, TUNING.block_unit), row_bytes // width_bytes


def whole_units(count: int, unit: int) -> int:
    """Rounded down to a multiple of `unit`, but never to 0."""
    return max(count // unit, 1) * unit
