"""Prefetch a little way ahead of each access that runs straight through memory.

for i by vectors: out[i] = x[i]    =>    for i by vectors: { prefetch out[i + 512], x[i + 512];  out[i] = x[i] }

A store that misses the first cache holds up all later ones, and the hardware's own prefetch starts over at each page.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Kind, Statement, loops_in, map_children, stores_in
from torch_backend._schedule.accesses import SHORT, footprint, pace, unconditional
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.mark import prefetch
from torch_backend._symbolic.index import hint, stride_along
from torch_backend._target import LINE_BYTES, PAGE_BYTES, CpuTarget


def prefetch_ahead(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    def visit(nest: Statement, around: Sequence[For]) -> Statement:
        if not isinstance(nest, For):
            return map_children(nest, lambda statement: visit(statement, around))
        if nest.kind is not Kind.VECTOR:
            return nest.around(visit(nest.body, (*around, nest)))
        if loops_in(nest.body):  # A register tile prefetches for itself.
            return nest
        accesses = (x for x in unconditional(stores_in(nest)) if isinstance(x, Load | Store))
        places = [
            Load(x.buffer, x.index) for x in accesses if x.buffer.length is None and x.buffer not in variant.streamed
        ]
        return prefetch(nest, nest.axis, _upcoming(places, (*around, nest), target), level=1)

    lookahead = chosen("lookahead", target.lookahead_bytes, [0, PAGE_BYTES // 8, PAGE_BYTES // 2])
    target = replace(target, lookahead_bytes=lookahead)
    yield replace(variant, nest=visit(variant.nest, ())) if target.lookahead_bytes else variant


def _upcoming(places: Sequence[Load], loops: Sequence[For], target: CpuTarget) -> list[Load]:
    """One element in each cache line that a later vector will access. Adjacent accesses share their lines."""
    lines: list[Load] = []
    for place in places:
        stride, size = stride_along(place.index, loops[-1].axis), place.dtype.itemsize
        if not isinstance(stride, int) or not 0 < stride <= SHORT:
            continue
        if stride * footprint(place) < TUNING.least_prefetched_share * target.l2_bytes:
            continue
        if not (distance := _distance(place, loops, stride, target.lookahead_bytes // size)):
            continue
        line, first = LINE_BYTES // size, place.index + distance
        gaps = (first - other.index for other in lines if other.buffer is place.buffer)
        if not any(isinstance(gap, int) and abs(gap) < line for gap in gaps):
            lines += [Load(place.buffer, first + offset) for offset in range(0, loops[-1].lanes * stride, line)]
    return lines[: TUNING.most_prefetched_lines]


def _distance(place: Load, loops: Sequence[For], stride: int, least: int) -> int:
    """The prefetch distance in elements, or 0 if the contiguous run ends too soon for a prefetch to be used."""
    run, distance = stride * hint(loops[-1].longest), least
    for loop in reversed(loops[:-1]):
        step = round(pace(place.index, loop.axis))
        if step <= 2 * run:
            if TUNING.gapped_step * run < step <= TUNING.longest_gapped_step * least:
                distance += -distance % step  # The same part of a later row.
            run = max(run, step * hint(loop.longest))
        elif hint(loop.longest) > SHORT:  # The hardware follows a few rows as separate streams.
            break
    return distance if run >= TUNING.least_prefetched_run * distance else 0
