"""Kernels over [B, P, L] with operands that depend on P alone, such as a batch norm's statistics.

    small    L <= 1024: a block takes several rows, and a vector may cross rows, so 7x7 maps fill their warps
    medium   L <= 2048: two blocks share a row; grid (2P, B)
    large    grid (B x L in blocks, P), so that a block sees one channel
    channels last, [B, P]: a thread keeps its channels' operands in registers and strides over B

Where L is symbolic, all three classes are built and each launch picks one.
"""

from torch_backend._ir.kernel import Kernel
from torch_backend._schedule.cuda.contiguous import flat, lanes_along, pointwise, scalars
from torch_backend._schedule.cuda.plan import THREADS, WARP, Plan, combined, most_points
from torch_backend._schedule.cuda.program import Live, Program, every
from torch_backend._symbolic.index import Axis, Extent, hint, product
from torch_backend._symbolic.node import axes_of
from torch_backend._symbolic.ranges import ceil_divide, negative
from torch_backend._target import CudaTarget

_SMALL, _MEDIUM = 1024, 2048
_GRID_Y = 65535
_ROWS_A_THREAD = 4


def broadcast(kernel: Kernel, target: CudaTarget, vectors: bool) -> list[Program]:
    axes, operands = kernel.outer, {axes_of(load.index) for load in kernel.loads}
    by_row = len(axes) in (2, 3) and frozenset(axes[-2:-1]) in operands
    by_column = len(axes) == 2 and frozenset(axes[-1:]) in operands
    if not (by_row or by_column):
        return []
    plan = Plan(vectors)
    lanes = lanes_along(plan, kernel, ragged=True)
    if lanes == 1:
        return [plan.program("broadcast", "one element at a time: the output is not aligned", scalars(plan, kernel))]
    if by_row:
        programs = _by_size(kernel, lanes) if plan.divides(lanes, axes[-1].extent) else []
    else:
        programs = _channels_last(kernel, lanes)
    if programs and not programs[-1].requires:
        return programs
    return [*programs, plan.program("broadcast", "small: a block takes several rows", flat(plan, kernel, lanes))]


def _by_size(kernel: Kernel, lanes: int) -> list[Program]:
    *batch, channel, row = kernel.outer
    programs = []
    conditions = [row.extent - _MEDIUM - 1, _GRID_Y - channel.extent]
    if not any(map(negative, conditions)):
        plan = _requiring(conditions, THREADS)
        chunk = plan.one_thread_each(product(axis.extent for axis in batch) * (row.extent // lanes))
        points = combined([{channel: plan.block(channel.extent)}], plan.points([*batch, row], chunk, lanes))
        programs.append(plan.program("broadcast", "large: a block sees one channel", pointwise(plan, kernel, points)))
    conditions = [row.extent - _SMALL - 1, _MEDIUM - row.extent, *(_GRID_Y - axis.extent for axis in batch)]
    if not any(map(negative, conditions)):
        longest = row.extent if isinstance(row.extent, int) else _MEDIUM
        plan = _requiring(conditions, WARP * -(-longest // (2 * lanes * WARP)))
        block = plan.block(2 * channel.extent)
        whole = {channel: block // 2} | {axis: plan.block(axis.extent) for axis in batch}
        points = combined([whole], plan.points([row], block % 2 * plan.threads + plan.thread, lanes))
        programs.append(plan.program("broadcast", "medium: two blocks share a row", pointwise(plan, kernel, points)))
    return programs


def _channels_last(kernel: Kernel, lanes: int) -> list[Program]:
    """Each pass covers a multiple of `lanes` rows, so it ends on a whole vector and a thread's channels repeat."""
    rows, channel = kernel.outer
    plan, total = Plan(True), rows.extent * channel.extent
    repeats = min(_ROWS_A_THREAD, most_points(kernel) // (2 * lanes))
    if repeats < 2 or hint(rows.extent) < repeats * lanes:
        return []
    if not (plan.assume_divides(lanes, channel.extent) or plan.assume_divides(lanes, total)):
        return []
    pass_rows = ceil_divide(rows.extent, repeats * lanes) * lanes
    chunks = pass_rows // lanes * channel.extent
    thread, first = plan.one_thread_each(chunks), Axis("row", 0, pass_rows)
    points = []
    for repeat in range(repeats):
        live = every(plan.live(thread, chunks), plan.live(thread + repeat * chunks, total // lanes))
        for point in plan.points([first, channel], thread, lanes):
            points.append({rows: point[first] + repeat * pass_rows, channel: point[channel], Live(rows): live})
    reason = f"channels last: a thread keeps its operands for {repeats} rows"
    return [plan.program("broadcast", reason, pointwise(plan, kernel, points))]


def _requiring(conditions: list[Extent], threads: int) -> Plan:
    plan = Plan(True, threads)
    for condition in conditions:
        plan.require(condition)
    return plan
