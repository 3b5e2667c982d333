"""Join consecutive kernels into runs, each of which is one native call. What never leaves a run lies in its arena.

allocate t;  launch;  allocate out;  launch;  release t    =>    allocate arena, out;  run with t at arena + 0
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch_backend._graph.memory import Lifetimes
from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, Memory, buffers_in, touched
from torch_backend._symbolic.index import Extent, hint, product
from torch_backend._symbolic.layout import is_dense
from torch_backend._symbolic.ranges import ceil_divide, maximum
from torch_backend._target import LINE_BYTES, CudaTarget


@dataclass(frozen=True)
class Segment:
    """Steps that run as one: kernels, lookups of frozen weights, or one call. `offsets` are bytes into its arena."""

    steps: range
    offsets: Mapping[Buffer, Extent] = field(default_factory=dict)
    arena_bytes: Extent = 0


def is_lookup(step: FusedKernel | EagerCall) -> bool:
    return isinstance(step, EagerCall) and isinstance(step.target, FusedGraph)


def is_emulated(kernel: FusedKernel) -> bool:
    return isinstance(kernel.target, CudaTarget) and kernel.target.emulated


def segments(graph: FusedGraph, lives: Lifetimes) -> Iterator[Segment]:
    calls = [step for step in graph.steps if isinstance(step, EagerCall)]
    given = {*graph.signature.inputs, *graph.signature.constants}
    given |= {memory.buffer.name for call in calls if is_lookup(call) for _, memory in call.results}
    made = {buffer for buffer in lives.first if buffer.name not in given}
    seen = made & {*(buffer for call in calls for buffer in touched(call)), *buffers_in(graph.outputs)}
    own = {b for b in made - seen if is_dense(graph.memory[b].shape, graph.memory[b].strides)}
    large = {buffer for buffer in seen if hint(_bytes(graph.memory[buffer])) >= FUSION.held_bytes}

    for start, stop in itertools.pairwise([*_starts(graph, lives, own, large), len(graph.steps)]):
        buffers = dict.fromkeys(b for step in graph.steps[start:stop] for b in touched(step) if b in own)
        inside = [b for b in buffers if stop - start > 1 and start <= lives.first[b] and lives.last[b.name] < stop]
        yield Segment(range(start, stop), *_place({b: _bytes(graph.memory[b]) for b in inside}, lives))


def _bytes(memory: Memory) -> Extent:
    return ceil_divide(product(memory.shape) * memory.buffer.dtype.itemsize, LINE_BYTES) * LINE_BYTES


def _starts(graph: FusedGraph, lives: Lifetimes, own: Collection[Buffer], large: Collection[Buffer]) -> Iterator[int]:
    """A run holds its tensors from start to end. So it ends where a `large` one that Python sees comes or goes."""
    live: set[Buffer] = set()
    is_open = False
    for number, step in enumerate(graph.steps):
        born = {buffer for buffer in touched(step) if lives.first[buffer] == number}
        dying = {buffer for buffer in touched(step) if lives.last[buffer.name] == number}
        if not (is_open and _can_join(graph.steps[number - 1], step)) or any(buffer in large for buffer in born):
            live.clear()
            yield number
        live = (live | {buffer for buffer in born if buffer in own}) - dying
        is_open = len(live) < FUSION.most_live and not any(buffer in large for buffer in dying)


def _can_join(before: FusedKernel | EagerCall, step: FusedKernel | EagerCall) -> bool:
    if isinstance(before, FusedKernel) and isinstance(step, FusedKernel):
        return before.device == step.device and not is_emulated(step)
    return is_lookup(before) and is_lookup(step)


def _place(sizes: Mapping[Buffer, Extent], lives: Lifetimes) -> tuple[dict[Buffer, Extent], Extent]:
    """Each buffer's offset, and the arena's size. Traced sizes choose the order, and the offsets hold for any."""
    neighbours: dict[Buffer, list[Buffer]] = {}
    live: list[Buffer] = []
    for buffer in sorted(sizes, key=lives.first.__getitem__):
        live = [other for other in live if lives.last[other.name] >= lives.first[buffer]]
        neighbours[buffer] = [*live]
        for other in live:
            neighbours[other].append(buffer)
        live.append(buffer)

    def overlapping(buffer: Buffer, others: Collection[Buffer]) -> list[Buffer]:
        return [other for other in neighbours[buffer] if other in others]

    traced: dict[Buffer, int] = {}
    for buffer in sorted(sizes, key=lambda buffer: -hint(sizes[buffer])):  # The first gap that fits.
        start = 0
        for other in sorted(overlapping(buffer, traced), key=traced.__getitem__):
            if start + hint(sizes[buffer]) > traced[other]:
                start = max(start, traced[other] + hint(sizes[other]))
        traced[buffer] = start

    def top(buffers: Collection[Buffer]) -> Extent:
        ends = sorted(dict.fromkeys(offsets[b] + sizes[b] for b in buffers), key=lambda end: -hint(end))
        return functools.reduce(maximum, ends or [0])

    offsets: dict[Buffer, Extent] = {}
    for buffer in sorted(sizes, key=traced.__getitem__):
        offsets[buffer] = top(overlapping(buffer, offsets))
    return offsets, top(offsets)
