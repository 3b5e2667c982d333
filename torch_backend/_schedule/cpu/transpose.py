"""Transpose in registers an input whose unit stride is not the output's.

for i: for j: out[i, j] = x[j, i]
    =>  for each cache block: for each register tile in it: { tile = x[j:, i:] transposed;  out[i:, j:] = tile }

A tile that is narrower than a cache line leaves lines half used on both sides. Where they would be evicted before the
next tile, the block is staged: tiles fill a local buffer along the input's rows, and the output's rows read that.
Otherwise, narrow elements that are only copied go in squares of whole lines.
"""

import functools

from torch_backend._ir.expr import Load
from torch_backend._ir.loops import (
    Block,
    For,
    If,
    Kind,
    Microkernel,
    Space,
    Statement,
    band,
    block,
    each_loop,
    stores_in,
)
from torch_backend._schedule.accesses import cost, pace, unconditional
from torch_backend._schedule.cpu.blocking import Blocking, choose_blocking, is_narrow_copy
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.precompute import precompute
from torch_backend._schedule.cpu.rows import cut_within_budget, neighbours, vectorize_regions
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.mark import bind, prefetch, vectorize
from torch_backend._schedule.primitives.restructure import reorder, split
from torch_backend._schedule.primitives.stage import stage
from torch_backend._symbolic.index import Axis, Extent, Lookup, hint, stride_along
from torch_backend._symbolic.node import axes_of, find, substitute
from torch_backend._symbolic.ranges import minimum
from torch_backend._target import LINE_BYTES, CpuTarget


def transpose(nest: Statement, target: CpuTarget, threaded: bool) -> Plan | None:
    loops = band(nest)[0]
    if not (numbers := choose_blocking(loops, stores_in(nest), target)):
        return None
    down, across = numbers.down, numbers.across
    nest = precompute(nest, [loop.axis for loop in loops], target)
    nest, rows = split(nest, down, numbers.height)
    nest, columns = split(nest, across, numbers.width)
    outer = [new for axis in numbers.order for new in {down: rows, across: columns}.get(axis, [axis])]
    nest = cut_within_budget(reorder(nest, [*outer, down, across]), [down, across])
    nest = each_loop(nest, down, lambda region: _region(region, numbers, target, threaded))
    return Plan("transpose", "an input is contiguous along another axis than the output", numbers, nest, outer)


