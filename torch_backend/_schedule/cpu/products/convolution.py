"""A convolution in register tiles that read staged pixels, so that no pixel is copied once for each tap.

for each block of outputs: { hold its pixels }  for each panel of weights:
    for each slab of taps and channels: { tiles add to sums };  the epilogue
"""

import itertools

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load, const
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import Microkernel, Record, Statement, assign, block, nested, when
from torch_backend._ir.products import Window
from torch_backend._ir.tiles import FLOAT_TILE, WORD_BYTES
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, even_size, whole, within
from torch_backend._schedule.cpu.products.pixels import (
    RIVAL_BLOCKS,
    OutputBlock,
    Pixels,
    extent_of,
    in_panels,
    sides_of,
    window_of,
)
from torch_backend._schedule.cpu.products.register_tile import best_shape, ranked_shapes, widths_of
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.tiling import fits_l2, near_depth, ranked_blocks
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.order_axes import merge_axes
from torch_backend._symbolic.index import Axis, Ix, hint, stride_along, total
from torch_backend._symbolic.layout import only_axes, points
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

_PIXELS = (24, 48, 96, 192, 288)  # The outputs of a block that are tried.


def direct(kernel: Kernel, target: CpuTarget) -> Plan:
    batch, channel, stores = in_panels(kernel)
    window, outputs = window_of(stores), whole(channel[-1:])
    groups = [axis for axis in channel[:-1] if axis in window.left.axes]
    panels = [axis for axis in channel[:-1] if axis not in groups]
    inputs, width = whole([axis for axis in window.over if axis not in window.taps]), outputs.total
    slab = min(max(near_depth(min(width // target.lanes, 4), target), TUNING.least_near_slab), TUNING.deepest_slab)
    numbers = _numbers(window, points([*batch, *groups]), points(panels), width, slab, target)
    sides = sides_of(window, numbers)
    blocks = [*batch, *groups, *(axis for side in sides for axis in side.outer)]
    task = Task(target, [*blocks, *panels], blocks)
    is_aliased = inputs.total % TUNING.aliasing_pitch == 0
    at = Pixels(window, sides, inputs, task.pitch(inputs.longest) if is_aliased else inputs.longest, task)
    task.keep(at.fill(pads=False))

    rows, columns = sides[-2:]
    buffer = task.new("sums", (rows.longest * columns.longest + TUNING.most_tile_rows) * width)
    sums = Load(buffer, (rows.position * columns.count + columns.position) * width + outputs.position)
    assert isinstance(window.right, Load)
    over, (pixel, weight) = merge_axes(window.over, [at.under_tap, window.right])
    depth = Blocks(over[-2:], even_size(over[-2:], slab * 3 // 2, target.lanes))
    slabs = [*over[:-2], *depth.outer]
    streams = not fits_l2(points(panels) * points(over) * width, target)
    step = _tiles(at, sums, within(pixel, depth), within(weight, depth), outputs, depth, total(slabs), streams, target)
    finish = task.epilogue(stores, {window: sums}, *sides, outputs)
    reason = f"register tiles read the pixels under {rows.size} x {columns.size} outputs, which are staged once"
    return task.plan("convolution", reason, numbers, nested(slabs, step), finish)


def _tiles(
    at: Pixels,
    sums: Load,
    pixel: Load,
    weight: Load,
    outputs: Blocks,
    depth: Blocks,
    accumulate: Ix,
    streams: bool,
    target: CpuTarget,
) -> Statement:
    """For one slab, which is a few runs of channels. If the weights `stream` from afar, it prefetches the next."""
    (rows, columns), width, strides = at.sides[-2:], outputs.total, at.window.strides
    step, line = strides[-1] * at.steps[-1], strides[-2] * at.steps[-2]
    *runs, run = depth.loops
    hop = stride_along(pixel.index, run.axis) or 0  # With a single channel, a run goes through taps.
    gap = (stride_along(pixel.index, runs[0].axis) or 0) - run.length * hop if runs else 0
    shape = best_shape(_likely(rows) * _likely(columns), width // target.lanes, depth.size, target)
    first = [corner(x, *at.sides, outputs, depth) for x in (sums, pixel, weight)]
    upcoming = Load(weight.buffer, first[2].index + depth.count * width), streams * depth.count * width * WORD_BYTES, 0
    operands = (
        *(first[0], width, accumulate, first[1], step, hop, first[2], width),
        *(rows.count * columns.count, width, run.length),
        Record("Windowed", (runs[0].length if runs else 1, gap, columns.count, line - columns.count * step)),
        Record("OperandPrefetch", upcoming),
    )
    lines = min(ceil_div(shape.vectors * shape.rows, rows.size * columns.size), shape.vectors)
    parameters = FLOAT_TILE, "BROADCAST_FIRST", shape.rows, widths_of({width}, shape, target.lanes), lines, hop == 1
    loops = [*rows.loops, *columns.loops, *outputs.loops]
    zero = when(-accumulate, nested(loops, assign([Store(sums.buffer, sums.index, const(0, sums.dtype), None)])))
    update = nested([*loops, *depth.loops], assign([Store(sums.buffer, sums.index, pixel * weight, "add")]))
    return Microkernel("multiply", parameters, operands, block(zero, update))


def _likely(side: Blocks) -> int:
    """A symbolic size may be larger than in tracing."""
    return side.size if side.counts else hint(side.longest)


def _numbers(window: Window, count: int, panels: int, width: int, slab: int, target: CpuTarget) -> OutputBlock:
    """The block with the fewest estimated cycles, for `count` maps."""
    *planes, down, across = window.positions
    count *= points(only_axes(planes))
    depth, lanes = points(window.over), target.lanes
    channels = depth // points(only_axes(window.taps))

    def work(numbers: OutputBlock, cores: int) -> tuple[float, int]:
        sides = sides_of(window, numbers)
        blocks = count * sides[-2].number * sides[-1].number
        tiles = sum(
            m * n * ranked_shapes(height * length, width // lanes, min(slab, depth), target)[0][0]
            for (height, m), (length, n) in itertools.product(sides[-2].sizes, sides[-1].sizes)
        )
        staged = channels
        for side, tap, stride, gap in zip(sides, window.taps, window.strides, window.dilations, strict=True):
            staged *= (side.size - 1) * stride + (extent_of(tap) - 1) * gap + 1
        fills = blocks * min(1 + (cores - 1) / blocks, panels) * staged * 2 * TUNING.copied_vector / lanes
        weights = panels * depth * width
        far = blocks * weights * (not fits_l2(weights + staged, target)) * WORD_BYTES * TUNING.far_byte
        return count * panels * tiles * depth / min(slab, depth) + fills + far, blocks * panels

    def block_of(pixels: int, longest: int) -> OutputBlock:
        is_static = not isinstance(across, Axis) or isinstance(across.extent, int)
        length = even_size(only_axes([across]), min(pixels, longest), 12) if is_static else min(pixels, longest)
        height = even_size(only_axes([down]), max(pixels // min(length, extent_of(across)), 1), 1)
        return OutputBlock(height, length, width)

    candidates = dict.fromkeys(block_of(n, longest) for n in _PIXELS for longest in (48, _PIXELS[-1]))
    ranked = ranked_blocks([*candidates], work, target)
    return chosen("window block", ranked[0], ranked[1:RIVAL_BLOCKS])
