"""Turn reductions inside expressions into stages over one row.

for i: for j: out[i, j] = x[i, j] - max(x[i, r] for r)
    =>  for i: { for r: m[0] max= x[i, r];  for r: out[i, r] = x[i, r] - m[0] }
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Load, OfStoredRow, Reduce, Rotated
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._schedule.primitives.shorten import ragged_length
from torch_backend._symbolic.index import Axis, Ix, stride_along
from torch_backend._symbolic.node import axes_of, find, replace, substitute


def row_axes(*reductions: Reduce) -> frozenset[Axis]:
    """The axes with which the reductions have to be done again."""
    return frozenset().union(*(reduction.value.axes - set(reduction.over) for reduction in reductions))


def staged(kernel: Kernel) -> Kernel:
    reductions = find(Reduce, kernel)
    if not reductions:
        return kernel
    levels: dict[Reduce, int] = {}
    results: dict[Reduce, Load] = {}
    passes: dict[tuple[int, tuple[Axis, ...], bool, Ix | None], list[Store]] = {}
    rows: dict[tuple[Any, ...], Buffer] = {}  # A row is computed once, however many of its elements are read.
    for number, reduction in enumerate(reductions):  # Inner ones come first.
        level = levels[reduction] = max((levels[inner] + 2 for inner in find(Reduce, *reduction.children)), default=0)
        is_scan, axis, value = reduction.upto is not None, reduction.over[0], replace(reduction.value, results)
        if (same := (type(reduction), reduction.op, reduction.over, value)) in rows:
            buffer = rows[same]
        elif isinstance(reduction, OfStoredRow):
            if not (
                isinstance(reduction, Rotated) and isinstance(value, Load) and stride_along(value.index, axis) == 1
            ):
                copy = Store(Buffer(f"keys{number}", value.dtype, axis.extent), axis, value, None)
                passes.setdefault((level, reduction.over, False, None), []).append(copy)
                value = copy.place
            buffer, place = (
                Buffer(f"order{number}", value.dtype, reduction.count),
                Axis(f"place{number}", 0, reduction.count),
            )
            result = type(reduction)(reduction.op, reduction.over, value, place, reduction.count)
            passes[level + 1, (place,), False, None] = [Store(buffer, place, result, None)]
            if isinstance(reduction, Rotated):
                rows[same] = buffer
        else:
            buffer = Buffer(f"total{number}", reduction.dtype, axis.extent if is_scan else 1)
            store = Store(buffer, axis if is_scan else 0, value, reduction.op)
            length = ragged_length(reduction.op, value, axis)
            passes.setdefault((level, reduction.over, is_scan, length), []).append(store)
        results[reduction] = Load(buffer, replace(reduction.upto or 0, results))
    stages = [Stage(key[1], tuple(passes[key])) for key in sorted(passes, key=lambda key: key[0])]

    row = row_axes(*reductions)
    inner = [axis for axis in kernel.outer if axis not in row]
    stores = [replace(store, results) for store in kernel.stores]
    once = [store for store in stores if axes_of(store) <= row]
    if once:
        stages.append(Stage((), tuple(once)))
    if len(once) < len(stores):
        names = _named_like(inner, stages[0].inner)
        rest = tuple(substitute(store, names) for store in stores if store not in once)
        stages.append(Stage(tuple(names.get(axis, axis) for axis in inner), rest))
    return Kernel(tuple(axis for axis in kernel.outer if axis in row), tuple(stages))


def _named_like(axes: Sequence[Axis], models: Sequence[Axis]) -> dict[Axis, Axis]:
    """With the same axes, what two stages both compute is one node, and can be kept for the row."""
    names: dict[Axis, Axis] = {}
    for model in models:
        twin = next((axis for axis in axes if axis.extent == model.extent and axis not in names), None)
        if twin is not None:
            names[twin] = model
    return names
