"""Join consecutive kernels into runs, each of which is one native call. What never leaves a run lies in its arena.

allocate t;  launch;  allocate out;  launch;  release t    =>    allocate arena, out;  run with t at arena + 0
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, KernelRun, Memory, buffers_in, touched
from torch_backend._symbolic.index import Extent, hint, product
from torch_backend._symbolic.layout import is_dense
from torch_backend._symbolic.ranges import ceil_divide, maximum
from torch_backend._target import LINE_BYTES


def join_launches(graph: FusedGraph) -> FusedGraph:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(graph.steps):
        for buffer in touched(step):
            first.setdefault(buffer, number)
            last[buffer] = number
    calls = [step for step in graph.steps if isinstance(step, EagerCall)]
    given = {*graph.signature.inputs, *graph.signature.constants}
    given |= {memory.buffer.name for call in calls if isinstance(call.target, FusedGraph) for _, memory in call.results}
    made = {buffer for buffer in first if buffer.name not in given}
    seen = made & {*(buffer for call in calls for buffer in touched(call)), *buffers_in(graph.outputs)}
    own = {b for b in made - seen if is_dense(graph.memory[b].shape, graph.memory[b].strides)}

    steps: list[FusedKernel | EagerCall | KernelRun] = []
    memory = dict(graph.memory)
    for numbers in _runs(graph, seen, first, last):
        kernels = [step for number in numbers if isinstance(step := graph.steps[number], FusedKernel)]
        if len(kernels) < 2:
            steps += [graph.steps[number] for number in numbers]
            continue
        buffers = dict.fromkeys(buffer for kernel in kernels for buffer in touched(kernel))
        lives = {
            b: (first[b], last[b]) for b in buffers if b in own and numbers[0] <= first[b] and last[b] <= numbers[-1]
        }
        offsets, size = _place(lives, {buffer: _bytes(memory[buffer]) for buffer in lives})
        arena = Buffer(f"arena{numbers[0]}", torch.uint8, None) if lives else None
        if arena:
            memory[arena] = Memory(arena, (size,), (1,), kernels[0].device)
        steps.append(KernelRun(kernels, arena, offsets))
    return replace(graph, steps=steps, memory=memory)  # type: ignore[arg-type]


def _bytes(memory: Memory) -> Extent:
    return ceil_divide(product(memory.shape) * memory.buffer.dtype.itemsize, LINE_BYTES) * LINE_BYTES


def _runs(
    graph: FusedGraph, seen: Collection[Buffer], first: Mapping[Buffer, int], last: Mapping[Buffer, int]
) -> Iterator[list[int]]:
    """A run holds its tensors from start to end. So it ends where a large one that Python sees comes or goes."""
    run: list[int] = []
    for number, step in enumerate(graph.steps):
        if not isinstance(step, FusedKernel) or getattr(step.target, "emulated", False):
            yield from (run, [number])
            run = []
            continue
        large = [b for b in touched(step) if b in seen and hint(_bytes(graph.memory[b])) >= FUSION.held_bytes]
        moves = bool(run) and step.device != getattr(graph.steps[run[0]], "device", None)
        if moves or len(run) == FUSION.most_launches or any(first[buffer] == number for buffer in large):
            yield run
            run = []
        run.append(number)
        if any(last[buffer] == number for buffer in large):
            yield run
            run = []
    yield run


def _place(
    lives: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Buffer, Extent]
) -> tuple[dict[Buffer, Extent], Extent]:
    """Each buffer's offset, and the arena's size. Traced sizes choose the order, and the offsets hold for any."""

    def overlapping(buffer: Buffer, others: Collection[Buffer]) -> Sequence[Buffer]:
        return [b for b in others if lives[b][0] <= lives[buffer][1] and lives[buffer][0] <= lives[b][1]]

    traced: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -hint(sizes[buffer])):  # The first gap that fits.
        start = 0
        for other in sorted(overlapping(buffer, traced), key=traced.__getitem__):
            if start + hint(sizes[buffer]) > traced[other]:
                start = max(start, traced[other] + hint(sizes[other]))
        traced[buffer] = start

    def top(buffers: Collection[Buffer]) -> Extent:
        ends = sorted(dict.fromkeys(offsets[b] + sizes[b] for b in buffers), key=lambda end: -hint(end))
        return functools.reduce(maximum, itertools.chain(ends, [0] * (not ends)))

    offsets: dict[Buffer, Extent] = {}
    for buffer in sorted(lives, key=traced.__getitem__):
        offsets[buffer] = top(overlapping(buffer, offsets))
    return offsets, top(offsets)
