"""Prefetch a little way ahead of each access that runs straight through memory.

for i by vectors: out[i] = x[i]    =>    for i by vectors: { prefetch out[i + 512], x[i + 512];  out[i] = x[i] }

A store that misses the first cache holds up all later ones, and the hardware's own prefetch starts over at each page.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Accumulate, Body, Branch, Loop, Nest, Packed, Span, Statement, Vectors
from torch_backend._schedule.accesses import SHORT, footprint, pace, unconditional
from torch_backend._symbolic.index import hint, stride_along
from torch_backend._target import LINE_BYTES, CpuTarget

_MOST_LINES = 12  # For one vector. More would wait for each other.


def looking_ahead(nest: Nest, target: CpuTarget) -> Nest:
    """`nest`, with the `upcoming` places of its statements filled in."""

    def visit(body: Body, around: Sequence[Span]) -> Body:
        return tuple(fill(statement, around) for statement in body)

    def fill(statement: Statement, around: Sequence[Span]) -> Statement:
        match statement:
            case Loop(span, inner):
                return Loop(span, visit(inner, (*around, span)))
            case Branch(condition, then, otherwise):
                return Branch(condition, visit(then, around), visit(otherwise, around))
            case Accumulate():
                return replace(statement, body=visit(statement.body, around))
            case Vectors(Span() as span, _, groups):
                stores, lanes = [store for group in groups for store in group], target.lanes
            case Packed(span, store):
                stores, lanes = [store], target.vector_bytes // store.buffer.dtype.itemsize
            case _:
                return statement
        accesses = (x for x in unconditional(stores) if isinstance(x, Load | Store) and x.buffer.length is None)
        places = [Load(x.buffer, x.index) for x in accesses if x.buffer not in nest.streamed]
        return replace(statement, upcoming=_upcoming(places, (*around, span), lanes, target))

    return replace(nest, body=visit(nest.body, [*map(Span.whole, nest.shared)])) if target.lookahead_bytes else nest


def _upcoming(places: Sequence[Load], spans: Sequence[Span], lanes: int, target: CpuTarget) -> tuple[Load, ...]:
    """One place in each line that a later vector takes. Neighbours share theirs."""
    lines: list[Load] = []
    for place in places:
        stride, size = stride_along(place.index, spans[-1].axis), place.dtype.itemsize
        if not isinstance(stride, int) or not 0 < stride <= SHORT or 4 * stride * footprint(place) < target.l2_bytes:
            continue
        if not (distance := _distance(place, spans, stride, target.lookahead_bytes // size)):
            continue
        line, first = LINE_BYTES // size, place.index + distance
        gaps = (first - other.index for other in lines if other.buffer is place.buffer)
        if not any(isinstance(gap, int) and abs(gap) < line for gap in gaps):
            lines += [Load(place.buffer, first + offset) for offset in range(0, lanes * stride, line)]
    return tuple(lines[:_MOST_LINES])


def _distance(place: Load, spans: Sequence[Span], stride: int, least: int) -> int:
    """How many elements ahead to look, or 0 if the loops jump so soon that nobody would want what lies there."""
    run, distance = stride * hint(spans[-1].longest), least
    for span in reversed(spans[:-1]):
        step = round(pace(place.index, span.axis))
        if step <= 2 * run:
            if 1.25 * run < step <= 8 * least:  # Rows with gaps between them: the same part of a later row.
                distance += -distance % step
            run = max(run, step * hint(span.longest))
        elif hint(span.longest) > SHORT:  # So few are runs of their own.
            break
    return distance if run >= 4 * distance else 0
