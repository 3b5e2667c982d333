"""Vectors along the output's unit stride. It claims anything: awkward accesses become gathers.

Operands that stay put along a row are hoisted out of it (broadcast), and coordinates that depend on one
axis are tabulated (resample).
"""

from collections.abc import Sequence

from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Span
from torch_backend._schedule.accesses import accesses, large, pace, scattered_by
from torch_backend._schedule.cpu.rows import Plan, blocked, row
from torch_backend._schedule.cpu.tables import tabulated
from torch_backend._symbolic.index import Lookup, hint, product, stride_along
from torch_backend._symbolic.node import axes_of, find, substitute
from torch_backend._target import CpuTarget

_PAGE = 4096
_MOST_ROWS_AHEAD = 6
_BLOCK = 4096  # Elements of a long row that make one task.


def contiguous(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan:
    if not spans:
        return Plan("contiguous", "there is one element", (), (), row(None, stores))
    tactic, reason = _name(spans, stores)
    setup, stores = tabulated(spans, stores, target)
    *loops, span = spans
    few_rows = hint(product(loop.longest for loop in loops)) < 8 * target.cores
    scatters = span.axis in axes_of(*scattered_by(stores))
    if threaded and few_rows and not scatters:
        blocks, span = blocked(span, _BLOCK)
        loops += blocks
    return Plan(tactic, reason, setup, tuple(loops), row(span, stores, _next_rows(spans, stores)), may_stream=True)


def _next_rows(spans: Sequence[Span], stores: Sequence[Store]) -> list[Load]:
    """Short input rows that lie far apart are over before the hardware has learnt to fetch them."""
    if len(spans) < 2:
        return []
    down, across, length = spans[-2].axis, spans[-1].axis, max(hint(spans[-1].longest), 1)
    ahead = {down: down + min(_PAGE // (4 * length) + 1, _MOST_ROWS_AHEAD)}
    loads = [access for access in large(accesses(stores)) if isinstance(access, Load) and not find(Lookup, access)]
    rows = [load for load in loads if stride_along(load.index, across) == 1 and length * load.dtype.itemsize < _PAGE]
    return [substitute(load, ahead) for load in rows if pace(load.index, down) > 2 * length]


def _name(spans: Sequence[Span], stores: Sequence[Store]) -> tuple[str, str]:
    if any(lookup.ordered for lookup in find(Lookup, *stores)):
        return "resample", "source coordinates depend on one axis each"
    axes = {span.axis for span in spans}
    if any(axes_of(load.index) and not axes <= axes_of(load.index) for load in find(Load, *stores)):
        return "broadcast", "an operand repeats along an axis of the output"
    return "contiguous", "inputs are read in the output's order"
