"""When each tensor of a program is allocated and dropped, and which dead one's memory it reuses."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, Memory, Opaque, buffers_in, leaves, touched
from torch_backend._symbolic.index import product
from torch_backend._symbolic.layout import is_dense


@dataclass(frozen=True)
class Lifetimes:
    """The first step that touches each buffer, and the last that needs each variable. The outputs count as a step."""

    first: Mapping[Buffer, int]
    last: Mapping[str, int]


@dataclass(frozen=True)
class MemoryPlan:
    """By segment: the buffers to allocate before it, and the variables to drop after it.

    `reuses` has the released tensor whose memory a buffer takes. If the graph `may_recycle`, its arenas and its
    `recycled` outputs may take an earlier run's memory.
    """

    allocated: Mapping[int, Sequence[Buffer]]
    released: Mapping[int, Sequence[str]]
    reuses: Mapping[Buffer, Memory]
    may_recycle: bool
    recycled: Collection[Buffer]


def find_lifetimes(graph: FusedGraph) -> Lifetimes:
    first: dict[Buffer, int] = {}
    last: dict[str, int] = {}
    uses = [(touched(step), step.inputs if isinstance(step, EagerCall) else ()) for step in graph.steps]
    for number, (buffers, values) in enumerate([*uses, (buffers_in(graph.outputs), leaves(graph.outputs))]):
        for buffer in buffers:
            first.setdefault(buffer, number)
            last[buffer.name] = number
        last |= {value.name: number for value in values if isinstance(value, Opaque)}
    return Lifetimes(first, last)


def plan_memory(graph: FusedGraph, lives: Lifetimes, segments: Sequence[range], placed: Collection[str]) -> MemoryPlan:
    """For the tensors, which are the buffers that are not `placed` in an arena.

    A released one is offered to the very next allocations only: holding it longer would raise the peak.
    """
    end, constants = len(segments), graph.signature.constants
    segment_of = [*(number for number, steps in enumerate(segments) for _ in steps), end]
    first = {buffer: segment_of[step] for buffer, step in lives.first.items() if buffer.name not in placed}
    last = {name: segment_of[step] for name, step in lives.last.items() if name not in placed}
    calls = [step for step in graph.steps if isinstance(step, EagerCall)]
    given = {*graph.signature.inputs, *constants}
    foreign = {buffer for buffer in first if buffer.name in given}
    foreign |= {memory.buffer for call in calls if not call.into for _, memory in call.results}
    shared = {buffer for call in calls if call.may_alias for buffer in touched(call)}

    allocated, released, reuses = defaultdict(list), defaultdict(list), {}
    for buffer, number in first.items():
        if buffer not in foreign:
            allocated[number].append(buffer)
    for name, number in last.items():
        if number < end and name not in constants:
            released[number].append(name)
    ours = {b.name: graph.memory[b] for b in first if b not in foreign and b not in shared}
    for number, buffers in allocated.items():
        for buffer in buffers:
            spare = (ours[name] for name in released.get(number - 1, ()) if name in ours)
            previous = next((memory for memory in spare if _can_hold(memory, graph.memory[buffer])), None)
            if previous is not None:
                reuses[buffer] = previous
                released[number - 1].remove(previous.buffer.name)
    # Memory waiting for an output would add to the peak of whatever eager calls come before it.
    may_recycle = all(call.pure for call in calls)
    outputs = buffers_in(graph.outputs) if may_recycle else []
    recycled = {b for b in outputs if is_dense(graph.memory[b].shape, graph.memory[b].strides)}
    return MemoryPlan(allocated, released, reuses, may_recycle, recycled)


def _can_hold(old: Memory, new: Memory) -> bool:
    alike = (old.buffer.dtype, old.device, product(old.shape)) == (new.buffer.dtype, new.device, product(new.shape))
    return alike and is_dense(old.shape, old.strides) and is_dense(new.shape, new.strides)
