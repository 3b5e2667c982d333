"""One thread takes all of a short axis and a few steps of the next, and zips or unzips them in registers.

out[c, w] = x[w, c] for c in 0..3   =>   a thread loads x[12t .. 12t + 12], and stores out[c, 4t .. 4t + 4] for each c
"""

from torch_backend._ir.loops import Kind, assign
from torch_backend._schedule.accesses import SHORT, Access, accesses, large, pace
from torch_backend._schedule.cuda.contiguous import ThreadShare
from torch_backend._schedule.cuda.mapping import coalesce, looped, to_grid
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._schedule.cuda.variant import Assumptions, CudaVariant
from torch_backend._schedule.cuda.vectors import lanes_of, most_points, power_of_two_below
from torch_backend._symbolic.index import Axis, hint
from torch_backend._target import CudaTarget


def interleave(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    kernel = variant.kernel
    items = large(accesses(kernel.stores))
    for short in reversed(kernel.outer):
        if isinstance(short.extent, int) and 2 <= short.extent <= min(SHORT, most_points(kernel)):
            for long in reversed(kernel.outer):
                zipped = [
                    item for item in items if (pace(item.index, short), pace(item.index, long)) == (1, short.stop)
                ]
                planar = [item for item in items if item not in zipped]
                if zipped and _are_planar(planar, short, long):
                    return [_in_registers(Assumptions(variant), short, long, zipped, planar)]
    return []


def _are_planar(items: list[Access], short: Axis, long: Axis) -> bool:
    paces = [pace(item.index, long) for item in items]
    return 1 in paces and max(paces) <= hint(short.extent)


def _in_registers(
    assumed: Assumptions, short: Axis, long: Axis, zipped: list[Access], planar: list[Access]
) -> CudaVariant:
    kernel, count = assumed.kernel, hint(short.extent)
    # The zipped side is in whole vectors with the fewest lanes, and then a warp's accesses leave the smallest gaps.
    lanes = min(lanes_of(zipped) // (count & -count), lanes_of(planar), most_points(kernel) // count)
    lanes = power_of_two_below(lanes) if assumed.speculative else 1
    while not assumed.divides(lanes, long.extent):
        lanes //= 2
    axes = [*(axis for axis in kernel.outer if axis not in (short, long)), long]
    vectors = coalesce(assumed, axes, lanes, looped([(short, Kind.UNROLLED)], assign(kernel.stores)))
    reason = f"each thread zips or unzips {lanes} x {count} elements"
    numbers = ThreadShare(TUNING.threads, lanes, count)
    return assumed.variant(tactic="interleave", reason=reason, numbers=numbers, nest=to_grid(vectors, numbers.threads))
