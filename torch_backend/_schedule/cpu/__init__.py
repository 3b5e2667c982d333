"""From a fused kernel to loop nests for a CPU."""

from collections.abc import Mapping
from dataclasses import replace

from torch_backend._ir.kernel import Kernel
from torch_backend._ir.nest import Nest, Schedule, Span, nested
from torch_backend._schedule.accesses import bytes_moved, cost, scattered_by
from torch_backend._schedule.cpu.lookahead import looking_ahead
from torch_backend._schedule.cpu.parts import side_by_side
from torch_backend._schedule.cpu.pointwise import pointwise
from torch_backend._schedule.cpu.reduce import reduce
from torch_backend._schedule.cpu.rows import Plan, outgrows_caches
from torch_backend._schedule.cpu.streaming import ragged, streamed
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.specialize import variants
from torch_backend._symbolic.index import Axis, Extent, Size, hint, product, total
from torch_backend._symbolic.node import axes_of
from torch_backend._target import CpuTarget

_TASKS_PER_CORE = 32  # Enough that uneven shares differ by a few percent.
_SHRINKING = 8  # How much smaller than in tracing symbolic extents may be and still give as many.


def schedule(kernel: Kernel, target: CpuTarget) -> Schedule:
    nests = tuple(
        nest for requires, variant in variants(kernel, target.lanes) for nest in _nests(requires, variant, target)
    )
    return Schedule(kernel, nests, grain=2 * target.l1_bytes)


def _nests(requires: Mapping[Size, int], kernel: Kernel, target: CpuTarget) -> list[Nest]:
    kernel = prepare(kernel, row_cache_bytes=target.l2_bytes // 4)
    if (unrolled := side_by_side(kernel)) is not kernel:
        kernel = prepare(unrolled)
    if len(kernel.stages) > 1:
        plan = reduce(kernel, target)
    else:
        plan = pointwise([Span.whole(axis) for axis in kernel.outer], kernel.stores, target, threaded=True)
    shared = _shared_axes(plan, kernel, target)
    body = nested(plan.loops[len(shared) :], plan.body)
    nests = [Nest(plan.tactic, plan.reason, requires, plan.setup, shared, body, _work(kernel))]
    if outgrows_caches(kernel.stores, target) and (outputs := streamed(kernel)):
        excess = bytes_moved(kernel.stores) - target.last_cache_bytes
        streaming = replace(nests[0], streamed=outputs, ragged=ragged(body, target.lanes) & outputs, excess=excess)
        nests = [streaming] if isinstance(excess, int) else [streaming, *nests]
    return [looking_ahead(nest, target) for nest in nests]


def _shared_axes(plan: Plan, kernel: Kernel, target: CpuTarget) -> tuple[Axis, ...]:
    """The outermost loops, until they have enough indices for all threads."""
    # Along an axis that chooses where to store, indices may repeat; the last must win, as in eager.
    serial = axes_of(*scattered_by(kernel.stores))
    shared: list[Axis] = []
    sure = likely = 1
    enough = _TASKS_PER_CORE * target.cores
    for span in plan.loops:
        if sure >= enough or likely >= _SHRINKING * enough or span.axis in serial or span != Span.whole(span.axis):
            break
        shared.append(span.axis)
        sure *= span.longest if isinstance(span.longest, int) else 1
        likely *= hint(span.longest)
    return tuple(shared)


def _work(kernel: Kernel) -> Extent:
    arithmetic = (product(a.extent for a in kernel.outer + stage.inner) * (cost(stage) // 2) for stage in kernel.stages)
    return bytes_moved(kernel.stores) + total(arithmetic)
