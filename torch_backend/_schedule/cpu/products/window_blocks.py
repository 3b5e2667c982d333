"""Convolutions that stage each pixel once, rather than once for each tap: Winograd's, and depthwise ones.

for each block of outputs: { stage the pixels under it, channels last;  a microkernel gives its sums;  the epilogue }
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load, const
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import Microkernel, Record, Statement, assign, block, loop_over, nested
from torch_backend._ir.products import Window, products_in
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._schedule.accesses import pace
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, even_size, rounded_up, whole, within
from torch_backend._schedule.cpu.products.register_tile import best_shape, ranked_shapes, widths_of
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.tiling import wall_cycles
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._symbolic.index import Axis, Extent, Ix, hint, stride_along
from torch_backend._symbolic.layout import only_axes, points
from torch_backend._symbolic.node import find, substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide
from torch_backend._target import LINE_BYTES, CpuTarget

_PATCH, _POINTS = 4, 36  # Outputs along a side of Winograd's patch, and its products for each channel.
_RIVAL_BLOCKS = 7  # That are worth timing, in the order of their estimates.


class OutputBlock(NamedTuple):
    rows: int
    columns: int
    channels: int


class _Block:
    """The outputs of one task, and the pixels that they read. A row of those has `line` elements, and one `pitch`."""

    def __init__(self, window: Window, sides: Sequence[Blocks], channels: Blocks, pitch: Extent, task: Task) -> None:
        self.window, self.pitch, (self.rows, self.columns) = window, pitch, sides
        loops, places, reads, lengths = [], {}, [], []
        for dim, side in enumerate(sides):
            tap, stride, dilation = window.taps[dim], window.strides[dim], window.dilations[dim]
            reach = (tap.extent - 1) * dilation + 1 if tap != 0 else 1
            lengths.append((side.longest - 1) * stride + reach)
            own = Axis(f"pixel{dim}", 0, lengths[-1])
            loops.append(loop_over(own, block()).between(0, (side.count - 1) * stride + reach))
            places[window.pixels[dim]] = corner(within(window.positions[dim], side), side) * stride + own
            reads.append(side.position * stride + tap * dilation)
        self.line = lengths[1] * pitch
        spare = TUNING.depthwise_run * window.strides[1] * pitch  # A last run may overhang.
        self.buffer = task.new("pixels", lengths[0] * self.line + spare)
        self.pixel = Load(self.buffer, reads[0] * self.line + reads[1] * pitch + channels.position)
        start = loops[0].axis * self.line + loops[1].axis * pitch
        value = within(substitute(window.left, places), channels)
        fill = task.compute([*loops, *channels.loops], Load(self.buffer, start + channels.position), value)
        self.fill = block(task.padding(self.buffer, loops, start, channels), fill)

    def meaning(self, sums: Load, weight: Load, channels: Blocks) -> Statement:
        loops = [*self.rows.loops, *self.columns.loops, *channels.loops]
        zero = assign([Store(sums.buffer, sums.index, const(0, sums.dtype), None)])
        update = assign([Store(sums.buffer, sums.index, self.pixel * weight, "add")])
        return block(nested(loops, zero), nested([*loops, *self.window.over], update))


def _sides(window: Window, numbers: OutputBlock) -> list[Blocks]:
    return [Blocks(only_axes([position]), most) for position, most in zip(window.positions, numbers)]


def _window_of(stores: Sequence[Store]) -> Window:
    (window,) = products_in(*stores)
    assert isinstance(window, Window)
    return window


def _is_planar(window: Window) -> bool:
    """Whether some of its input has the pixels of a row side by side, and not a pixel's channels."""
    return window.pixels[1] != 0 and any(0 < pace(x.index, window.pixels[1]) <= 1 for x in find(Load, window.left))


def _extent(index: Ix) -> int:
    return max(hint(index.extent), 1) if isinstance(index, Axis) else 1


