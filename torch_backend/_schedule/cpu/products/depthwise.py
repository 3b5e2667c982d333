"""Convolutions whose vectors run along channels that have their own pixels: depthwise ones, and narrow groups."""

import math
from collections.abc import Sequence

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.loops import Microkernel
from torch_backend._ir.products import Window, products_in
from torch_backend._ir.tiles import FLOAT_TILE
from torch_backend._schedule.accesses import cost
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, even_size, rounded_up, whole, within
from torch_backend._schedule.cpu.products.expansion import expanded
from torch_backend._schedule.cpu.products.pixels import (
    RIVAL_BLOCKS,
    OutputBlock,
    Pixels,
    extent_of,
    sides_of,
    window_of,
)
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.tiling import fits_l2, wall_cycles
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, hint, stride_along
from torch_backend._symbolic.layout import only_axes, points
from torch_backend._symbolic.node import substitute
from torch_backend._target import CpuTarget


def depthwise(kernel: Kernel, target: CpuTarget) -> Plan:
    window, run = window_of(kernel.stores), TUNING.depthwise_run
    channel = [axis for axis in kernel.outer if axis in window.right.axes]
    member = next((axis for axis in window.over if axis not in window.taps), None)  # Of a group of channels.
    group = hint(member.extent) if member else 1
    batch = [axis for axis in kernel.outer if axis not in (*channel, *window.positions)]
    numbers = _numbers(window, max(points(batch), 1), channel, target)
    channels = Blocks(channel, numbers.channels)
    pitch = rounded_up(hint(channels.longest), target.lanes)
    rows, columns = sides = sides_of(window, numbers)
    task = Task(target, [*batch, *channels.outer, *rows.outer, *columns.outer], channels.outer)
    at = Pixels(window, sides, channels, pitch, task)
    pixel, position = at.under_tap, channels.position
    if member:  # Each channel is staged once, and the microkernel hands it round its group.
        at.value = substitute(at.value, {member: within(channel[0], channels) % group})
        pixel = Load(pixel.buffer, pixel.index - position % group + member)

    weight = task.hold("weights", within(window.right, channels), whole(window.over), channels, pads=True)
    line = rounded_up(columns.longest, run) * pitch
    sums = Load(
        task.new("sums", rows.longest * line), rows.position * line + columns.position * pitch + channels.position
    )
    steps = [stride_along(weight.index, tap) if tap != 0 else 0 for tap in window.taps]
    row, tap_row = window.strides[0] * at.steps[0], window.dilations[0] * at.steps[0]
    operands = (
        *(Load(sums.buffer, 0), line, Load(at.buffer, 0), row, tap_row),
        *(Load(weight.buffer, 0), *steps, extent_of(window.taps[0]), rows.count, columns.count, channels.count),
    )
    parameters = run, pitch, extent_of(window.taps[1]), window.strides[1], window.dilations[1], group
    step = Microkernel("depthwise", parameters, operands, at.meaning(sums, pixel * weight, window.over, channels))
    finish = task.epilogue(kernel.stores, {window: sums}, rows, columns, channels)
    owner = f"group of {group} channels" if member else "channel"
    reason = f"each {owner} has its own taps, which runs of {run} outputs share"
    fill = expanded(at, task) if products_in(at.value) else at.fill()
    return task.plan("depthwise", reason, numbers, fill, step, finish)


def _numbers(window: Window, batch: int, channel: Sequence[Axis], target: CpuTarget) -> OutputBlock:
    """The block with the fewest estimated cycles."""
    (down, across), run = (only_axes([position]) for position in window.positions), TUNING.depthwise_run
    (taps, _), (stride, _), inner = map(extent_of, window.taps), window.strides, products_in(window.left)
    width = even_size(across, run * (8 if down else 32), run)
    tallest = max((2048 if inner else 256) // min(width, extent_of(window.positions[1])), 2 * taps)
    pixel = (
        TUNING.staged_pixel + (points(inner[0].over) + cost(window.left)) * FLOAT_TILE.cycles
        if inner
        else TUNING.staged_pixel
    )

    def cycles(numbers: OutputBlock) -> float:
        """Rows that neighbouring blocks share are staged by each, and each pixel's loop has to be started."""
        sides = [Blocks(axes, most) for axes, most in zip((down, across, channel), numbers, strict=True)]
        lines = (sides[0].size - 1) * stride + taps
        words = (lines * window.strides[1] + sides[0].size) * sides[1].size * sides[2].size
        staged = pixel * lines / (sides[0].size * stride) + TUNING.staged_pixel * target.lanes / numbers.channels
        each = (points(window.over) / 2 + staged) * (1 if fits_l2(2 * words, target) else 1 + TUNING.strided_panel)
        vectors = batch * math.prod(side.total for side in sides) / target.lanes
        return wall_cycles(vectors * each, batch * math.prod(side.number for side in sides), target)

    heights = [even_size(down, max(tallest // n, 1), 1) for n in (1, 2, 3, 4)]
    depths = [even_size(channel, n * target.lanes, target.lanes) for n in ((4, 3) if inner else (4, 2, 1))]
    blocks = sorted(dict.fromkeys(OutputBlock(rows, width, depth) for rows in heights for depth in depths), key=cycles)
    return chosen("window block", blocks[0], blocks[1:RIVAL_BLOCKS])
