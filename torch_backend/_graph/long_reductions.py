"""Split a long reduction whose few rows would leave threads idle.

out = sum(x[r] for r in 0..n)
    =>  for p in 0..parts: partial[p] = sum(x[p * chunk + r] for r in 0..chunk);  out = sum(partial[p] for p)

A row may also be made of short runs that lie beside the next row's, as the channels of a channels-last group norm do.
Each place in the run is then a part, so that every kernel goes straight through memory.

The parts depend on the target and not on the threads at hand, so every run gives the same result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Buffer, Expr, Load, Reduce, cases, identity
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._schedule.accesses import footprint, pace, unconditional
from torch_backend._schedule.order_axes import merge_axes
from torch_backend._schedule.primitives.shorten import ragged_length
from torch_backend._schedule.remove_divisions import split
from torch_backend._schedule.row_passes import row_axes
from torch_backend._symbolic.index import Axis, Extent, hint, product
from torch_backend._symbolic.layout import flatten, points
from torch_backend._symbolic.node import find, replace, substitute, walk
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CpuTarget, Target


def share_long_reductions(
    kernel: Kernel, target: Target, allocate: Callable[[Extent, torch.dtype], Buffer]
) -> list[Kernel]:
    if not find(Reduce, kernel) or any(map(_is_ragged, find(Reduce, kernel))):
        return [kernel]
    fine = split(kernel)
    reductions = find(Reduce, fine)
    longest = max(reductions, key=lambda reduction: points(reduction.over))
    row = _in_memory_order([axis for axis in fine.outer if axis in row_axes(*reductions)], longest.value)
    run = _short_run(reductions, longest, row) if isinstance(target, CpuTarget) else []
    columns, over = [*row, *run], [axis for axis in longest.over if axis not in run]
    across = bool(row) and _pace(longest.value, columns[-1]) < min(_pace(longest.value, axis) for axis in over)
    workers = target.cores if isinstance(target, CpuTarget) else target.multiprocessors
    tasks = max(points(columns) // (FUSION.columns_a_task if across else 1), 1)
    parts = min(FUSION.parts_a_worker * workers // tasks, points(columns) * points(over) // (tasks * FUSION.least_part))
    if any(reduction.upto is not None for reduction in reductions) or not (run or (tasks < 2 * workers and parts > 1)):
        return [kernel]

    kernels: list[Kernel] = []

    def with_row_values(readers: Sequence[Any], along: Sequence[Axis], stores: Sequence[Store] = ()) -> list[Any]:
        """Adds a kernel for `stores`, and for what `readers` need of each row. It repeats those `along` a run."""
        axes = [*row, *along]
        extents = [axis.extent for axis in axes]
        places = {x: Load(allocate(product(extents), x.dtype), flatten(axes, extents)) for x in _of_rows(readers, row)}
        if stores := [*stores, *(Store(place.buffer, place.index, x, None) for x, place in places.items())]:
            kernels.append(pointwise_kernel(axes if places else row, stores))
        return [replace(reader, places) for reader in readers]

    results: dict[Reduce, Expr] = {}
    part = Axis("part", 0, max(parts, 1))
    extents = [axis.extent for axis in (part, *columns)]
    waiting = reductions
    while waiting:  # Reductions that need no other's result go through memory together.
        ready = [reduction for reduction in waiting if all(r in results for r in find(Reduce, reduction.value))]
        values, partials = with_row_values([replace(reduction.value, results) for reduction in ready], run), []
        for reduction, value in zip(ready, values, strict=True):
            partial = Load(allocate(product(extents), reduction.dtype), flatten([part, *columns], extents))
            own = Reduce(reduction.op, tuple(axis for axis in reduction.over if axis not in run), value, None)
            partials.append(Store(partial.buffer, partial.index, _one_part(own, part), None))
            each = {axis: Axis(f"partial{n}", 0, axis.extent) for n, axis in enumerate((part, *run))}
            results[reduction] = Reduce(reduction.op, tuple(each.values()), substitute(partial, each), None)
        kernels.append(pointwise_kernel([part, *columns], partials))
        waiting = [reduction for reduction in waiting if reduction not in ready]
    stores = [replace(store, results) for store in fine.stores]
    once, rest = ([store for store in stores if (store.axes <= set(row)) == is_once] for is_once in (True, False))
    twins = [x for x in fine.outer if x not in row and any(x.extent == axis.extent for axis in run)]
    twins.sort(key=lambda axis: sum(pace(store.index, axis) for store in rest))
    rest = with_row_values(rest, twins[:1], once)
    return [*kernels, pointwise_kernel(fine.outer, rest)] if rest else kernels


def _is_ragged(reduction: Reduce) -> bool:
    """Its axis only bounds a length that is read from memory."""
    return type(reduction) is Reduce and ragged_length(reduction.op, reduction.value, reduction.over[-1]) is not None


def _short_run(reductions: Sequence[Reduce], longest: Reduce, row: Sequence[Axis]) -> list[Axis]:
    """The axis of such runs, if they are many."""
    *others, inner = _in_memory_order(longest.over, longest.value)
    if not row or points(others) < FUSION.run or points([*row, *longest.over]) < FUSION.least_part:
        return []
    is_shared = all(inner in reduction.over and len(reduction.over) > 1 for reduction in reductions)
    is_beside = _pace(longest.value, inner) == 1 and _pace(longest.value, row[-1]) == hint(inner.extent) <= FUSION.run
    return [inner] if is_shared and is_beside else []


def _of_rows(readers: Sequence[Any], row: Sequence[Axis]) -> list[Expr]:
    """The largest expressions over reductions that are the same for a whole row."""
    always = set(unconditional(readers))

    def is_one(x: Any) -> bool:
        return isinstance(x, Reduce) or (
            isinstance(x, Expr) and x in always and x.axes <= {*row} and bool(find(Reduce, x))
        )

    return list(filter(is_one, walk(readers, lambda x: () if is_one(x) else x.children)))


def _one_part(reduction: Reduce, part: Axis) -> Expr:
    over, (value,) = merge_axes(_in_memory_order(reduction.over, reduction.value), [reduction.value])
    long_enough = (axis for axis in over if hint(axis.extent) >= FUSION.least_part_steps * hint(part.stop))
    axis = next(long_enough, max(over, key=lambda axis: hint(axis.extent)))
    unit = FUSION.run if _pace(value, axis) == 1 else 1
    chunk = Axis(axis.name, 0, ceil_divide(axis.extent, part.stop * unit) * unit)
    at = part * chunk.stop + chunk
    value = cases(axis.stop - 1 - at, substitute(value, {axis: at}), identity(reduction.op, value.dtype))
    return Reduce(reduction.op, tuple(chunk if other is axis else other for other in over), value, None)


def _pace(value: Expr, axis: Axis) -> float:
    loads = find(Load, value)
    return (pace(max(loads, key=footprint).index, axis) if loads else 0) or float("inf")


def _in_memory_order(axes: Sequence[Axis], value: Expr) -> list[Axis]:
    return sorted(axes, key=lambda axis: -_pace(value, axis))
