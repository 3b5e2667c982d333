"""From a fused kernel to loop nests for a CPU."""

from collections.abc import Iterator
from dataclasses import replace

from torch_backend._ir.kernel import Kernel
from torch_backend._ir.loops import nest_of
from torch_backend._ir.products import products_in
from torch_backend._ir.schedule import Schedule
from torch_backend._schedule.cpu.bind_threads import bind_threads
from torch_backend._schedule.cpu.gathered_rows import gathered_rows
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._schedule.cpu.pointwise import pointwise
from torch_backend._schedule.cpu.prefetch_ahead import prefetch_ahead
from torch_backend._schedule.cpu.products import plan_products
from torch_backend._schedule.cpu.reduce import reduce
from torch_backend._schedule.cpu.repeated_checks import without_repeated_checks
from torch_backend._schedule.cpu.select_instructions import select_instructions
from torch_backend._schedule.cpu.stream import stream
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.cpu.unroll_cat import unroll_cat
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.specialize import variants
from torch_backend._symbolic.guesses import without_guesses
from torch_backend._target import CpuTarget


def specialize(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    if products_in(variant.kernel):  # Their tactics order the axes of each operand.
        yield replace(variant, kernel=without_guesses(variant.kernel))
        return
    for sizes, kernel in variants(without_repeated_checks(variant.kernel), target.lanes):
        yield replace(variant, sizes=sizes, kernel=prepare(kernel, target.l2_bytes // TUNING.row_cache_parts))


def apply_tactic(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    kernel = variant.kernel
    if products_in(kernel):
        yield from (replace(variant, requires=requires, **vars(x)) for requires, x in plan_products(kernel, target))
    elif len(kernel.stages) > 1:
        yield replace(variant, **vars(gathered_rows(kernel, target) or reduce(kernel, target)))
    else:
        yield replace(variant, **vars(pointwise(nest_of(kernel), target, threaded=True)))


# Each pass turns a variant into one or more.
PASSES = (specialize, unroll_cat, apply_tactic, bind_threads, stream, prefetch_ahead, select_instructions)


def schedule(kernel: Kernel, target: CpuTarget) -> Schedule[CpuVariant]:
    found = [CpuVariant(kernel)]
    for run in PASSES:
        found = [new for variant in found for new in run(variant, target)]
    return Schedule(kernel, tuple(found))
