"""What every CPU tactic ends in: branch-free runs of vectors along one axis."""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Load
from torch_backend._ir.loops import For, Statement, assign, band, block, each_loop, stores_in
from torch_backend._schedule.accesses import SHORT, node_count
from torch_backend._schedule.cpu.packed import stays_packed
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.cut import cut
from torch_backend._schedule.primitives.mark import prefetch, vectorize
from torch_backend._schedule.primitives.restructure import unroll
from torch_backend._symbolic.index import Axis, stride_along
from torch_backend._target import CpuTarget


def vectorize_rows(
    nest: Statement, target: CpuTarget, axis: Axis | None = None, soon: Sequence[Load] = ()
) -> Statement:
    """Cut and vectorize the loops over `axis`, or else the innermost loop. `soon` is prefetched along the way."""
    along = axis or band(nest)[0][-1].axis
    return vectorize_regions(cut_within_budget(nest, [along]), target, along, soon)


def vectorize_regions(nest: Statement, target: CpuTarget, along: Axis, soon: Sequence[Load] = ()) -> Statement:
    """For loops that have been cut. Cutting each region again would square their number."""

    def region(loop: For) -> Statement:
        if loop.length == 1:
            return unroll(loop, along)
        if not stays_packed(loop):
            return vectorize(prefetch(loop, along, soon, level=2), along, target.lanes)
        passes = [(loop.around(assign([store])), store.buffer.dtype.itemsize) for store in stores_in(loop)]
        return block(*(vectorize(each, along, target.vector_bytes // size) for each, size in passes))

    return each_loop(nest, along, region)


def cut_within_budget(nest: Statement, axes: Sequence[Axis]) -> Statement:
    def budgeted(loop: For) -> Statement:
        affordable = max(TUNING.most_cut_nodes // node_count(*stores_in(loop)), TUNING.least_cuts)
        return cut(loop, axes, min(TUNING.most_cuts, affordable))

    return each_loop(nest, axes[0], budgeted)


def neighbours(items: Sequence[Any], axis: Axis) -> list[list[Any]]:
    """Runs of accesses, in memory order, that lie within one short stride of each other."""
    runs: list[list[Any]] = []
    for item in items:
        stride = stride_along(item.index, axis)
        reach = abs(stride) if isinstance(stride, int) and abs(stride) <= SHORT else 0
        for run in runs if reach > 1 else ():
            gaps = [item.index - other.index for other in run]
            if run[0].buffer is item.buffer and all(isinstance(gap, int) and 0 < abs(gap) < reach for gap in gaps):
                run.insert(sum(gap > 0 for gap in gaps), item)
                break
        else:
            runs.append([item])
    return runs
