"""Drop unit axes, order the rest by stride, and merge those that are contiguous for every access.

for c in 0..64: for h in 0..56: for w in 0..56: out[3136 * c + 56 * h + w] = x[3136 * c + 56 * h + w] * s[c]
    =>  for c in 0..64: for w in 0..3136: out[3136 * c + w] = x[3136 * c + w] * s[c]
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._schedule.accesses import accesses, footprint, pace
from torch_backend._symbolic.index import Axis, Index, Sum, grouped
from torch_backend._symbolic.node import substitute, walk


def ordered(kernel: Kernel) -> Kernel:
    outer, stages = _without_units(kernel.outer, kernel.stages)
    stages = tuple(Stage(*_without_units(stage.inner, stage.stores)) for stage in stages)
    stores = [store for stage in stages for store in stage.stores]
    return Kernel(
        by_stride(outer, stores), tuple(Stage(by_stride(stage.inner, stage.stores), stage.stores) for stage in stages)
    )


def by_stride(axes: Sequence[Axis], stores: Sequence[Store]) -> tuple[Axis, ...]:
    """Outermost first, as the largest output lies in memory; without one, the largest input."""
    guides = [access for access in accesses(stores) if access.buffer.length is None]
    guides.sort(key=lambda access: (not isinstance(access, Store), -footprint(access)))
    return tuple(sorted(axes, key=lambda axis: -next(filter(None, (pace(g.index, axis) for g in guides)), 1 << 60)))


def merged(kernel: Kernel) -> Kernel:
    outer, stages = merge_axes(kernel.outer, kernel.stages)
    return Kernel(outer, tuple(Stage(*merge_axes(stage.inner, stage.stores)) for stage in stages))


def _without_units(axes: Sequence[Axis], roots: Sequence[Any]) -> tuple[tuple[Axis, ...], tuple[Any, ...]]:
    units = {axis: axis.start for axis in axes if axis.extent == 1}
    return tuple(axis for axis in axes if axis not in units), tuple(substitute(root, units) for root in roots)


def merge_axes(axes: Sequence[Axis], roots: Sequence[Any]) -> tuple[tuple[Axis, ...], tuple[Any, ...]]:
    forms = [
        grouped(child)
        for node in walk(roots)
        if not isinstance(node, Sum | Stage)
        for child in node.children
        if isinstance(child, Index) and child.axes
    ]
    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and all(form.get((runs[-1][-1],), 0) == form.get((axis,), 0) * axis.extent for form in forms):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    indices: dict[Axis, Any] = {}
    for *above, last in runs:
        indices[last] = last
        for axis in above:
            indices[axis], indices[last] = 0, Axis(last.name, 0, indices[last].extent * axis.extent)
    return tuple(indices[run[-1]] for run in runs), tuple(substitute(root, indices) for root in roots)
