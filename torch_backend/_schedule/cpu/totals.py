"""Reductions and scans whose running totals lie in local buffers, one for each of a block of rows.

for r: s[j] += x[r, j]
    =>  for r by 4: for j by vectors: s[j] = s[j] + x[r, j] + x[r + 1, j] + x[r + 2, j] + x[r + 3, j]
"""

from collections.abc import Sequence

import torch

from torch_backend._ir.expr import Buffer, Cases, Expr, Load, apply, identity
from torch_backend._ir.kernel import Stage, Store
from torch_backend._ir.nest import Body, Loop, Span, nested
from torch_backend._schedule.accesses import cost
from torch_backend._schedule.cpu.rows import blocked, row
from torch_backend._schedule.cpu.tables import tabulated
from torch_backend._symbolic.index import Axis, divide_exactly, hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import axes_of, find, replace, substitute
from torch_backend._target import CpuTarget

_RUN = 32  # Terms that are added up in float32.
_AT_ONCE = 4  # Terms for each load and store of a total.
_MOST_COST = 12  # Of a step, past which its totals' loads and stores no longer matter.


def through_memory(stage: Stage, span: Span | None, target: CpuTarget) -> Body:
    """Combine one step of the inner axes at a time into running totals, one for each index of `span`.

    A float32 sum settles into float64 after each short run, so that its error does not grow with the length.
    """
    lane, lanes = (span.axis - span.start, span.longest) if span else (0, 1)
    is_long = not all(isinstance(axis.extent, int) for axis in stage.inner) or points(stage.inner) > _RUN
    starts, steps, settles, ends = [], [], [], []

    def running(name: str, dtype: torch.dtype, op: str) -> Load:
        starts.append(Store(Buffer(name, dtype, lanes), lane, identity(op, dtype), None))
        return Load(starts[-1].buffer, lane)

    for store in stage.stores:
        if store.combine is None:
            steps.append(store)
            continue
        dtype, is_scan = store.buffer.dtype, store.index != lane
        single = dtype == torch.float32
        total = running(f"{store.buffer.name}_so_far", torch.float64 if single and is_scan else dtype, store.combine)
        value = apply(store.combine, total, store.value.to(total.dtype)).to(total.dtype)
        steps.append(Store(total.buffer, lane, value, None))
        if is_scan:
            steps.append(Store(store.buffer, store.index, value.to(dtype), None))
            continue
        if single and is_long and store.combine == "add":
            run, total = total, running(f"{store.buffer.name}_settled", torch.float64, "add")
            settles += [Store(total.buffer, lane, total + run.to(torch.float64), None), starts[-2]]
        ends.append(Store(store.buffer, store.index, total.to(dtype), None))

    loops = [Span.whole(axis) for axis in stage.inner]
    setup, stores = tabulated([*loops, span], steps, target) if span else ((), steps)
    if settles:
        blocks, run_of_steps = blocked(loops.pop(), _RUN)
        loops, body = loops + blocks, _steps(run_of_steps, span, stores) + row(span, settles)
    else:
        body = _steps(loops.pop(), span, stores) if loops else row(span, stores)
    return setup + row(span, starts) + nested(loops, body) + row(span, ends)


def _steps(steps: Span, span: Span | None, stores: Sequence[Store]) -> Body:
    """The same terms in the same order, several to a pass over the totals where that pays."""
    if span is None or hint(steps.longest) < 2 * _AT_ONCE or cost(*stores) > _MOST_COST or find(Cases, *stores):
        return (Loop(steps, row(span, stores)),)
    group = Axis(f"{steps.axis.name}g", 0, steps.longest // _AT_ONCE)
    totals: dict[Load, Expr] = {}
    latest: dict[Load, Store] = {}
    for k in range(_AT_ONCE):
        new = [replace(substitute(store, {steps.axis: steps.start + group * _AT_ONCE + k}), totals) for store in stores]
        latest |= {Load(store.buffer, store.index): store for store in new}
        totals = {place: store.value for place, store in latest.items() if group not in axes_of(store.index)}
    groups = (steps.stop - steps.start) // _AT_ONCE
    body = (Loop(Span(group, 0, groups, group.stop), row(span, list(latest.values()))),)
    if divide_exactly(steps.axis.extent, _AT_ONCE) is not None:
        return body
    return (*body, Loop(steps.between(steps.start + groups * _AT_ONCE, steps.stop), row(span, stores)))
