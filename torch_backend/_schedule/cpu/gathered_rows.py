"""Sums of rows that indices choose, as in a bag. Each index and factor is computed once, and sums stay in registers.

for b: for d: out[b, d] = f(sum(x[index[b, r], d] * w[b, r] for r))
    =>  for b: for block of d: { for r by vectors: { rows[r] = index[b, r]; factors[r] = w[b, r] };
                                 add_rows(sums, x, rows, factors);  for d by vectors: out[b, d] = f(sums[d]) }
"""

from typing import NamedTuple

import torch

from torch_backend._ir.expr import Apply, Buffer, Cases, Expr, Load, const
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._ir.loops import For, Microkernel, Space, Statement, allocated, assign, block, loop_over, nested
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.shorten import ragged_length
from torch_backend._symbolic.index import Axis, Extent, Ix, Lookup, grouped, stride_along
from torch_backend._symbolic.node import axes_of, find, replace, substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide, minimum, nonnegative
from torch_backend._target import CpuTarget


class RowSum(NamedTuple):
    """`element`, which moves by `pitch` with `row`, times any `factor`, summed over the first `length` of `axis`."""

    total: Load
    axis: Axis
    length: Ix
    element: Load
    row: Lookup
    pitch: Extent
    factor: Expr | None


class ColumnBlock(NamedTuple):
    across: Axis
    vectors: int


def gathered_rows(kernel: Kernel, target: CpuTarget) -> Plan | None:
    *stages, epilogue = kernel.stages
    if epilogue.inner or any(store.combine for store in epilogue.stores):
        return None
    for across in reversed(kernel.outer):
        sums = [_row_sum(stage, store, across) for stage in stages for store in stage.stores]
        if all(sums):
            return _plan(kernel, [*filter(None, sums)], across, target)
    return None


def _row_sum(stage: Stage, store: Store, across: Axis) -> RowSum | None:
    if len(stage.inner) != 1 or stage.scans or store.combine != "add" or not store.buffer.dtype.is_floating_point:
        return None
    (axis,), term, factor = stage.inner, store.value, None
    length = ragged_length(store.combine, term, axis)
    if length is not None and isinstance(term, Cases):
        term = term.then
    if isinstance(term, Apply) and term.op == "mul":
        factor, term = sorted(term.args, key=lambda x: across in x.axes)
    if isinstance(term, Apply) and term.op == "cast" and term.dtype == torch.float32:
        term = term.args[0] if term.args[0].dtype in (torch.float16, torch.bfloat16) else term
    if (
        not isinstance(term, Load)
        or stride_along(term.index, across) != 1
        or across in axes_of(factor or 0, length or 0)
    ):
        return None
    if any(load.buffer.length is not None for load in find(Load, store.value)):  # It needs an earlier stage's total.
        return None
    match [(atoms, pitch) for atoms, pitch in grouped(term.index).items() if axis in axes_of(*atoms)]:
        case [((Lookup() as row,), pitch)]:
            return RowSum(store.place, axis, axis.extent if length is None else length, term, row, pitch, factor)
    return None


def _plan(kernel: Kernel, sums: list[RowSum], across: Axis, target: CpuTarget) -> Plan:
    vectors = TUNING.most_tile_vectors * 4 // max(each.total.dtype.itemsize for each in sums)
    if isinstance(across.extent, int):  # Blocks of about equal width.
        needed = max(ceil_div(across.extent, target.lanes), 1)
        vectors = ceil_div(needed, ceil_div(needed, vectors))
    width = vectors * target.lanes
    blocks = Axis(f"{across.name}b{width}", 0, ceil_divide(across.extent, width))
    start = 0 if blocks.stop == 1 else blocks * width
    columns = loop_over(across, block()).between(start, minimum(start + width, across.stop), width)

    steps, results = zip(*(_summed(each, columns, target) for each in sums), strict=True)
    totals = {each.total: result.to(each.total.dtype) for each, result in zip(sums, results, strict=True)}
    finish = vectorize_rows(columns.around(replace(assign(kernel.stages[-1].stores), totals)), target)
    outer = [axis for axis in (*kernel.outer, blocks) if axis is not across and axis.extent != 1]
    nest = nested(outer, allocated([result.buffer for result in results], Space.SCRATCH, block(*steps, finish)))
    return Plan(
        "reduce", "indices choose the rows, so their sums stay in registers", ColumnBlock(across, vectors), nest, outer
    )


def _summed(each: RowSum, columns: For, target: CpuTarget) -> tuple[Statement, Load]:
    """The statement, and where it leaves a column's sum. Runs of terms join a float64 total, unless one is enough."""
    name, size = each.total.buffer.name, TUNING.most_gathered_rows
    sums = Load(Buffer(f"{name}_sums", each.total.dtype, columns.longest), columns.axis - columns.start)
    terms = loop_over(each.axis, block())
    if nonnegative(size - each.axis.extent):
        return _one_run(each, terms.between(0, each.length, size), columns, sums, target), sums

    def for_columns(value: Expr, combine: str | None) -> Statement:
        return vectorize_rows(columns.around(assign([Store(total.buffer, total.index, value, combine)])), target)

    total = Load(Buffer(f"{name}_total", torch.float64, columns.longest), sums.index)
    runs = Axis(f"{each.axis.name}b{size}", 0, ceil_divide(each.axis.extent, size))
    run = terms.between(runs * size, minimum(runs * size + size, each.length), size)
    body = block(_one_run(each, run, columns, sums, target), for_columns(sums.to(torch.float64), "add"))
    loop = loop_over(runs, allocated([sums.buffer], Space.SCRATCH, body)).between(0, ceil_divide(each.length, size))
    return block(for_columns(const(0, torch.float64), None), loop), total


def _one_run(each: RowSum, terms: For, columns: For, sums: Load, target: CpuTarget) -> Statement:
    values = {"rows": each.row.value.to(torch.int64)} | ({"factors": each.factor} if each.factor else {})
    tables = [
        Store(Buffer(f"{sums.buffer.name}_{name}", x.dtype, terms.longest), terms.axis - terms.start, x, None)
        for name, x in values.items()
    ]
    rows, *factors = tables
    term = replace(each.element, {each.row: Lookup(rows.place, each.row.within, False)}).to(sums.dtype)
    term = term * factors[0].place if factors else term
    meaning = block(
        columns.around(assign([Store(sums.buffer, sums.index, const(0, sums.dtype), None)])),
        terms.around(columns.around(assign([Store(sums.buffer, sums.index, term, "add")]))),
    )
    corner = Load(
        each.element.buffer, substitute(each.element.index - each.row * each.pitch, {columns.axis: columns.start})
    )
    operands = Load(sums.buffer, 0), corner, each.pitch, Load(rows.buffer, 0), terms.length, columns.length
    vectors = columns.longest // target.lanes
    call = Microkernel("add_rows", (vectors,), (*operands, *(Load(x.buffer, 0) for x in factors)), meaning)
    fill = vectorize_rows(terms.around(assign(tables)), target)
    return allocated([table.buffer for table in tables], Space.SCRATCH, block(fill, call))
