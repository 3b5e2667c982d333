"""Tabulate what depends on one axis alone, where other loops would repeat it.

for h: for w: out[h, w] = x[h, source(w)]
    =>  for w: table[w] = source(w);  for h: for w: out[h, w] = x[h, table[w]]
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Apply, Buffer, Cases, Check, Expr, Iota, Load
from torch_backend._ir.kernel import Stage, Store
from torch_backend._ir.nest import Body, Span
from torch_backend._schedule.accesses import cost, is_pure, pace, unconditional
from torch_backend._schedule.cpu.packed import packed
from torch_backend._schedule.cpu.rows import row
from torch_backend._symbolic.index import hint, product
from torch_backend._symbolic.node import find, rewrite
from torch_backend._target import CpuTarget

_LEAST_REUSE = 8
_WORTH = 2  # Instructions.


def tabulated(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget) -> tuple[Body, tuple[Store, ...]]:
    """Statements that fill the tables, and stores that read them. The last span is the vector axis."""
    stage, setup = Stage((), tuple(stores)), ()
    for position, span in enumerate(spans):
        reuse = hint(product(outer.longest for outer in spans[:position]))
        if span is not spans[-1]:  # Merely hoisted, each value would take a whole vector.
            reuse *= min(hint(span.longest), target.lanes)
        elif packed(span, stage.stores):  # A table holds widened values.
            break
        if reuse >= _LEAST_REUSE and hint(span.longest) <= target.table_length:
            stage, fills = _tabulate(stage, span, spans)
            setup += row(span, fills)  # type: ignore[assignment]
    return setup, stage.stores


def _tabulate(stage: Stage, span: Span, spans: Sequence[Span]) -> tuple[Stage, list[Store]]:
    others = {other.axis for other in spans} - {span.axis}
    always = set(unconditional(stage.stores))
    written = {store.buffer for store in stage.stores}
    tables: dict[Expr, Load] = {}

    def from_table(node: Any) -> Load | None:
        if not isinstance(node, Apply | Cases | Check | Load) or span.axis not in node.axes or node.axes & others:
            return None
        loads = find(Load, node)
        if not (node in always or is_pure(node)) or any(load.buffer in written for load in loads):
            return None
        awkward = len(find(Iota, node))
        if span is spans[-1]:  # Along another axis, one element is loaded at a time, whatever the stride.
            awkward += sum(pace(load.index, span.axis) not in (0, 1) for load in loads)
        awkward += sum(load.dtype.itemsize < 4 <= node.dtype.itemsize for load in loads)  # Widening takes time too.
        if cost(node) + _WORTH * awkward < _WORTH:
            return None
        buffer = Buffer(f"table{node.key & 0xFFFFFFFFFFFF:x}", node.dtype, span.longest)
        return tables.setdefault(node, Load(buffer, span.axis - span.start))

    stage = rewrite(stage, from_table)
    return stage, [Store(load.buffer, load.index, value, None) for value, load in tables.items()]
