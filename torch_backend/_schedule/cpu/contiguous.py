"""Vectors along the output's unit stride. It claims anything: awkward accesses become gathers.

Operands that stay put along a row are hoisted out of it (broadcast), and coordinates that depend on one
axis are tabulated (resample).
"""

from collections.abc import Sequence

from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Span
from torch_backend._schedule.accesses import SHORT, accesses, large, pace, scattered_by
from torch_backend._schedule.cpu.rows import Plan, blocked, outgrows_caches, row
from torch_backend._schedule.cpu.tables import tabulated
from torch_backend._symbolic.index import Lookup, hint, product, stride_along
from torch_backend._symbolic.node import axes_of, find, substitute
from torch_backend._target import PAGE_BYTES, CpuTarget

_MOST_ROWS_AHEAD = 6
_MOST_ROWS_IN_A_RUN = 32


def contiguous(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan:
    if not spans:
        return Plan("contiguous", "there is one element", (), (), row(None, stores))
    tactic, reason = _name(spans, stores)
    setup, stores = tabulated(spans, stores, target)
    *loops, span = spans
    few_rows = hint(product(loop.longest for loop in loops)) < 8 * target.cores
    scatters = span.axis in axes_of(*scattered_by(stores))
    if threaded and few_rows and not scatters:
        blocks, span = blocked(span, target.l1_bytes // 8)
        loops += blocks
    scattered = _scattered_rows(spans, stores)
    ahead = min(PAGE_BYTES // (4 * max(hint(span.longest), 1)) + 1, _MOST_ROWS_AHEAD)
    if len(scattered) == 1 and outgrows_caches(stores, target) and not scattered_by(stores):
        loops, ahead = _in_runs(loops, span, scattered[0]) or (loops, ahead)
    soon = [substitute(load, {spans[-2].axis: spans[-2].axis + ahead}) for load in scattered]
    return Plan(tactic, reason, setup, tuple(loops), row(span, stores, soon))


def _scattered_rows(spans: Sequence[Span], stores: Sequence[Store]) -> list[Load]:
    """Short input rows that lie far apart are over before the hardware has learnt to fetch them."""
    if len(spans) < 2 or hint(spans[-2].longest) <= SHORT:  # So few are streams of their own.
        return []
    down, across, length = spans[-2].axis, spans[-1].axis, hint(spans[-1].longest)
    loads = [access for access in large(accesses(stores)) if isinstance(access, Load) and not find(Lookup, access)]
    rows = [load for load in loads if stride_along(load.index, across) == 1]
    return [load for load in rows if length * load.dtype.itemsize < PAGE_BYTES and pace(load.index, down) > 2 * length]


def _in_runs(loops: Sequence[Span], span: Span, load: Load) -> tuple[list[Span], int] | None:
    """Loops that take a page of the rows that follow each other in `load` at a time, and how many runs to prefetch."""
    length = max(hint(span.longest), 1)
    count = min(PAGE_BYTES // (length * load.dtype.itemsize), _MOST_ROWS_IN_A_RUN)
    following = next((loop for loop in loops[:-1] if pace(load.index, loop.axis) == length), None)
    if following is None or count < 2 or load.dtype.itemsize < 4:  # Only streamed stores can afford to jump.
        return None
    blocks, run = blocked(following, count)
    return [*(new for loop in loops for new in (blocks if loop is following else [loop])), run], 1


def _name(spans: Sequence[Span], stores: Sequence[Store]) -> tuple[str, str]:
    if any(lookup.ordered for lookup in find(Lookup, *stores)):
        return "resample", "source coordinates depend on one axis each"
    axes = {span.axis for span in spans}
    if any(axes_of(load.index) and not axes <= axes_of(load.index) for load in find(Load, *stores)):
        return "broadcast", "an operand repeats along an axis of the output"
    return "contiguous", "inputs are read in the output's order"
