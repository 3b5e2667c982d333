"""A scatter that accumulates, or that places single elements.

Each thread has batches or columns of its own, so updates keep their order with no atomics.

for e: for d in 0..64: out[target[e], d] += x[source[e], d]
    =>  parallel for half of d: for e: { prefetch the rows of e + 12;  for d by vectors: out[target[e], d] += ... }
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._ir.expr import Buffer, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import (
    Space,
    Statement,
    allocated,
    assign,
    band,
    block,
    each_loop,
    loops_in,
    nested,
    stores_in,
)
from torch_backend._schedule.accesses import SHORT, footprint, pace, repeating, scattered_by
from torch_backend._schedule.cpu.lookups import ahead, upcoming_rows
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.mark import prefetch
from torch_backend._schedule.primitives.restructure import reorder, split
from torch_backend._schedule.primitives.shorten import ragged_lengths, shorten
from torch_backend._symbolic.index import Axis, Lookup, grouped, hint, stride_along
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import axes_of, find, replace, substitute
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import LINE_BYTES, CpuTarget


class Scattering(NamedTuple):
    across: Axis  # Vectors run along it.
    piece: int  # Indices of the outermost columns that one thread takes, or 0 for all.


def scatter(nest: Statement, target: CpuTarget, threaded: bool) -> Plan | None:
    axes, (store, *_) = [loop.axis for loop in band(nest)[0]], stores_in(nest)
    if not (store.accumulates or axes_of(*scattered_by([store])) & {*axes[-1:]}):
        return None
    if not axes:
        return Plan("scatter", "there is one element", None, nest, ())
    serial, strides = sorted(repeating(axes, [store]), key=str), grouped(store.index)
    own = {axis: hint(strides[axis,]) for axis in axes if axis not in serial}
    chosen = min((hint(strides.get((lookup,), 0)) for lookup in scattered_by([store])), default=0)
    lengths = ragged_lengths([store], serial)
    across = _vector_axis([axis for axis in axes if axis not in axes_of(*lengths.values())], store)
    batches = sorted((axis for axis in own if own[axis] > chosen and axis is not across), key=lambda axis: -own[axis])
    columns = sorted((axis for axis in own if axis not in batches), key=lambda axis: -own[axis])

    piece = 0
    if columns and points(batches) < target.cores:
        line = max(LINE_BYTES // max(own[columns[0]] * store.buffer.dtype.itemsize, 1), 1)
        piece = max(ceil_div(hint(columns[0].extent), target.cores * line), 1) * line
    nest = reorder(nest, [*batches, *(axis for axis in (*serial, *columns) if axis is not across), across])
    nest, pieces = split(nest, columns[0], piece) if piece else (nest, [])
    nest = reorder(nest, [*batches, *pieces, *(axis for axis in (*serial, *columns) if axis is not across), across])
    for axis in lengths:
        nest = shorten(nest, axis)
    reason, numbers = "each thread updates elements of its own", Scattering(across, piece)
    if pieces and columns == [across] and (row := _few_rows(store, serial, piece, target)):
        nest = each_loop(nest, pieces[0], lambda loop: loop.around(_in_local_rows(loop.body, row, across, target)))
        return Plan("scatter", reason, numbers, nest, batches + pieces)
    if serial and own.get(across) == 1:
        nest = _prefetched(nest, serial[-1], columns)
    return Plan("scatter", reason, numbers, vectorize_rows(nest, target, across), batches + pieces)


def _prefetched(nest: Statement, axis: Axis, columns: Sequence[Axis]) -> Statement:
    inner = [loop for loop in loops_in(nest) if loop.axis in columns]
    rows = upcoming_rows(stores_in(nest), ahead(axis), inner)
    return prefetch(nest, axis, [row for row in rows if row.buffer.length is None], level=1)


def _few_rows(store: Store, serial: Sequence[Axis], piece: int, target: CpuTarget) -> Lookup | None:
    """The index that chooses among rows so few that each is updated often, and a thread's piece of all is small."""
    match [atoms for atoms in grouped(store.index) if not axes_of(*atoms).isdisjoint(serial)]:
        case [(Lookup(within=int(count)) as row,)] if row.axes <= {*serial}:
            fits = count * piece * store.buffer.dtype.itemsize <= TUNING.most_local_rows * target.l2_bytes
            return row if fits and points(serial) >= TUNING.least_table_reuse * count else None
    return None


def _in_local_rows(nest: Statement, row: Lookup, across: Axis, target: CpuTarget) -> Statement:
    """Accumulate in a copy of the thread's columns. Side by side, threads would take each other's cache lines."""
    (store,), loops = stores_in(nest), loops_in(nest)
    columns, each = next(loop for loop in loops if loop.axis is across), Axis("row", 0, row.within)
    local = Buffer("rows", store.buffer.dtype, row.within * columns.longest)
    own = Load(local, each * columns.longest + across - columns.start)
    shared = Load(store.buffer, replace(store.index, {row: each}))

    def copy(to: Load, source: Load) -> Statement:
        return vectorize_rows(nested([each, columns], assign([Store(to.buffer, to.index, source, None)])), target)

    nest = replace(nest, {store: Store(local, substitute(own.index, {each: row}), store.value, store.combine)})
    updates = vectorize_rows(_prefetched(nest, loops[-2].axis, [across]), target, across)
    return allocated([local], Space.SCRATCH, block(copy(own, shared), updates, copy(shared, own)))


def _vector_axis(axes: Sequence[Axis], store: Store) -> Axis:
    """A row that is updated whole, or else the axis that suits the loads, whose lanes are then stored one by one."""
    rows = [axis for axis in axes if stride_along(store.index, axis) == 1]
    if rows and 2 * hint(rows[0].extent) >= SHORT:
        return rows[0]
    index = max(find(Load, store), key=footprint, default=store).index

    def waste(axis: Axis) -> float:
        return min(pace(index, axis) or SHORT, 2 * SHORT) / min(hint(axis.extent) or 1, TUNING.long_scattered_row)

    return min(reversed(axes), key=waste)
