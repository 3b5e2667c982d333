"""Choose a kernel's tactic for a GPU, and the programs among which a launch picks."""

import dataclasses

from torch_backend._ir.kernel import Kernel
from torch_backend._schedule.cuda.broadcast import broadcast
from torch_backend._schedule.cuda.contiguous import contiguous
from torch_backend._schedule.cuda.index_width import narrowed
from torch_backend._schedule.cuda.interleave import interleave
from torch_backend._schedule.cuda.program import Program, Schedule
from torch_backend._schedule.cuda.reduce import reduce
from torch_backend._schedule.cuda.transpose import transpose
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.specialize import variants
from torch_backend._symbolic.index import hint
from torch_backend._target import CudaTarget

_TACTICS = (reduce, interleave, transpose, broadcast, contiguous)  # The first that gives a program has the kernel.


def schedule(kernel: Kernel, target: CudaTarget) -> Schedule:
    if _is_empty(kernel):
        return Schedule(kernel, (), "plain", "it has no elements")
    programs: list[Program] = []
    for sizes, variant in variants(kernel):
        if _is_empty(variant):
            continue
        prepared = prepare(variant)
        tactic, found = next((tactic, found) for tactic in _TACTICS if (found := tactic(prepared, target, True)))
        if not sizes and (found[-1].requires or found[-1].aligned):
            found += tactic(prepared, target, False)
        equalities = tuple(sign * (size - value) for size, value in sizes.items() for sign in (1, -1))
        programs += [narrowed(dataclasses.replace(p, requires=equalities + p.requires), prepared) for p in found]
    if programs[-1].requires:
        programs.append(found[-1])
    traced = next(program for program in programs if all(hint(condition) >= 0 for condition in program.requires))
    return Schedule(kernel, tuple(programs), traced.tactic, traced.reason)


def _is_empty(kernel: Kernel) -> bool:
    return any(axis.extent == 0 for axis in kernel.outer)
