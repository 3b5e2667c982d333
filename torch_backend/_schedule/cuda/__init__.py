"""Schedule a kernel for a GPU. Each pass takes a variant, and returns those that replace it."""

import dataclasses

from torch_backend._ir.kernel import Kernel
from torch_backend._ir.schedule import Schedule
from torch_backend._schedule.cuda.broadcast import broadcast
from torch_backend._schedule.cuda.contiguous import contiguous, scatter
from torch_backend._schedule.cuda.index_width import narrow_indices
from torch_backend._schedule.cuda.interleave import interleave
from torch_backend._schedule.cuda.reduce import reduce
from torch_backend._schedule.cuda.select import select_instructions
from torch_backend._schedule.cuda.transpose import transpose
from torch_backend._schedule.cuda.variant import CudaVariant
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.specialize import variants
from torch_backend._target import CudaTarget

# The first that gives a variant has the kernel.
_TACTICS = (scatter, reduce, interleave, transpose, broadcast, contiguous)


def _prepare_loops(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    return [dataclasses.replace(variant, kernel=prepare(variant.kernel))]


def _apply_tactic(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    return next(found for tactic in _TACTICS if (found := tactic(variant, target)))


PASSES = (_prepare_loops, _apply_tactic, select_instructions, narrow_indices)


def schedule(kernel: Kernel, target: CudaTarget) -> Schedule[CudaVariant]:
    if _is_empty(kernel):
        return Schedule(kernel, (CudaVariant(kernel, tactic="plain", reason="it has no elements"),))
    found = _after_passes([CudaVariant(k, sizes) for sizes, k in variants(kernel) if not _is_empty(k)], target)
    if not found[-1].is_general:
        found += _after_passes([CudaVariant(kernel, speculative=False)], target)
    return Schedule(kernel, tuple(found))


def _after_passes(found: list[CudaVariant], target: CudaTarget) -> list[CudaVariant]:
    for run in PASSES:
        found = [result for variant in found for result in run(variant, target)]
    return found


def _is_empty(kernel: Kernel) -> bool:
    return any(axis.extent == 0 for axis in kernel.outer)
