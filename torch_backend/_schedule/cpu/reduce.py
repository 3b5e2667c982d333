"""Kernels with reductions: vectors run along each row, or across a block of rows.

Along:   for block of i: { for i: for r by vectors: total[i] += x[i, r];  ... }
Across:  for block of j: { for r: for j by vectors: total[j] += x[r, j];  ... }

Either way a row's stages follow each other while it is in cache.
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Load
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._ir.nest import Accumulate, Body, Span, Statement, nested
from torch_backend._schedule.accesses import SHORT, accesses, footprint, large, pace
from torch_backend._schedule.cpu.pointwise import pointwise
from torch_backend._schedule.cpu.rows import Plan, blocked, row
from torch_backend._schedule.cpu.totals import through_memory
from torch_backend._schedule.merge import by_stride
from torch_backend._symbolic.index import Axis, Lookup, hint, stride_along
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import find, rewrite, substitute
from torch_backend._target import CpuTarget


def reduce(kernel: Kernel, target: CpuTarget) -> Plan:
    axis = _across_axis(kernel)
    if axis is None:
        return _along_rows(kernel, target)
    loops = [Span.whole(other) for other in kernel.outer if other is not axis]
    blocks, span = blocked(Span.whole(axis), _block_size(kernel, axis, target))
    stages = [_widened(stage, span, in_lanes=True) for stage in kernel.stages]
    body = [statement for stage in stages for statement in _across(stage, span, target)]
    reason = "rows are short or strided, so vectors run across them"
    return Plan("reduce", reason, (), (*loops, *blocks), tuple(body))


def _along_rows(kernel: Kernel, target: CpuTarget) -> Plan:
    loops, stages, rows = [*map(Span.whole, kernel.outer)], kernel.stages, None
    count = _rows_at_once(kernel, target)
    if count > 1:
        blocks, rows = blocked(loops.pop(), count)
        loops, stages = loops + blocks, tuple(_widened(stage, rows, in_lanes=False) for stage in stages)
    body: list[Statement] = []
    for number, stage in enumerate(stages):
        body += _along(stage, rows, _next_rows(kernel, stage, count, target) if number == 1 else (), target)
    return Plan("reduce", "rows are contiguous, so vectors run along them", (), tuple(loops), tuple(body))


def _rows_at_once(kernel: Kernel, target: CpuTarget) -> int:
    """A short row's stages would each wait for the last one's total. Over several rows they overlap."""
    if any(stage.scans for stage in kernel.stages):
        return 1
    fitting = target.l1_bytes // (64 * max(points(stage.inner) for stage in kernel.stages) + 1)
    return max(min(fitting, target.lanes, points(kernel.outer) // (8 * target.cores)), 1)


def _next_rows(kernel: Kernel, stage: Stage, count: int, target: CpuTarget) -> list[Load]:
    """What the second stage prefetches. It finds its own rows in cache, and would leave memory idle."""
    if not kernel.outer or not stage.inner or 16 * points(stage.inner) > target.l2_bytes:
        return []
    down, axes = kernel.outer[-1], {*kernel.outer, *stage.inner}
    places = [Load(x.buffer, x.index) for x in large(accesses(kernel.stores)) if x.buffer.length is None]
    straight = [x for x in places if x.axes == axes and stride_along(x.index, stage.inner[-1]) == 1]
    return [substitute(x, {down: down + 2 * count}) for x in dict.fromkeys(straight) if not find(Lookup, x)]


def _across_axis(kernel: Kernel) -> Axis | None:
    """The outer axis for vectors, if that suits the largest input better than any inner one."""
    first = kernel.stages[0]
    inputs = [access for access in accesses(first.stores) if access.buffer.length is None]
    if not kernel.outer or not inputs:
        return None
    index = max(inputs, key=footprint).index

    def waste(axis: Axis) -> float:
        return (pace(index, axis) or SHORT) * max(1, 2 * SHORT / max(hint(axis.extent), 1))

    best = min(reversed(kernel.outer), key=waste)
    serial = not first.inner or (first.scans and not _scans_in_vectors(first))
    along = 2 * SHORT if serial else waste(first.inner[-1]) * (1 + 2 * SHORT / max(points(first.inner), 1))
    return best if waste(best) < along else None


def _scans_in_vectors(stage: Stage) -> bool:
    """A product taken in another order could overflow where eager's does not."""
    return all(store.combine in (None, "add") for store in stage.stores)


def _block_size(kernel: Kernel, axis: Axis, target: CpuTarget) -> int:
    """As wide as keeps the totals in the first cache, a block that is read again in the second, and all cores busy."""
    size = target.l1_bytes // 32
    if sum(bool(stage.inner) for stage in kernel.stages) > 1:
        size = min(size, target.l2_bytes // (16 * max(points(stage.inner) for stage in kernel.stages) + 1))
    if points(kernel.outer) < size * 4 * target.cores:
        size = min(size, hint(axis.extent) * points([a for a in kernel.outer if a is not axis]) // (2 * target.cores))
    return max(size // 64, 1) * 64


def _flattened(plan: Plan) -> Body:
    return plan.setup + nested(plan.loops, plan.body)


def _along(stage: Stage, rows: Span | None, soon: Sequence[Load], target: CpuTarget) -> Body:
    """One stage for a block of `rows`, or for a single row."""
    outer, spans = [rows] if rows else [], [Span.whole(axis) for axis in stage.inner]
    totals = tuple((store.buffer, store.combine) for store in stage.stores if store.combine)
    if not totals:
        return _flattened(pointwise(outer + spans, stage.stores, target, threaded=False))
    scans = stage.scans and not rows  # In a block, totals have indices too.
    if scans and not _scans_in_vectors(stage):
        return through_memory(stage, None, target)
    body = nested(spans[:-1], row(spans[-1] if spans else None, stage.stores, soon))
    return nested(outer, (Accumulate(totals, rows.axis - rows.start if rows else 0, scans, body),))


def _across(stage: Stage, span: Span, target: CpuTarget) -> Body:
    if any(store.combine for store in stage.stores):
        return through_memory(stage, span, target)
    axes = by_stride([*stage.inner, span.axis], stage.stores)
    spans = [span if axis is span.axis else Span.whole(axis) for axis in axes]
    return _flattened(pointwise(spans, stage.stores, target, threaded=False))


def _widened(stage: Stage, span: Span, in_lanes: bool) -> Stage:
    """Give each row of the block its own lane of every local buffer, or its own stretch."""

    def widen(node: Any) -> Any:
        if not isinstance(node, Load | Store) or node.buffer.length is None:
            return None
        buffer = Buffer(node.buffer.name, node.buffer.dtype, node.buffer.length * span.longest)
        own, position = rewrite(node.index, widen), span.axis - span.start
        index = own * span.longest + position if in_lanes else position * node.buffer.length + own
        return (
            Load(buffer, index)
            if isinstance(node, Load)
            else Store(buffer, index, rewrite(node.value, widen), node.combine)
        )

    return rewrite(stage, widen)
