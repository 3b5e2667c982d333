"""One thread takes all of a short axis and a few steps of the next, and zips or unzips them in registers.

out[c, w] = x[w, c] for c in 0..3   =>   a thread loads x[12t .. 12t + 12], and stores out[c, 4t .. 4t + 4] for each c
"""

from torch_backend._ir.kernel import Kernel
from torch_backend._schedule.accesses import SHORT, Access, accesses, large, pace
from torch_backend._schedule.cuda.contiguous import pointwise
from torch_backend._schedule.cuda.plan import VECTOR_BYTES, Plan, combined, most_points, power_of_two_below
from torch_backend._schedule.cuda.program import Program
from torch_backend._symbolic.index import Axis, hint, product
from torch_backend._target import CudaTarget


def interleave(kernel: Kernel, target: CudaTarget, vectors: bool) -> list[Program]:
    items = large(accesses(kernel.stores))
    for short in reversed(kernel.outer):
        if isinstance(short.extent, int) and 2 <= short.extent <= min(SHORT, most_points(kernel)):
            for long in reversed(kernel.outer):
                zipped = [
                    item for item in items if (pace(item.index, short), pace(item.index, long)) == (1, short.stop)
                ]
                planar = [item for item in items if item not in zipped]
                if zipped and _are_planar(planar, short, long):
                    return [_program(Plan(vectors), kernel, short, long, zipped, planar)]
    return []


def _are_planar(items: list[Access], short: Axis, long: Axis) -> bool:
    paces = [pace(item.index, long) for item in items]
    return 1 in paces and max(paces) <= hint(short.extent)


def _program(
    plan: Plan, kernel: Kernel, short: Axis, long: Axis, zipped: list[Access], planar: list[Access]
) -> Program:
    count = hint(short.extent)
    # The zipped side is in whole vectors with the fewest lanes, and then a warp's accesses leave the smallest gaps.
    lanes = VECTOR_BYTES // max(item.buffer.dtype.itemsize for item in zipped) // (count & -count)
    lanes = min(lanes, VECTOR_BYTES // max(item.buffer.dtype.itemsize for item in planar), most_points(kernel) // count)
    lanes = power_of_two_below(lanes) if plan.vectors else 1
    while not plan.divides(lanes, long.extent):
        lanes //= 2
    axes = [*(axis for axis in kernel.outer if axis not in (short, long)), long]
    chunk = plan.one_thread_each(product(axis.extent for axis in axes) // lanes)
    points = combined(plan.points(axes, chunk, lanes), [{short: n} for n in range(count)])
    reason = f"each thread zips or unzips {lanes} x {count} elements"
    return plan.program("interleave", reason, pointwise(plan, kernel, points))
