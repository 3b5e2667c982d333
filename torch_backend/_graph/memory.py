"""When each tensor of a program is allocated and dropped, and which dead one's memory it reuses."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, KernelRun, Memory, Opaque, buffers_in, leaves, touched
from torch_backend._symbolic.index import product
from torch_backend._symbolic.layout import is_dense


@dataclass(frozen=True)
class Lifetimes:
    """By step: the buffers to allocate before it, and the variables to drop after it.

    `reuses` has the released tensor whose memory a buffer takes. `recycled` outputs may take an earlier run's.
    """

    allocated: Mapping[int, Sequence[Buffer]]
    released: Mapping[int, Sequence[str]]
    reuses: Mapping[Buffer, Memory]
    recycled: Collection[Buffer]


def plan_memory(graph: FusedGraph) -> Lifetimes:
    """A released buffer is offered to the very next allocations only: holding it longer would raise the peak."""
    end, constants = len(graph.steps), graph.signature.constants
    given = {*graph.signature.inputs, *constants}
    first: dict[Buffer, int] = {}
    last: dict[str, int] = {}
    foreign, shared = {buffer for buffer in graph.memory if buffer.name in given}, set()
    for number, step in enumerate(graph.steps):
        for buffer in touched(step):
            first.setdefault(buffer, number)
            last[buffer.name] = number
        if isinstance(step, EagerCall):
            last |= {leaf.name: number for leaf in step.inputs if isinstance(leaf, Opaque)}
            foreign |= set() if step.into else {memory.buffer for _, memory in step.results}
            shared |= set(touched(step)) if step.may_alias else set()
    for buffer in buffers_in(graph.outputs):
        first.setdefault(buffer, end)
        last[buffer.name] = end
    last |= {leaf.name: end for leaf in leaves(graph.outputs) if isinstance(leaf, Opaque)}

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
    calls = any(isinstance(step, EagerCall) and not step.pure for step in graph.steps)
    outputs = [] if calls else buffers_in(graph.outputs)
    recycled = {b for b in outputs if is_dense(graph.memory[b].shape, graph.memory[b].strides)}
    recycled |= {step.arena for step in graph.steps if isinstance(step, KernelRun) and step.arena and not calls}
    return Lifetimes(dict(allocated), {number: names for number, names in released.items() if names}, reuses, recycled)


def _can_hold(old: Memory, new: Memory) -> bool:
    alike = (old.buffer.dtype, old.device, product(old.shape)) == (new.buffer.dtype, new.device, product(new.shape))
    return alike and is_dense(old.shape, old.strides) and is_dense(new.shape, new.strides)
