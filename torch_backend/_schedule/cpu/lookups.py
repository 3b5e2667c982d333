"""What to prefetch where indices from data choose rows, which the hardware cannot foresee."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_backend._ir.expr import Check, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For
from torch_backend._schedule.accesses import pace, unconditional
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Ix, Lookup, hint
from torch_backend._symbolic.node import axes_of, find, rewrite, substitute
from torch_backend._symbolic.ranges import minimum
from torch_backend._target import LINE_BYTES


def ahead(axis: Axis, steps: int = TUNING.lookups_ahead) -> dict[Axis, Ix]:
    return {axis: minimum(axis + steps, axis.stop - 1)}


def upcoming_rows(stores: Sequence[Store], later: Mapping[Axis, Ix], columns: Sequence[For]) -> list[Load]:
    """The first lines of the rows chosen at `later` indices. A prefetch needs no check, as it may go anywhere."""

    def unchecked(node: Any) -> Any:
        return node.value if isinstance(node, Check) else None

    starts = {loop.axis: loop.start for loop in columns}
    lines = []
    for row in (x for x in unconditional(stores) if isinstance(x, Load | Store)):
        lookups = find(Lookup, row.index)
        if not lookups or not axes_of(*lookups).isdisjoint(starts) or _loads_at_a_checked_index(row.index):
            continue
        size, first = (
            row.buffer.dtype.itemsize,
            substitute(rewrite(row.index, unchecked, again=True), {**starts, **later}),
        )
        length = max((pace(row.index, loop.axis) * hint(loop.longest) for loop in columns), default=0)
        if pace(row.index, columns[-1].axis) == 1 and length * size >= LINE_BYTES:
            offsets = range(0, int(length), LINE_BYTES // size)[: TUNING.short_run_lines]
            lines += [Load(row.buffer, first + offset) for offset in offsets]
    return lines


def _loads_at_a_checked_index(index: Ix) -> bool:
    """Such a load is real, and so cannot do without its check."""
    return bool(find(Check, *(load.index for load in find(Load, index))))
