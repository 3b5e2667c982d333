"""Stage in a table what depends on one axis alone, where other loops would compute it again and again."""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Apply, Cases, Check, Expr, Iota, Load
from torch_backend._ir.loops import For, Statement, loops_in, stores_in
from torch_backend._schedule.accesses import cost, is_pure, pace, unconditional
from torch_backend._schedule.cpu.packed import stays_packed
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.stage import stage
from torch_backend._symbolic.index import Axis, Div, hint, product
from torch_backend._symbolic.node import find, walk
from torch_backend._target import CpuTarget


def precompute(nest: Statement, axes: Sequence[Axis], target: CpuTarget) -> Statement:
    """`axes` are in the order that their loops will have, and the last is the vector axis."""
    for position, axis in enumerate(axes):
        loops = {loop.axis: loop for loop in loops_in(nest)}
        length, reuse = hint(loops[axis].longest), hint(product(loops[outer].longest for outer in axes[:position]))
        if axis is not axes[-1]:  # Merely hoisted, each value would take a whole vector.
            reuse *= min(length, target.lanes)
        elif stays_packed(loops[axis]):  # A table holds widened values.
            break
        if reuse >= TUNING.least_table_reuse and length <= target.table_length:
            values = _worth_a_table(loops[axis], axes)
            nest = stage(nest, values, "table", [axis], fill=lambda loop: vectorize_rows(loop, target))
    return nest


def _worth_a_table(loop: For, axes: Sequence[Axis]) -> list[Expr]:
    stores, others = stores_in(loop), set(axes) - {loop.axis}
    always, written = set(unconditional(stores)), {store.buffer for store in stores}
    found: list[Expr] = []

    def is_worth(node: Any) -> bool:
        is_quotient = isinstance(node, Iota) and any(loop.axis in div.axes for div in find(Div, node))
        if not (is_quotient or isinstance(node, Apply | Cases | Check | Load)):
            return False
        if loop.axis not in node.axes or node.axes & others:
            return False
        loads = find(Load, node)
        if not (node in always or is_pure(node)) or any(load.buffer in written for load in loads):
            return False
        awkward = len(find(Iota, node))
        if loop.axis is axes[-1]:  # Along another axis, one element is loaded at a time, whatever the stride.
            awkward += sum(pace(load.index, loop.axis) not in (0, 1) for load in loads)
        awkward += sum(load.dtype.itemsize < 4 <= node.dtype.itemsize for load in loads)  # Widening takes time too.
        return bool(awkward) or cost(node) >= TUNING.least_table_cost

    def below(node: Any) -> Sequence[Any]:
        if is_worth(node):
            found.append(node)
            return ()
        return node.children

    list(walk(stores, below))
    return found
