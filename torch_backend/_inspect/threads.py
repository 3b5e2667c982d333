"""How many threads a plan can keep busy."""

from collections.abc import Sequence

from torch_backend._ir.loops import Kind, loops_in
from torch_backend._ir.schedule import Schedule
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._symbolic.index import hint, product


def busy_threads(schedules: Sequence[Schedule[CpuVariant]]) -> int:
    """For the kernel with the most work, at the traced sizes. `run_task` in `csrc/runtime/team.h` counts alike."""
    variant = max((schedule.traced for schedule in schedules), key=lambda variant: hint(variant.work))
    tasks = hint(product(loop.longest for loop in loops_in(variant.code) if loop.kind is Kind.CPU_THREAD))
    return max(min(tasks, hint(variant.work) // variant.grain), 1)
