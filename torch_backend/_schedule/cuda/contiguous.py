"""Threads run along the output, each with as many adjacent elements as fill 128 bits.

A vector may cross from one row into the next, so rows of any length keep their stores whole and aligned.
Where the output cannot be stored in vectors, a thread takes a few elements that lie a block apart.
"""

from collections.abc import Sequence

from torch_backend._ir.kernel import Kernel, Store
from torch_backend._schedule.accesses import accesses, large
from torch_backend._schedule.cuda.guards import branched, guarded_stores
from torch_backend._schedule.cuda.plan import VECTOR_BYTES, Plan, Point, most_points, streams
from torch_backend._schedule.cuda.program import Body, If, Program, holds
from torch_backend._symbolic.index import product
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CudaTarget

_SCALARS_A_THREAD = 4  # Twice as many of a narrow type, to keep as many bytes on their way.


def contiguous(kernel: Kernel, target: CudaTarget, vectors: bool) -> list[Program]:
    plan = Plan(vectors)
    lanes = lanes_along(plan, kernel, ragged=True)
    if lanes == 1:
        return [plan.program("plain", "the output cannot be stored in aligned vectors", scalars(plan, kernel))]
    reason = f"each thread stores {lanes} adjacent elements"
    return [plan.program("contiguous", reason, flat(plan, kernel, lanes))]


def lanes_along(plan: Plan, kernel: Kernel, ragged: bool) -> int:
    """Stores must be whole vectors: the L1 cache gathers scattered loads, but passes scattered stores on."""
    if not kernel.outer:
        return 1
    everything = accesses(kernel.stores)
    widest = max((item.buffer.dtype.itemsize for item in streams(everything, kernel.outer[-1])), default=1)
    stores = [item for item in large(everything) if isinstance(item, Store)]
    return plan.lanes(kernel.outer, stores, min(VECTOR_BYTES // widest, most_points(kernel)), ragged)


def flat(plan: Plan, kernel: Kernel, lanes: int) -> Body:
    axes = kernel.outer
    total = product(axis.extent for axis in axes)
    if plan.divides(lanes, axes[-1].extent):
        return pointwise(plan, kernel, plan.points(axes, plan.one_thread_each(total // lanes), lanes))
    chunks, left = total // lanes, total % lanes
    thread = plan.one_thread_each(chunks + left)
    body = pointwise(plan, kernel, plan.points(axes, thread, lanes))
    if left == 0:
        return body
    tail = pointwise(plan, kernel, plan.points(axes, thread + chunks * (lanes - 1)))
    return (If(holds(chunks - 1 - thread), body, tail),)


def scalars(plan: Plan, kernel: Kernel) -> Body:
    if not kernel.outer:
        plan.threads = 1
        plan.block(1)
        return pointwise(plan, kernel, [{}])
    total = product(axis.extent for axis in kernel.outer)
    small = isinstance(total, int) and total <= _SCALARS_A_THREAD * plan.threads
    scatters = any(not isinstance(store.index, int) and store.index.reads for store in kernel.stores)
    narrow = all(item.buffer.dtype.itemsize < 4 for item in large(accesses(kernel.stores)))
    repeats = 1 if small or scatters else min(_SCALARS_A_THREAD << narrow, max(most_points(kernel) // 8, 1))
    first = plan.block(ceil_divide(total, repeats * plan.threads)) * repeats * plan.threads + plan.thread
    points = [plan.points(kernel.outer, first + repeat * plan.threads)[0] for repeat in range(repeats)]
    return pointwise(plan, kernel, points)


def pointwise(plan: Plan, kernel: Kernel, points: Sequence[Point]) -> Body:
    return branched(plan.puts(guarded_stores(kernel.stores, kernel.outer), points))