def depthwise(kernel: Kernel, target: CpuTarget) -> Plan:
    window, run = _window_of(kernel.stores), TUNING.depthwise_run
    channel = [axis for axis in kernel.outer if axis in window.right.axes]
    batch = [axis for axis in kernel.outer if axis not in (*channel, *window.positions)]
    down, across = (only_axes([position]) for position in window.positions)
    width = even_size(across, 8 * run if down else 32 * run, run)
    tallest = max(256 // min(width, _extent(window.positions[1])), 2 * _extent(window.taps[0]))

    def cycles(numbers: OutputBlock) -> float:
        """Rows that neighbouring blocks share are staged by each, and each pixel's loop has to be started."""
        tasks = max(points(batch), 1) * math.prod(Blocks(x, n).number for x, n in zip((down, across, channel), numbers))
        staged = 4 * (1 + (_extent(window.taps[0]) - 1) / numbers.rows) + 4 * target.lanes / numbers.channels
        return wall_cycles(points(kernel.outer) / target.lanes * (points(window.over) / 2 + staged), tasks, target)

    heights = [even_size(down, max(tallest // n, 1), 1) for n in (1, 2, 3, 4)]
    depths = [even_size(channel, n * target.lanes, target.lanes) for n in (4, 2, 1)]
    blocks = sorted(
        dict.fromkeys(OutputBlock(height, width, depth) for height in heights for depth in depths), key=cycles
    )
    numbers = chosen("window block", blocks[0], blocks[1:_RIVAL_BLOCKS])
    channels = Blocks(channel, numbers.channels)
    pitch = rounded_up(hint(channels.longest), target.lanes)
    rows, columns = sides = _sides(window, numbers)
    task = Task(target, [*batch, *channels.outer, *rows.outer, *columns.outer], channels.outer)
    at = _Block(window, sides, channels, pitch, task)

    weight = task.hold("weights", within(window.right, channels), whole(window.over), channels, pads=True)
    line = rounded_up(columns.longest, run) * pitch
    sums = Load(
        task.new("sums", rows.longest * line), rows.position * line + columns.position * pitch + channels.position
    )
    steps = [stride_along(weight.index, tap) if tap != 0 else 0 for tap in window.taps]
    operands = (
        *(Load(sums.buffer, 0), line, Load(at.buffer, 0), window.strides[0] * at.line, window.dilations[0] * at.line),
        *(Load(weight.buffer, 0), *steps, _extent(window.taps[0]), rows.count, columns.count, channels.count),
    )
    parameters = run, pitch, _extent(window.taps[1]), window.strides[1], window.dilations[1]
    step = Microkernel("depthwise", parameters, operands, at.meaning(sums, weight, channels))
    finish = task.epilogue(kernel.stores, {window: sums}, rows, columns, channels)
    reason = f"each channel has its own taps, which runs of {run} outputs share"
    return task.plan("depthwise", reason, numbers, at.fill, step, finish)


def winograd(kernel: Kernel, target: CpuTarget) -> Plan:
    """Its weights are in panels, so the output channel is split into a panel and a place in it."""
    channel, stores = split_axes([a for a in kernel.outer if a in _window_of(kernel.stores).right.axes], kernel.stores)
    window = _window_of(stores)
    batch = [axis for axis in kernel.outer if axis not in (*_window_of(kernel.stores).right.axes, *window.positions)]
    inputs, outputs, panels = whole(window.over[2:]), whole(channel[-1:]), channel[:-1]
    numbers = _patches(window, points(batch), inputs.total, outputs.total, points(panels), target)
    rows, columns = sides = _sides(window, numbers)
    blocks, width = [*batch, *rows.outer, *columns.outer], outputs.total
    task = Task(target, [*blocks, *panels], blocks)
    at = _Block(window, sides, inputs, task.pitch(inputs.longest), task)

    count, gap = ceil_divide(rows.longest, _PATCH) * ceil_divide(columns.longest, _PATCH), LINE_BYTES // WORD_BYTES
    plane, products_plane = count * at.pitch + gap, (count + TUNING.most_tile_rows) * width + gap
    spectra, products = task.new("spectra", _POINTS * plane), task.new("products", _POINTS * products_plane)
    spare_bits = task.new("spare_bits", count, torch.uint8)
    pixels = Load(at.buffer, 0), at.line, at.pitch, inputs.count, rows.count, columns.count
    patches = Record("Patches", (*pixels, Load(spectra, 0), plane, Load(spare_bits, 0)))
    # Only the microkernel below reads the transforms, and its body gives the meaning of both.
    task.keep(block(at.fill, Microkernel("input_transform", (), (patches,), block())))

    line = (rounded_up(columns.longest, _PATCH) + _PATCH) * width
    buffer = task.new("sums", rounded_up(rows.longest, _PATCH) * line)
    sums = Load(buffer, rows.position * line + columns.position * width + outputs.position)
    shape = best_shape(hint(count), width // target.lanes, inputs.total, target)
    starts = dict.fromkeys([*window.over, *outputs.inner], 0)
    weights = [substitute(x, starts) for x in (window.transformed, window.right)]
    operands = patches, Load(buffer, 0), line, Load(products, 0), products_plane, *weights, width
    assert isinstance(window.right, Load)
    parameters = shape.rows, widths_of({width}, shape, target.lanes)
    step = Microkernel("winograd", parameters, operands, at.meaning(sums, window.right, outputs))
    reason = "a 3 x 3 convolution takes a quarter of the multiplications in patches of 4 x 4 outputs"
    return task.plan("winograd", reason, numbers, step, task.epilogue(stores, {window: sums}, rows, columns, outputs))


def _patches(window: Window, batch: int, inputs: int, width: int, panels: int, target: CpuTarget) -> OutputBlock:
    """The block with the fewest estimated cycles."""
    down, across = (ceil_div(_extent(position), _PATCH) for position in window.positions)
    weights, lanes = WORD_BYTES * _POINTS * inputs * width * panels, target.lanes
    is_planar = _is_planar(window)

    def cycles(shape: tuple[int, ...]) -> float:
        height, length = shape
        count, blocks = height * length, batch * ceil_div(down, height) * ceil_div(across, length)
        share = batch * down * across / count
        row = 8 * (rounded_up(4 * length + 2, lanes) + lanes) if is_planar else 3 * (4 * length + 2)
        transforms = ceil_div(inputs, lanes) * (TUNING.patch_transform * count + (4 * height + 2) * row)
        tiles = _POINTS * panels * ranked_shapes(count, width // lanes, inputs, target)[0][0]
        working = 4 * count * ((36 + 20) * inputs + (36 + 16) * width)
        far = weights * (weights + working > 0.75 * target.l2_bytes) + panels * max(2 * working - target.l2_bytes, 0)
        repeated = min(1 + (target.cores - 1) / blocks, panels)
        total = (share + blocks) / 2 * (tiles + transforms * repeated) + blocks * far * TUNING.far_byte
        return wall_cycles(total, blocks * panels, target)

    def sizes(extent: int, position: Ix) -> set[int]:
        is_static = not isinstance(position, Axis) or isinstance(position.extent, int)
        return {ceil_div(extent, ceil_div(extent, n)) if is_static else n for n in (1, 2, 3, 4, 5, 6, 7, 8, 11, 16)}

    shapes = itertools.product(*map(sorted, map(sizes, (down, across), window.positions)))
    ranked = sorted((shape for shape in shapes if shape[0] * shape[1] <= TUNING.most_patches), key=cycles)
    height, length = chosen("window block", ranked[0], ranked[1:_RIVAL_BLOCKS])
    return OutputBlock(_PATCH * height, _PATCH * length, width)
