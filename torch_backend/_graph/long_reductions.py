"""Split a long reduction whose few rows would leave threads idle.

out = sum(x[r] for r in 0..n)
    =>  for p in 0..parts: partial[p] = sum(x[p * chunk + r] for r in 0..chunk);  out = sum(partial[p] for p)

The parts depend on the target and not on the threads at hand, so every run gives the same result.
"""

from collections.abc import Callable, Sequence

import torch

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Buffer, Expr, Load, Reduce, cases, identity
from torch_backend._ir.graph import FusedGraph, FusedKernel, Memory
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._schedule.accesses import footprint, pace
from torch_backend._schedule.remove_divisions import split
from torch_backend._schedule.row_passes import row_axes
from torch_backend._symbolic.index import Axis, Extent, hint, product
from torch_backend._symbolic.layout import flatten, points
from torch_backend._symbolic.node import find, replace, substitute
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CpuTarget, Target


def split_long_reductions(graph: FusedGraph, target_for: Callable[[torch.device], Target]) -> FusedGraph:
    memory = dict(graph.memory)

    def parts(step: FusedKernel) -> list[FusedKernel]:
        def allocate(length: Extent, dtype: torch.dtype) -> Buffer:
            buffer = Buffer(f"partial{len(memory)}", dtype, None)
            memory[buffer] = Memory(buffer, (length,), (1,), step.device)
            return buffer

        kernels = share_long_reductions(step.kernel, target_for(step.device), allocate)
        return [FusedKernel(k, step.device, step.views, step.stored if k is kernels[-1] else {}) for k in kernels]

    steps = [new for step in graph.steps for new in (parts(step) if isinstance(step, FusedKernel) else [step])]
    return FusedGraph(graph.signature, steps, memory, graph.outputs)


def share_long_reductions(
    kernel: Kernel, target: Target, allocate: Callable[[Extent, torch.dtype], Buffer]
) -> list[Kernel]:
    if not find(Reduce, kernel):
        return [kernel]
    fine = split(kernel)
    reductions = find(Reduce, fine)
    longest = max(reductions, key=lambda reduction: points(reduction.over))
    row = _in_memory_order([axis for axis in fine.outer if axis in row_axes(*reductions)], longest.value)
    across = bool(row) and _pace(longest.value, row[-1]) < min(_pace(longest.value, axis) for axis in longest.over)
    workers = target.cores if isinstance(target, CpuTarget) else target.multiprocessors
    tasks = max(points(row) // (8 * FUSION.run if across else 1), 1)
    parts = min(8 * workers // tasks, points(row) * points(longest.over) // (tasks * FUSION.least_part))
    if tasks >= 2 * workers or parts < 2 or any(reduction.upto is not None for reduction in reductions):
        return [kernel]

    kernels: list[Kernel] = []
    results: dict[Reduce, Expr] = {}
    extents = [axis.extent for axis in row]
    place, part = flatten(row, extents), Axis("part", 0, parts)
    waiting = reductions
    while waiting:  # Reductions that need no other's result go through memory together.
        ready = [reduction for reduction in waiting if all(r in results for r in find(Reduce, reduction.value))]
        partials, totals = [], []
        for reduction in ready:
            partial, total = (allocate(product(extents) * count, reduction.dtype) for count in (parts, 1))
            value = _one_part(reduction, replace(reduction.value, results), part)
            partials.append(Store(partial, part * product(extents) + place, value, None))
            each = Axis("r0", 0, parts)
            combined = Reduce(reduction.op, (each,), Load(partial, each * product(extents) + place), None)
            totals.append(Store(total, place, combined, None))
        kernels.append(pointwise_kernel([part, *row], partials))
        waiting = [reduction for reduction in waiting if reduction not in ready]
        if not waiting and all(store.axes <= set(row) for store in fine.stores):  # The outputs can combine the parts.
            results |= {reduction: store.value for reduction, store in zip(ready, totals, strict=True)}
        else:
            kernels.append(pointwise_kernel(row, totals))
            results |= {reduction: Load(store.buffer, place) for reduction, store in zip(ready, totals, strict=True)}
    stores = [replace(store, results) for store in fine.stores]
    once = [store for store in stores if store.axes <= set(row)]
    rest = [store for store in stores if store not in once]
    return kernels + [pointwise_kernel(axes, some) for axes, some in ((row, once), (fine.outer, rest)) if some]


def _one_part(reduction: Reduce, value: Expr, part: Axis) -> Expr:
    over = _in_memory_order(reduction.over, value)
    axis = next((a for a in over if hint(a.extent) >= 4 * hint(part.stop)), max(over, key=lambda a: hint(a.extent)))
    unit = FUSION.run if _pace(value, axis) == 1 else 1
    chunk = Axis(axis.name, 0, ceil_divide(axis.extent, part.stop * unit) * unit)
    at = part * chunk.stop + chunk
    value = cases(axis.stop - 1 - at, substitute(value, {axis: at}), identity(reduction.op, value.dtype))
    return Reduce(reduction.op, tuple(chunk if other is axis else other for other in reduction.over), value, None)


def _pace(value: Expr, axis: Axis) -> float:
    loads = find(Load, value)
    return (pace(max(loads, key=footprint).index, axis) if loads else 0) or float("inf")


def _in_memory_order(axes: Sequence[Axis], value: Expr) -> list[Axis]:
    return sorted(axes, key=lambda axis: -_pace(value, axis))
