"""A 3 x 3 convolution by Winograd's F(4, 3), as in `csrc/cpu/winograd.h`."""

import itertools

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.loops import Microkernel, Record, block
from torch_backend._ir.products import Window
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._schedule.accesses import pace
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import rounded_up, whole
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
from torch_backend._schedule.cpu.products.tiling import ranked_blocks
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Ix, hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import find, substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide
from torch_backend._target import LINE_BYTES, CpuTarget

_PATCH, _POINTS = 4, 36  # Outputs along a side of Winograd's patch, and its products for each channel.
_SIDE, _DEEPEST = 6, 64  # Points along a side of a patch, and channels in one sum.


def winograd(kernel: Kernel, target: CpuTarget) -> Plan:
    batch, channel, stores = in_panels(kernel)
    window = window_of(stores)
    inputs, outputs, panels = whole(window.over[2:]), whole(channel[-1:]), channel[:-1]
    numbers = _patches(window, points(batch), inputs.total, outputs.total, points(panels), target)
    rows, columns = sides = sides_of(window, numbers)
    blocks, width = [*batch, *rows.outer, *columns.outer], outputs.total
    task = Task(target, [*blocks, *panels], blocks)
    pitch = task.pitch(inputs.longest)
    at = Pixels(window, sides, inputs, pitch, task)

    count, gap = ceil_divide(rows.longest, _PATCH) * ceil_divide(columns.longest, _PATCH), LINE_BYTES // WORD_BYTES
    plane, products_plane = count * pitch + gap, (count + TUNING.most_tile_rows) * width + gap
    spectra, products = task.new("spectra", _POINTS * plane), task.new("products", _POINTS * products_plane)
    spare_bits = task.new("spare_bits", count, torch.uint8)
    pixels = Load(at.buffer, 0), at.steps[0], pitch, inputs.count, rows.count, columns.count
    patches = Record("Patches", (*pixels, Load(spectra, 0), plane, Load(spare_bits, 0)))
    # Only the microkernel below reads the transforms, and its body gives the meaning of both.
    task.keep(block(at.fill(), Microkernel("input_transform", (), (patches,), block())))

    line = (rounded_up(columns.longest, _PATCH) + _PATCH) * width
    buffer = task.new("sums", rounded_up(rows.longest, _PATCH) * line)
    sums = Load(buffer, rows.position * line + columns.position * width + outputs.position)
    shape = best_shape(hint(count), width // target.lanes, inputs.total, target)
    starts = dict.fromkeys([*window.over, *outputs.inner], 0)
    if window.transformed is None:
        transformed = Load(task.new("transformed", _SIDE * _DEEPEST * width), 0)
    else:
        transformed = substitute(window.transformed, starts)  # type: ignore[assignment]
    taps = substitute(window.right, starts)
    operands = patches, Load(buffer, 0), line, Load(products, 0), products_plane, transformed, taps, width
    parameters = shape.rows, widths_of({width}, shape, target.lanes), window.transformed is not None
    step = Microkernel(
        "winograd", parameters, operands, at.meaning(sums, at.under_tap * window.right, window.over, outputs)
    )
    reason = "a 3 x 3 convolution takes a quarter of the multiplications in patches of 4 x 4 outputs"
    return task.plan("winograd", reason, numbers, step, task.epilogue(stores, {window: sums}, rows, columns, outputs))


def _patches(window: Window, batch: int, inputs: int, width: int, panels: int, target: CpuTarget) -> OutputBlock:
    """The block with the fewest estimated cycles."""
    down, across = (ceil_div(extent_of(position), _PATCH) for position in window.positions)
    weights, lanes = WORD_BYTES * _POINTS * inputs * width * panels, target.lanes
    is_planar, makes_weights = _is_planar(window), window.transformed is None
    if makes_weights:
        weights //= _POINTS // 9

    def work(shape: tuple[int, ...], cores: int) -> tuple[float, int]:
        height, length = shape
        count, blocks = height * length, batch * ceil_div(down, height) * ceil_div(across, length)
        share = batch * down * across / count
        row = 8 * (rounded_up(4 * length + 2, lanes) + lanes) if is_planar else 3 * (4 * length + 2)
        transforms = ceil_div(inputs, lanes) * (TUNING.patch_transform * count + (4 * height + 2) * row)
        tiles = _POINTS * panels * ranked_shapes(count, width // lanes, inputs, target)[0][0]
        tiles += makes_weights * panels * inputs * width // lanes * TUNING.weight_transform
        working = 4 * count * ((36 + 20) * inputs + (36 + 16) * width)
        far = weights * (weights + working > 0.75 * target.l2_bytes) + panels * max(2 * working - target.l2_bytes, 0)
        repeated = min(1 + (cores - 1) / blocks, panels)
        total = (share + blocks) / 2 * (tiles + transforms * repeated) + blocks * far * TUNING.far_byte
        return total, blocks * panels

    def sizes(extent: int, position: Ix) -> set[int]:
        is_static = not isinstance(position, Axis) or isinstance(position.extent, int)
        return {ceil_div(extent, ceil_div(extent, n)) if is_static else n for n in (1, 2, 3, 4, 5, 6, 7, 8, 11, 16)}

    shapes = itertools.product(*map(sorted, map(sizes, (down, across), window.positions)))
    ranked = ranked_blocks([shape for shape in shapes if shape[0] * shape[1] <= TUNING.most_patches], work, target)
    height, length = chosen("window block", ranked[0], ranked[1:RIVAL_BLOCKS])
    return OutputBlock(_PATCH * height, _PATCH * length, width)


def _is_planar(window: Window) -> bool:
    """Whether some of its input has the pixels of a row side by side, and not a pixel's channels."""
    return window.pixels[1] != 0 and any(0 < pace(x.index, window.pixels[1]) <= 1 for x in find(Load, window.left))
