"""Join short rows that follow each other in memory, so that vectors are full and aligned. Operands become tables.

for c: for w in 0..49: out[49 * c + w] = x[49 * c + w] * gate[c] + bias[w]
    =>  for j in 0..784: { row[j] = j // 49;  biases[j] = bias[j % 49] }
        for c by 16: for j in 0..784: out[49 * c + j] = x[49 * c + j] * permute(gate[c:], row[j]) + biases[j]
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_backend._ir.expr import Apply, Buffer, Expr, Load, iota
from torch_backend._ir.kernel import Stage, Store
from torch_backend._ir.nest import Loop, Span
from torch_backend._schedule.cpu.packed import packed
from torch_backend._schedule.cpu.rows import Plan, blocked, row
from torch_backend._symbolic.index import Axis, Ix, Lookup, hint, stride_along
from torch_backend._symbolic.node import find, rewrite, substitute, walk
from torch_backend._target import CpuTarget

_LEAST_IDLE = 0.25  # Unused lanes for each one in use.
_LEAST_BLOCKS = 16  # To repay filling the tables.


def long_rows(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan | None:
    if len(spans) < 2 or not _worth_joining(spans[-2], spans[-1], stores, target):
        return None
    *loops, down, across = spans
    length, count = hint(across.longest), target.lanes
    operands = _operands(stores, down.axis, across.axis, length)
    if operands is None:
        return None
    of_rows = [x for x in operands if down.axis in x.axes]
    of_columns = [x for x in operands if across.axis in x.axes]
    if any(x.axes != {across.axis} for x in of_columns) or (len(of_columns) + 1) * count * length > target.table_length:
        return None
    if any(x.dtype.itemsize == 8 or count < 8 for x in of_rows):  # Which no permute can spread.
        return None

    blocks, rows = blocked(down, count)
    joined, line = Axis(f"{across.axis.name}j", 0, count * length), Axis(f"{down.axis.name}j", 0, count)
    row_of = Load(Buffer("row_of", torch.int32, joined.stop), joined)
    tables = {x: Load(Buffer(f"column{n}", x.dtype, joined.stop), joined) for n, x in enumerate(of_columns)}
    fills = [Store(table.buffer, line * length + across.axis, x, None) for x, table in tables.items()]
    fills += [Store(row_of.buffer, line * length + across.axis, iota(line, torch.int32), None)] * bool(of_rows)
    tables |= {x: Load(Buffer(f"row{n}", x.dtype, count), Lookup(row_of, count, True)) for n, x in enumerate(of_rows)}
    refills = [Store(tables[x].buffer, down.axis - rows.start, x, None) for x in of_rows]

    stage = substitute(rewrite(Stage((), tuple(stores)), tables.get), {down.axis: rows.start, across.axis: joined})
    span = Span(joined, 0, (rows.stop - rows.start) * length, joined.stop)
    body = row(rows, refills) + row(span, stage.stores)
    setup = (Loop(Span.whole(line), row(across, fills)),)
    return Plan("broadcast", f"rows of {length} are joined, to fill vectors", setup, (*loops, *blocks), body)


def _worth_joining(down: Span, across: Span, stores: Sequence[Store], target: CpuTarget) -> bool:
    if not isinstance(across.longest, int) or across != Span.whole(across.axis):
        return False
    if -across.longest % target.lanes < _LEAST_IDLE * across.longest:
        return False
    return hint(down.longest) >= _LEAST_BLOCKS * target.lanes and not packed(across, stores)


def _operands(stores: Sequence[Store], down: Axis, across: Axis, length: int) -> list[Expr] | None:
    """The values that move with only one of the two axes, provided that all else runs straight through memory."""

    def is_straight(index: Ix) -> bool:
        return (stride_along(index, down), stride_along(index, across)) == (length, 1) and not find(Lookup, index)

    def has_both(x: Expr) -> bool:
        return down in x.axes and across in x.axes

    values = [store.value for store in stores]
    nodes = list(walk(values, lambda x: x.args if isinstance(x, Apply) and has_both(x) else ()))
    accesses: list[Any] = [*stores, *(x for x in nodes if has_both(x) and not isinstance(x, Apply))]
    if not all(isinstance(access, Load | Store) and is_straight(access.index) for access in accesses):
        return None
    return [x for x in nodes if not has_both(x) and not x.axes.isdisjoint((down, across))]
