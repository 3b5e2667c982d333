"""Products with few rows: vectors run along the summed axis, so no lane is idle and the weights are read only once.

for m in 0..3: for n: out[m, n] = sum(x[m, k] * w(n, k) for k)
    =>  hold x;  for n by 4: { for k by vectors: dots[m, n] += x[m, k] * w(n, k) for all 3 x 4;  sum the lanes }

Whatever widens or dequantizes a weight is done in registers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Buffer, Expr, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Allocate, Space, Statement, assign, block, loop_over, nested
from torch_backend._ir.view import is_unrolled
from torch_backend._schedule.accesses import cost, node_count, pace
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, even_size, whole, within
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.terms import Products, Term, in_memory_order, main_load
from torch_backend._schedule.cpu.products.tiling import fill_cycles, fits_l2, wall_cycles
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.order_axes import merge_axes
from torch_backend._schedule.primitives.mark import prefetch, vectorize
from torch_backend._symbolic.index import Axis, Ix, hint, stride_along
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide, minimum
from torch_backend._target import LINE_BYTES, CpuTarget

_WIDTH = 4  # Columns of a tile, whose lanes are summed together.


class Streaming(NamedTuple):
    weights: int  # The factor with the longer side, which gives the columns.
    rows: int
    columns: int
    tile_rows: int


def choose_streaming(products: Products, terms: Sequence[Term], target: CpuTarget) -> tuple[float, Streaming]:
    """With the estimated cycles, which are infinite if the weights do not run along the sum."""
    weights = int(points(products.sides[1]) >= points(products.sides[0]))
    batch, lanes = max(points(products.batch), 1), target.lanes
    few, many = products.sides[1 - weights], products.sides[weights]
    width = 8 * _WIDTH if batch * points(many) >= 64 * _WIDTH * target.cores else 2 * _WIDTH
    width = chosen("streamed columns", width, [width // 2, 4 * width])
    height, width = even_size(few, TUNING.streamed_rows, 1), min(width, hint(many[-1].extent)) if many else 1
    rows, columns = Blocks(few, height), Blocks(many, width)
    tallest = target.registers // _WIDTH - (2 if target.registers > 16 else 1)  # The rest hold the operands.
    passes = ceil_div(rows.size, tallest)
    numbers = Streaming(weights, height, width, ceil_div(rows.size, passes))
    cycles = 0.0
    for term in terms:
        outer, short = _summed_axes(term, weights)
        weight, depth = term.factors[weights], whole([*outer[:-1], *short, outer[-1]])
        load = main_load(weight)
        if (
            len(columns.loops) > 1
            or node_count(weight) > TUNING.most_streamed_nodes
            or not load
            or pace(load.index, outer[-1]) not in (1, points(many) if points(many) <= _WIDTH else 1)
        ):
            return math.inf, numbers
        run = max(hint(merge_axes(outer, [weight])[0][-1].extent if not short else outer[-1].extent), 1)
        vectors, sums = depth.total / run * ceil_div(run, lanes), numbers.tile_rows * _WIDTH
        widening = cost(weight) + (load.dtype.itemsize < 4)
        step = max((sums + _WIDTH * widening / 2) / 2, (numbers.tile_rows + _WIDTH) * 0.75, TUNING.multiply_latency)
        in_l1 = 4 * (rows.size + 2 * _WIDTH) * depth.total <= target.l1_bytes
        tile = vectors * (step * (1.1 if in_l1 else 1.25)) + TUNING.streamed_sum * sums + TUNING.streamed_start
        cycles += batch * rows.total / rows.size * passes * ceil_div(columns.total, _WIDTH) * tile
        fills = min(1 + (target.cores - 1) / (batch * rows.number), columns.number)
        fill = fill_cycles(term.factors[1 - weights], rows, depth, lanes) * fills
        cycles += batch * depth.total * (rows.total * fill + 4 * TUNING.far_byte * columns.total * rows.number)
        if not fits_l2(rows.size * depth.total, target):
            cycles += 4 * TUNING.far_byte * batch * depth.total * rows.total * columns.total / _WIDTH
    return wall_cycles(cycles, batch * rows.number * columns.number, target), numbers


def _summed_axes(term: Term, weights: int) -> tuple[list[Axis], list[Axis]]:
    """Those that get loops, in the weights' order, and any short one that picks a part of a packed element."""
    order, load = list(in_memory_order(term.over, term.factors[weights])), main_load(term.factors[weights])
    short = [axis for axis in order[:-1] if load and is_unrolled([axis.extent]) and not pace(load.index, axis)][:1]
    return [axis for axis in order if axis not in short], short


