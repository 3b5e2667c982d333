"""Threads run along the output, each with as many adjacent elements as fill 128 bits.

A vector may cross from one row into the next, so rows of any length keep their stores whole and aligned.
Where the output cannot be stored in vectors, a thread takes a few elements that lie a block apart.
"""

from dataclasses import dataclass

from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import If, Kind, Statement, assign
from torch_backend._schedule.accesses import accesses, large, scattered_by
from torch_backend._schedule.cuda.mapping import coalesce, counter, looped, pin, to_grid
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._schedule.cuda.variant import Assumptions, CudaVariant
from torch_backend._schedule.cuda.vectors import lanes_of, most_points, streams, widest_lanes
from torch_backend._symbolic.index import Axis
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CudaTarget


@dataclass(frozen=True)
class ThreadShare:
    """Each of a block's `threads` takes `repeats` vectors of `lanes` elements."""

    threads: int
    lanes: int
    repeats: int = 1


def contiguous(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    lanes = output_lanes(variant)
    if lanes == 1:
        return [scalars(variant, "plain", "the output cannot be stored in aligned vectors")]
    return [flat(variant, lanes, "contiguous", f"each thread stores {lanes} adjacent elements")]


def scatter(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    accumulates = variant.kernel.stores[0].accumulates
    return [scalars(variant, "scatter", "each thread updates one element atomically")] if accumulates else []


def output_lanes(variant: CudaVariant) -> int:
    """Stores must be whole vectors: the L1 cache gathers scattered loads, but passes scattered stores on."""
    kernel, everything = variant.kernel, accesses(variant.kernel.stores)
    if not kernel.outer:
        return 1
    stores = [item for item in large(everything) if isinstance(item, Store)]
    most = min(lanes_of(streams(everything, kernel.outer[-1])), most_points(kernel))
    return widest_lanes(Assumptions(variant), kernel.outer, stores, most, ragged=True)


def flat(variant: CudaVariant, lanes: int, tactic: str, reason: str) -> CudaVariant:
    """A thread for each vector, and then one for each element that is left over."""
    assumed, axes, body = Assumptions(variant), variant.kernel.outer, assign(variant.kernel.stores)
    vectors, elements = coalesce(assumed, axes, lanes, body), coalesce(assumed, axes, 1, body)
    left, threads = elements.stop % lanes, TUNING.threads
    nest: Statement = to_grid(vectors, threads)
    if left != 0 and not assumed.divides(lanes, axes[-1].extent):
        block, thread = Axis("block", 0, ceil_divide(vectors.stop + left, threads)), Axis("thread", 0, threads)
        n = block * threads + thread
        either = If(vectors.stop - 1 - n, pin(vectors, n), pin(elements, n + vectors.stop * (lanes - 1)))
        nest = looped([(block, Kind.GPU_BLOCK), (thread, Kind.GPU_THREAD)], either)
    return assumed.variant(tactic=tactic, reason=reason, numbers=ThreadShare(threads, lanes), nest=nest)


def scalars(variant: CudaVariant, tactic: str, reason: str) -> CudaVariant:
    assumed, kernel = Assumptions(variant), variant.kernel
    elements = coalesce(assumed, kernel.outer, 1, assign(kernel.stores))
    threads, repeats = TUNING.threads if kernel.outer else 1, 1
    small = isinstance(elements.stop, int) and elements.stop <= TUNING.scalar_repeats * threads
    if not (small or scattered_by(kernel.stores) or kernel.stores[0].accumulates):
        narrow = all(item.buffer.dtype.itemsize < 4 for item in large(accesses(kernel.stores)))
        repeats = min(TUNING.scalar_repeats << narrow, max(most_points(kernel) // TUNING.scalar_nodes_factor, 1))
    block = Axis("block", 0, ceil_divide(elements.stop, repeats * threads))
    thread, repeat = Axis("thread", 0, threads), counter("repeat", repeats)
    loops = [(block, Kind.GPU_BLOCK), (thread, Kind.GPU_THREAD), (repeat, Kind.UNROLLED)]
    nest = looped(loops, pin(elements, (block * repeats + repeat) * threads + thread))
    return assumed.variant(tactic=tactic, reason=reason, numbers=ThreadShare(threads, 1, repeats), nest=nest)
