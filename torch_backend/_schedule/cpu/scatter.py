"""A scatter that accumulates. Each thread has batches or columns of its own, so sums keep their order with no atomics.

for e: for d in 0..64: out[target[e], d] += x[source[e], d]
    =>  parallel for half of d: for e: { prefetch the rows of e + 12;  for d by vectors: out[target[e], d] += ... }
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_backend._ir.expr import Check, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Statement, band, loops_in, stores_in
from torch_backend._schedule.accesses import SHORT, footprint, pace, repeating, scattered_by, unconditional
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.mark import prefetch
from torch_backend._schedule.primitives.restructure import reorder, split
from torch_backend._symbolic.index import Axis, Lookup, grouped, hint, stride_along
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import axes_of, find, rewrite, substitute
from torch_backend._symbolic.ranges import ceil_div, minimum
from torch_backend._target import LINE_BYTES, CpuTarget


class Scattering(NamedTuple):
    across: Axis  # Vectors run along it.
    piece: int  # Indices of the outermost columns that one thread takes, or 0 for all.


def scatter(nest: Statement, target: CpuTarget, threaded: bool) -> Plan | None:
    axes, (store, *_) = [loop.axis for loop in band(nest)[0]], stores_in(nest)
    if not store.accumulates:
        return None
    if not axes:
        return Plan("scatter", "there is one element", None, nest, ())
    serial, strides = sorted(repeating(axes, [store]), key=str), grouped(store.index)
    own = {axis: hint(strides[axis,]) for axis in axes if axis not in serial}
    chosen = min((hint(strides.get((lookup,), 0)) for lookup in scattered_by([store])), default=0)
    across = _vector_axis(axes, store)
    batches = sorted((axis for axis in own if own[axis] > chosen and axis is not across), key=lambda axis: -own[axis])
    columns = sorted((axis for axis in own if axis not in batches), key=lambda axis: -own[axis])

    piece = 0
    if columns and points(batches) < target.cores:
        line = max(LINE_BYTES // max(own[columns[0]] * store.buffer.dtype.itemsize, 1), 1)
        piece = max(ceil_div(hint(columns[0].extent), target.cores * line), 1) * line
    nest = reorder(nest, [*batches, *(axis for axis in (*serial, *columns) if axis is not across), across])
    nest, pieces = split(nest, columns[0], piece) if piece else (nest, [])
    nest = reorder(nest, [*batches, *pieces, *(axis for axis in (*serial, *columns) if axis is not across), across])
    if serial and own.get(across) == 1:
        nest = prefetch(nest, serial[-1], _upcoming_rows(store, serial[-1], loops_in(nest), columns), level=1)
    reason = "each thread accumulates into elements of its own"
    return Plan("scatter", reason, Scattering(across, piece), vectorize_rows(nest, target, across), batches + pieces)


def _vector_axis(axes: Sequence[Axis], store: Store) -> Axis:
    """A row that is updated whole, or else the axis that suits the loads, whose lanes are then stored one by one."""
    rows = [axis for axis in axes if stride_along(store.index, axis) == 1]
    if rows and 2 * hint(rows[0].extent) >= SHORT:
        return rows[0]
    index = max(find(Load, store), key=footprint, default=store).index

    def waste(axis: Axis) -> float:
        return min(pace(index, axis) or SHORT, 2 * SHORT) / min(hint(axis.extent) or 1, TUNING.long_scattered_row)

    return min(reversed(axes), key=waste)


def _upcoming_rows(store: Store, axis: Axis, loops: Sequence[For], columns: Sequence[Axis]) -> list[Load]:
    """The first lines of the rows that a later lookup chooses. A prefetch needs no check, as it may go anywhere."""

    def unchecked(node: Any) -> Any:
        return node.value if isinstance(node, Check) else None

    inner = [loop for loop in loops if loop.axis in columns]
    later = {loop.axis: loop.start for loop in inner} | {axis: minimum(axis + TUNING.lookups_ahead, axis.stop - 1)}
    lines = []
    for row in (x for x in unconditional([store]) if isinstance(x, Load | Store)):
        lookups = find(Lookup, row.index)
        if not lookups or find(Lookup, *(x.value for x in lookups)) or not axes_of(*lookups).isdisjoint(columns):
            continue
        size, first = row.buffer.dtype.itemsize, substitute(rewrite(row.index, unchecked, again=True), later)
        length = max((pace(row.index, loop.axis) * hint(loop.longest) for loop in inner), default=0)
        if pace(row.index, inner[-1].axis) == 1 and length * size >= LINE_BYTES:
            offsets = range(0, int(length), LINE_BYTES // size)[: TUNING.short_run_lines]
            lines += [Load(row.buffer, first + offset) for offset in offsets]
    return lines