def along_sums(products: Products, terms: Sequence[Term], numbers: Streaming, target: CpuTarget) -> Plan:
    weights = numbers.weights
    rows, columns = Blocks(products.sides[1 - weights], numbers.rows), Blocks(products.sides[weights], numbers.columns)
    task = Task(target, [*products.batch, *rows.outer, *columns.outer], [*products.batch, *rows.outer])
    steps: list[Statement] = []
    results: dict[Expr, Expr] = {}
    for term in terms:
        outer, short = _summed_axes(term, weights)
        depth = whole([*outer[:-1], *short, outer[-1]])
        held = within(term.factors[1 - weights], rows)
        if not (isinstance(held, Load) and _is_best_in_place(held, rows, depth, outer[-1], target)):
            held = task.hold("operand", held, rows, depth)
        sums = results[term.dot] = task.sums("sums", rows, columns)
        over, factors = merge_axes(outer, [held, within(term.factors[weights], columns)])
        pitch = task.pitch(columns.longest)
        steps.append(_tiles(sums.buffer, pitch, factors, (rows, columns), over, short, numbers.tile_rows, target.lanes))
    reason = f"{rows.total} rows are few, so vectors run along the sum"
    return task.plan("product", reason, numbers, *steps, task.epilogue(products.stores, results, rows, columns))


def _is_best_in_place(factor: Load, rows: Blocks, depth: Blocks, along: Axis, target: CpuTarget) -> bool:
    """A copy that is too large for L2 would be no nearer."""
    is_plain = factor.dtype == torch.float32 and stride_along(factor.index, along) == 1
    return is_plain and rows.stride(factor.index) is not None and not fits_l2(rows.size * depth.total, target)


def _tiles(
    sums: Buffer,
    pitch: Ix,
    factors: tuple[Load, Expr],
    blocks: tuple[Blocks, Blocks],
    over: tuple[Axis, ...],
    short: list[Axis],
    height: int,
    lanes: int,
) -> Statement:
    """A tile that overhangs its block repeats the last row or column."""
    (staged, weight), (rows, columns) = factors, blocks
    down, across = (
        Axis("down", 0, ceil_divide(rows.longest, height)),
        Axis("across", 0, ceil_div(hint(columns.longest), _WIDTH)),
    )
    dots = Buffer(f"{sums.name}_dots", sums.dtype, height * _WIDTH)

    def clamped(index: Ix, side: Blocks, unit: int) -> Ix:
        return index if side.fills(unit) else minimum(index, side.count - 1)

    def row(r: int) -> Load:
        step = rows.stride(staged.index) or 0
        return Load(staged.buffer, corner(staged.index, rows) + clamped(down * height + r, rows, height) * step)

    def column(value: Expr, index: Ix) -> Expr:
        return substitute(value, dict.fromkeys(columns.inner, index))

    cells = [(r, c) for c in range(_WIDTH) for r in range(height)]
    updates = [
        Store(dots, r * _WIDTH + c, row(r) * column(weight, clamped(across * _WIDTH + c, columns, _WIDTH)), "add")
        for r, c in cells
    ]
    parts = [{axis: n} for axis in short for n in range(hint(axis.extent))] or [{}]
    loop = nested(over, assign([substitute(update, part) for part in parts for update in updates]))
    load = main_load(weight)
    assert load
    passes = ceil_div(rows.size, height)
    upcoming = _upcoming(column(load, across * _WIDTH), column(load, across * _WIDTH + 1), over, down, passes, lanes)
    zeros = [Store(dots, r * _WIDTH + c, const(0, dots.dtype), None) for r, c in cells]
    start = down * height * pitch + across * _WIDTH
    ends = [Store(sums, start + r * pitch + c, Load(dots, r * _WIDTH + c), None) for r, c in sorted(cells)]
    loop = vectorize(prefetch(loop, over[-1], upcoming, level=2), over[-1], lanes)
    tile = Allocate(dots, Space.REGISTERS, block(assign(zeros), loop, assign(ends)))
    strip = loop_over(down, tile).between(0, ceil_divide(rows.count, height))
    return loop_over(across, strip).between(0, ceil_divide(columns.count, _WIDTH))


def _upcoming(first: Expr, second: Expr, over: tuple[Axis, ...], down: Axis, passes: int, lanes: int) -> list[Load]:
    """The weights of a later tile, in the order of memory. Each pass over this tile's fetches a share of them."""
    assert isinstance(first, Load) and isinstance(second, Load)
    if isinstance(first.index, int) or first.index.reads:
        return []
    start, each = substitute(first.index, dict.fromkeys(over, 0)), ceil_div(_WIDTH, passes)
    row, line = second.index - first.index, LINE_BYTES // first.dtype.itemsize
    tiles_ahead = max(TUNING.streamed_ahead // max(abs(hint(row)) * _WIDTH * first.dtype.itemsize, 1), 1)
    place = start + (tiles_ahead * _WIDTH + down * each) * row + each * (first.index - start)
    return [Load(first.buffer, place + offset) for offset in range(0, each * lanes, line)]
