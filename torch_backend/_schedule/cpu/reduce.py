"""Kernels with reductions: vectors run along each row, or across a block of rows.

Along:   for block of i: { for i: for r by vectors: total[i] += x[i, r];  ... }
Across:  for block of j: { for r: for j by vectors: total[j] += x[r, j];  ... }

Either way a row's stages follow each other while it is in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Bucketed, Cases, Load, OfStoredRow, Order
from torch_backend._ir.kernel import Kernel, Stage
from torch_backend._ir.loops import (
    Block,
    Microkernel,
    Statement,
    band,
    block,
    loops_in,
    nest_of,
    nested,
    stores_in,
    updated,
)
from torch_backend._schedule.accesses import SHORT, accesses, cost, footprint, large, pace
from torch_backend._schedule.cpu.blocking import whole_units
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.pointwise import pointwise
from torch_backend._schedule.cpu.precompute import precompute
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.order_axes import by_stride
from torch_backend._schedule.primitives.accumulate import accumulate, in_float64
from torch_backend._schedule.primitives.restructure import distribute, reorder, sink, split, unroll
from torch_backend._schedule.primitives.shorten import ragged_lengths, shorten
from torch_backend._symbolic.index import Axis, Ix, Lookup, hint, stride_along
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import axes_of, find, substitute
from torch_backend._target import CpuTarget


class RowBlock(NamedTuple):
    across: Axis | None  # The outer axis that vectors run along, if they do not run along the rows.
    rows: int


def reduce(kernel: Kernel, target: CpuTarget) -> Plan:
    across = _across_axis(kernel)
    numbers = RowBlock(across, _block_size(kernel, across, target) if across else _rows_at_once(kernel, target))
    outer = sorted(kernel.outer, key=lambda axis: axis is across)
    nest = reorder(nest_of(kernel), outer)
    if numbers.rows > 1:
        nest, blocks = split(nest, last := outer.pop(), numbers.rows)
        nest, outer = distribute(nest, last, in_lanes=bool(across)), outer + blocks

    def scheduled(number: int, nest: Statement) -> Statement:
        stage = kernel.stages[number]
        for axis in _lengths(stage):
            nest = shorten(nest, axis)
        if across:
            return _across(nest, stage, across, target)
        return _along(nest, stage, _next_rows(kernel, stage, numbers.rows, target) if number == 1 else [], target)

    reason = (
        "rows are short or strided, so vectors run across" if across else "rows are contiguous, so vectors run along"
    )
    return Plan("reduce", f"{reason} them", numbers, _each_stage(nest, scheduled), outer)


def _lengths(stage: Stage) -> dict[Axis, Ix]:
    return {} if stage.scans else ragged_lengths(stage.stores, stage.inner)


def _each_stage(nest: Any, change: Callable[[int, Statement], Statement]) -> Statement:
    if isinstance(nest, Block):
        return block(*(change(number, stage) for number, stage in enumerate(nest.statements)))
    return nest.around(_each_stage(nest.body, change))


def _along(nest: Statement, stage: Stage, soon: list[Load], target: CpuTarget) -> Statement:
    updates = [store for store in stores_in(nest) if store.combine]
    if isinstance(stage.stores[0].value, OfStoredRow):
        return _of_stored_row(nest, stage)
    if not updates:
        return pointwise(nest, target, threaded=False).nest
    if stage.scans and not _scans_in_vectors(stage):
        return in_float64(nest, [store.buffer for store in updates if store.buffer.dtype == torch.float32])
    return vectorize_rows(nest, target, stage.inner[-1], soon) if stage.inner else nest


def _of_stored_row(nest: Statement, stage: Stage) -> Statement:
    loops, body = band(nest)
    store: Any = stores_in(body)[0]
    row, (axis,), meaning = store.value, store.value.over, nested(stage.inner, body)
    starts = dict.fromkeys((*stage.inner, axis), 0)
    places = substitute(store.place, starts), substitute(row.value, starts)
    if isinstance(row, Order):
        call = Microkernel("RS_SORT", (), (f"Ties::{row.op}", *places, row.count, axis.extent), meaning)
    elif isinstance(row, Bucketed):
        call = Microkernel("bucket", (row.op,), (*places, row.count), meaning)
    else:
        call = Microkernel("rotate", (row.op,), (*places, row.count), meaning)
    return nested([loop for loop in loops if loop.axis not in stage.inner], call)


def _across(nest: Statement, stage: Stage, across: Axis, target: CpuTarget) -> Statement:
    """Each lane has a row, and the accumulators of a block of rows lie in scratch memory."""
    updates = [store for store in stores_in(nest) if store.combine]
    if not updates:
        return pointwise(reorder(nest, by_stride([*stage.inner, across], stores_in(nest))), target, threaded=False).nest
    singles = [store for store in updates if store.buffer.dtype == torch.float32]
    sums = [store.buffer for store in singles if store.combine == "add"]
    is_long = not all(isinstance(a.extent, int) for a in stage.inner) or points(stage.inner) > TUNING.float32_run

    nest = precompute(nest, [*stage.inner, across], target)
    if stage.scans:
        nest = in_float64(nest, [store.buffer for store in singles])
    elif sums and is_long:  # Short runs join a float64 total, so that the error does not grow with the length.
        nest, _ = split(nest, stage.inner[-1], TUNING.float32_run)
        nest = in_float64(accumulate(nest, stage.inner[-1], sums), sums)
    if stage.inner and _repays_grouping(nest, stage.inner[-1]):
        nest, _ = split(nest, stage.inner[-1], TUNING.terms_at_once, peel=True)
        nest = unroll(nest, stage.inner[-1])
    return vectorize_rows(sink(nest, across), target, across)


def _repays_grouping(nest: Statement, axis: Axis) -> bool:
    """Whether terms are so cheap that loading and storing the accumulators for each one would show."""
    loop = next(loop for loop in loops_in(nest) if loop.axis is axis)
    has_cases = any(axis in axes_of(cases.condition) for cases in find(Cases, loop))
    is_cheap = cost(*map(updated, stores_in(loop))) <= TUNING.most_grouped_cost and not has_cases
    return is_cheap and hint(loop.longest) >= 2 * TUNING.terms_at_once


def _longest_row(kernel: Kernel) -> int:
    return max(points(stage.inner) for stage in kernel.stages)


def _rows_at_once(kernel: Kernel, target: CpuTarget) -> int:
    """Each stage of a short row waits for the previous one's total. Over several rows those latencies overlap."""
    if any(stage.scans for stage in kernel.stages):
        return 1
    fitting = target.l1_bytes // (TUNING.l1_bytes_a_term * _longest_row(kernel) + 1)
    most = max(min(target.lanes, points(kernel.outer) // (TUNING.rows_per_core * target.cores)), 1)
    return chosen("rows at once", max(min(fitting, most), 1), [min(rows, most) for rows in (1, 2, 4, 16)])


def _next_rows(kernel: Kernel, stage: Stage, count: int, target: CpuTarget) -> list[Load]:
    """What the second stage prefetches. It finds its own rows in cache, and would leave memory idle."""
    if not kernel.outer or not stage.inner or TUNING.l2_bytes_a_term * points(stage.inner) > target.l2_bytes:
        return []
    down, axes = kernel.outer[-1], {*kernel.outer, *stage.inner}
    places = [Load(x.buffer, x.index) for x in large(accesses(kernel.stores)) if x.buffer.length is None]
    straight = [x for x in places if x.axes == axes and stride_along(x.index, stage.inner[-1]) == 1]
    return [substitute(x, {down: down + 2 * count}) for x in dict.fromkeys(straight) if not find(Lookup, x)]


def _across_axis(kernel: Kernel) -> Axis | None:
    """The outer axis for vectors, if that suits the largest input better than any inner one."""
    first = kernel.stages[0]
    inputs = [access for access in accesses(first.stores) if access.buffer.length is None]
    ragged = axes_of(*(length for stage in kernel.stages for length in _lengths(stage).values()))
    candidates = [axis for axis in kernel.outer if axis not in ragged]  # All lanes must have one length.
    if not candidates or not inputs or find(OfStoredRow, kernel):
        return None
    index = max(inputs, key=footprint).index

    def waste(axis: Axis) -> float:
        return (pace(index, axis) or SHORT) * max(1, 2 * SHORT / max(hint(axis.extent), 1))

    best = min(reversed(candidates), key=waste)
    serial = not first.inner or (first.scans and not _scans_in_vectors(first))
    along = 2 * SHORT if serial else waste(first.inner[-1]) * (1 + 2 * SHORT / max(points(first.inner), 1))
    return best if waste(best) < along else None


def _scans_in_vectors(stage: Stage) -> bool:
    """A product taken in another order could overflow where eager's does not."""
    return all(store.combine in (None, "add") for store in stage.stores)


def _block_size(kernel: Kernel, axis: Axis, target: CpuTarget) -> int:
    """The most rows that keep the accumulators in L1, a block that is read again in L2, and all cores busy."""
    size = target.l1_bytes // TUNING.l1_bytes_a_total
    if sum(bool(stage.inner) for stage in kernel.stages) > 1:
        size = min(size, target.l2_bytes // (TUNING.l2_bytes_a_term * _longest_row(kernel) + 1))
    if points(kernel.outer) < size * TUNING.blocks_per_core * target.cores:
        size = min(size, hint(axis.extent) * points([a for a in kernel.outer if a is not axis]) // (2 * target.cores))
    return whole_units(chosen("rows across", size, [size // 4, size // 2, 2 * size, 4 * size]), TUNING.block_unit)