def _region(nest: Statement, numbers: Blocking, target: CpuTarget, peels: bool) -> Statement:
    if not (tiles := _tiled_loads(nest)):
        return vectorize_regions(nest, target, numbers.across)
    if not numbers.staged:
        tiled = _in_registers(nest, numbers, target, peels)
        return _in_lines(nest, tiled) if is_narrow_copy(stores_in(nest), *band(nest)[0]) else tiled
    down, across = (loop.axis for loop in band(nest)[0])
    soon = [substitute(x, {down: down + TUNING.block_rows_ahead}) for x in _straight(nest) if x.buffer.length is None]
    fill = functools.partial(_in_registers, numbers=numbers._replace(downwards=True), target=target, peels=peels)
    for loads in tiles:  # The padding keeps the block's own rows out of each other's cache sets.
        nest = stage(nest, loads, "block", [down, across], padding=LINE_BYTES // loads[0].dtype.itemsize, fill=fill)
    return vectorize_regions(nest, target, across, soon)


def _in_registers(nest: Statement, numbers: Blocking, target: CpuTarget, peels: bool) -> Statement:
    """If it `peels`, whole light tiles get code of their own, which spares them a test for each row."""
    rows, columns = band(nest)[0]
    down, across, tiles, straight = rows.axis, columns.axis, _tiled_loads(nest), _straight(nest)
    stores = stores_in(nest)
    is_light = len(stores) == len(tiles) == 1 and len(straight) <= 1 and cost(*stores) <= TUNING.most_unrolled_tile_cost

    def with_prefetch(fill: Statement) -> Statement:
        (loop,), first = band(fill)[0], find(Load, stores_in(fill)[0])[-1]
        ahead = _next_block(first, rows, numbers) or (stride_along(first.index, loop.axis) or 0) * _near(first)
        return prefetch(fill, loop.axis, [Load(first.buffer, first.index + ahead)], level=2)

    def tiled(nest: Statement, squares: list[Axis]) -> Statement:
        nest = reorder(nest, [across, *squares, down] if numbers.downwards else [*squares, across, down])
        soon = [Load(x.buffer, x.index + _near(x)) for x in straight if x.buffer.length is None]
        nest = prefetch(nest, down, soon, level=2)
        for number, loads in enumerate(tiles):
            nest = stage(nest, loads, f"tile{number}_", [down], at=down, space=Space.REGISTERS, fill=with_prefetch)
        return vectorize(bind(nest, down, Kind.UNROLLED) if is_light else nest, across, target.lanes)

    height = target.lanes // 2 if all(t[0].dtype.itemsize == 8 for t in tiles) else target.lanes
    nest, squares = split(nest, down, height, peel=peels and is_light)
    if isinstance(nest, Block):
        whole, rest = nest.statements
        return block(tiled(whole, squares), tiled(rest, []))
    return tiled(nest, squares)


def _in_lines(nest: Statement, smaller: Statement) -> Statement:
    """`smaller` is for a block that has no room for one square."""
    (rows, columns), (store,) = band(nest)[0], stores_in(nest)
    (load,), corner = find(Load, store), {rows.axis: rows.start, columns.axis: columns.start}
    to = substitute(store.place, corner), stride_along(store.index, rows.axis)
    source = substitute(load, corner), stride_along(load.index, columns.axis)
    call = Microkernel("transpose_copy", (), (*to, *source, rows.length, columns.length), nest)
    return If(minimum(rows.length, columns.length) - LINE_BYTES // load.dtype.itemsize, call, smaller)


def _tiled_loads(nest: Statement) -> list[list[Load]]:
    """For each register tile, its loads: neighbours in memory that take short steps down, and long ones across."""
    rows, columns = band(nest)[0]
    tiles = []
    for run in neighbours(_plain_loads(nest), rows.axis) if 1 not in (rows.length, columns.length) else ():
        step, stride = (stride_along(run[0].index, loop.axis) for loop in (rows, columns))
        if isinstance(step, int) and 0 < abs(step) <= TUNING.longest_tile_step and stride not in (None, 0, 1):
            tiles.append(run)
    return tiles


def _plain_loads(nest: Statement) -> list[Load]:
    axes = {loop.axis for loop in band(nest)[0]}
    loads = (node for node in unconditional(stores_in(nest)) if isinstance(node, Load))
    return [load for load in loads if axes.isdisjoint(axes_of(*find(Lookup, load.index)))]


def _straight(nest: Statement) -> list[Load]:
    """The inputs, and the first output, that run along the columns and have a row of their own for each row."""
    (rows, columns), stores = band(nest)[0], stores_in(nest)
    places = (*_plain_loads(nest), Load(stores[0].buffer, stores[0].index))
    return [x for x in places if rows.axis in axes_of(x.index) and 0 < pace(x.index, columns.axis) <= len(stores)]


def _near(load: Load) -> int:
    return TUNING.tile_lines_ahead * LINE_BYTES // load.dtype.itemsize


def _next_block(load: Load, rows: For, numbers: Blocking) -> Extent | None:
    """A short run ends before its own prefetch arrives, so prefetch the next block."""
    if not numbers.prefetches_next or hint(rows.longest) * load.dtype.itemsize > TUNING.short_run_lines * LINE_BYTES:
        return None
    around = [axis for axis in reversed(numbers.order) if axis not in (numbers.down, numbers.across)]
    return next(filter(None, (stride_along(load.index, axis) for axis in around)), None)
