"""Unroll a short axis, and take vectors along the next; neighbours in memory are zipped or unzipped.

for w in 0..128: for j in 0..2: out[2 * w + j] = x[j, w]
    =>  for w in 0..128 by vectors: out[2 * w :] = zip(x[0, w:], x[1, w:])
"""

from collections.abc import Sequence
from dataclasses import replace

from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Span
from torch_backend._schedule.accesses import SHORT, accesses, large, node_count, pace, scattered_by
from torch_backend._schedule.cpu.contiguous import contiguous
from torch_backend._schedule.cpu.rows import Plan
from torch_backend._schedule.cpu.transpose import transpose
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.node import substitute
from torch_backend._target import CpuTarget

_MOST_NODES = 800


def interleave(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan | None:
    if len(spans) < 2 or scattered_by(stores):
        return None
    short = _output_axes(spans, stores) or _input_axes(spans, stores)
    copies = 1
    for span in short:
        copies *= hint(span.longest)
    if not short or copies * node_count(*stores) > _MOST_NODES:
        return None
    for span in short:
        stores = [substitute(store, {span.axis: k}) for store in stores for k in range(hint(span.longest))]
    stores = list(dict.fromkeys(stores))
    rest = [span for span in spans if span not in short]
    plan = transpose(rest, stores, target, threaded)
    if plan is None:
        if any(pace(access.index, rest[-1].axis) > SHORT for access in large(accesses(stores))) and copies > 2:
            return None  # Gathers would cost more than short rows do.
        plan = contiguous(rest, stores, target, threaded)
    return replace(plan, tactic="interleave", reason=f"{copies} neighbouring elements are too few for a vector")


def _is_short(span: Span) -> bool:
    return isinstance(span.longest, int) and span.longest <= SHORT and span == Span.whole(span.axis)


def _output_axes(spans: Sequence[Span], stores: Sequence[Store]) -> list[Span]:
    """The innermost axes, while together they are short and leave a longer one."""
    count, elements = 0, 1
    while (
        count < len(spans) - 1 and _is_short(spans[-1 - count]) and elements * hint(spans[-1 - count].longest) <= SHORT
    ):
        elements *= hint(spans[-1 - count].longest)
        count += 1
    following = spans[-1 - count]
    fills = all(pace(store.index, following.axis) == elements for store in stores if store.buffer.length is None)
    return list(spans[-count:]) if count and fills and hint(following.longest) > elements else []


def _input_axes(spans: Sequence[Span], stores: Sequence[Store]) -> list[Span]:
    """Short axes that lie between the elements that an input's vector takes."""
    strides = [(access, pace(access.index, spans[-1].axis)) for access in large(accesses(stores))]
    return [
        span
        for span in spans[:-1]
        if _is_short(span) and any(0 < pace(access.index, span.axis) < stride <= SHORT for access, stride in strides)
    ]
