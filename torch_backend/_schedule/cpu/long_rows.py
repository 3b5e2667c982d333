"""Join short rows that follow each other in memory, so that vectors are full and aligned. Operands become tables.

for c: for w in 0..49: out[49 * c + w] = x[49 * c + w] * gate[c] + bias[w]
    =>  for j in 0..784: { row[j] = j // 49;  biases[j] = bias[j % 49] }
        for c by 16: for j in 0..784: out[49 * c + j] = x[49 * c + j] * permute(gate[c:], row[j]) + biases[j]
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Apply, Expr, Load, iota
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Statement, band, loops_in, stores_in
from torch_backend._schedule.cpu.packed import stays_packed
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.restructure import merge, split
from torch_backend._schedule.primitives.stage import stage
from torch_backend._symbolic.index import Axis, Ix, Lookup, hint, stride_along
from torch_backend._symbolic.node import find, replace, walk
from torch_backend._target import CpuTarget


class Joining(NamedTuple):
    rows: int
    length: int


def long_rows(nest: Statement, target: CpuTarget, threaded: bool) -> Plan | None:
    loops = band(nest)[0]
    if len(loops) < 2 or not _worth_joining(loops[-2], loops[-1], target):
        return None
    *outer, down, across = (loop.axis for loop in loops)
    count, length = numbers = Joining(target.lanes, hint(across.extent))
    operands = _operands(stores_in(nest), down, across, length)
    if operands is None:
        return None
    of_rows, of_columns = ([x for x in operands if axis in x.axes] for axis in (down, across))
    if any(x.axes != {across} for x in of_columns) or (len(of_columns) + 1) * count * length > target.table_length:
        return None
    if any(x.dtype.itemsize == 8 or count < 8 for x in of_rows):  # No single permute spreads these over their rows.
        return None
    if not chosen("joined rows", True, [False]):
        return None

    fill = functools.partial(vectorize_rows, target=target)
    nest, blocks = split(nest, down, count)
    rows = next(loop.longest for loop in loops_in(nest) if loop.axis is down)  # As long as the table of `of_rows`.
    nest = stage(nest, of_columns, "column", [down, across], fill=fill)
    nest = stage(nest, of_rows, "row", [down], at=down, fill=fill)
    nest, joined = merge(nest, down, across)
    if of_rows:
        row_of = iota(joined // length, torch.int32)
        nest = stage(
            replace(nest, {joined // length: Lookup(row_of, rows, True)}), [row_of], "source_row", [joined], fill=fill
        )
    reason = f"rows of {length} are joined, to fill vectors"
    return Plan("broadcast", reason, numbers, vectorize_rows(nest, target, joined), [*outer, *blocks])


def _worth_joining(down: For, across: For, target: CpuTarget) -> bool:
    if not isinstance(across.longest, int) or not across.is_whole:
        return False
    if -across.longest % target.lanes < TUNING.least_idle_lanes * across.longest:
        return False
    return hint(down.longest) >= TUNING.least_joined_blocks * target.lanes and not stays_packed(across)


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
