"""Update a mutated input in its own memory, rather than through a copy of it.

new = cache;  new[position] = key;  attention(new);  cache = new
    =>  cache[position] = key;  attention(cache)

This happens only if nothing reads the old contents once the first write has begun, except that very
write at the element that it replaces.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace as changed
from typing import Any

from torch_backend._ir.expr import Buffer, Cases, Load, Reduce
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, Memory, Operand, buffers_in, touched
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._ir.view import View
from torch_backend._symbolic.index import Axis, is_fixed, product, stride_along
from torch_backend._symbolic.layout import is_dense, linear_form
from torch_backend._symbolic.node import find, replace, substitute
from torch_backend._symbolic.ranges import maximum, minimum


def in_place(graph: FusedGraph, write_backs: Sequence[View]) -> FusedGraph:
    steps, ends, inputs = dict(enumerate(graph.steps)), set(write_backs), set(graph.signature.inputs)
    calls = [step for step in graph.steps if isinstance(step, EagerCall)]
    aliased = {buffer for call in calls if call.may_alias for buffer in buffers_in(call.inputs)}
    pinned = aliased | set(buffers_in(graph.outputs))
    users: dict[Buffer, set[int]] = defaultdict(set)
    for number, step in steps.items():
        for buffer in touched(step):
            users[buffer].add(number)

    def using(buffer: Buffer) -> dict[int, FusedKernel | EagerCall]:
        return {n: steps[n] for n in sorted(users[buffer]) if n in steps and buffer in touched(steps[n])}

    kernels = (step for step in graph.steps if isinstance(step, FusedKernel))
    for target in [memory for kernel in kernels for view, memory in kernel.stored.items() if view in ends]:
        if target.buffer in aliased or target.buffer.name not in inputs:  # It has a second name.
            continue
        while found := _plain_copy(using(target.buffer), target):  # What is left may be a copy again.
            last, source = found
            first = min(moving := using(source))
            if source in pinned or graph.memory[source].shape != target.shape:
                break
            is_read_later = any(first < number < last for number in using(target.buffer))
            if first == last or is_read_later or not _is_safe(steps[first], source, target.buffer):
                break
            for number, step in moving.items():
                del steps[number]
                if number != last and (moved := _moved(step, source, target)):
                    steps[number] = moved
            users[target.buffer] |= moving.keys()
        pinned.add(target.buffer)  # Another input may now be copied from it.
    return changed(graph, steps=[steps[number] for number in sorted(steps)])


def _plain_copy(steps: Mapping[int, FusedKernel | EagerCall], target: Memory) -> tuple[int, Buffer] | None:
    """The step and its source, if the only write to `target` copies all of it from memory of the same layout."""
    match [(n, x.kernel) for n, x in steps.items() if isinstance(x, FusedKernel) and target in x.stored.values()]:
        case [(n, Kernel(stores=[Store(_, index, Load() as load, None)]) as kernel)] if load.index == index:
            count = product(axis.extent for axis in kernel.outer)
            return (n, load.buffer) if linear_form(index, kernel.outer) and count == product(target.shape) else None
    return None


def _is_safe(first: FusedKernel | EagerCall, new: Buffer, old: Buffer) -> bool:
    if not isinstance(first, FusedKernel):
        return False
    kernel = first.kernel
    stores = [store for store in kernel.stores if store.buffer is new]
    loads = [load for load in kernel.loads if load.buffer is old]
    if len(stores) != 1 or not loads:
        return len(stores) == 1
    form = linear_form(stores[0].index, kernel.outer)
    once = form is not None and is_dense([axis.extent for axis in kernel.outer], form[0])
    simple = len(kernel.stores) == 1 or not find(Reduce, kernel)  # Stages would order one store before another's load.
    return once and simple and all(load.index == stores[0].index for load in loads)


def _moved(step: FusedKernel | EagerCall, buffer: Buffer, target: Memory) -> FusedKernel | EagerCall | None:
    def swapped(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return type(arg)(map(swapped, arg))
        return Operand(target, arg.geometry) if isinstance(arg, Operand) and arg.memory.buffer is buffer else arg

    if isinstance(step, EagerCall):
        return changed(step, args=swapped(step.args), kwargs={key: swapped(arg) for key, arg in step.kwargs.items()})
    kernel = replace(step.kernel, {buffer: target.buffer})
    kernel = kernel if kernel.stores[0].accumulates else _trimmed(kernel)
    stored = {view: target if memory.buffer is buffer else memory for view, memory in step.stored.items()}
    return changed(step, kernel=kernel, stored=stored) if kernel.stores else None


def _trimmed(kernel: Kernel) -> Kernel:
    """Leave out the elements that would be stored unchanged."""
    axes = kernel.outer
    stores = [store for store in kernel.stores if store.value is not Load(store.buffer, store.index)]
    while len(stores) == 1 and isinstance(value := stores[0].value, Cases) and len(value.condition.axes) == 1:
        (axis,), same = value.condition.axes, Load(stores[0].buffer, stores[0].index)
        condition, kept = (
            (value.condition, value.then) if value.otherwise is same else (-1 - value.condition, value.otherwise)
        )
        stride = stride_along(condition, axis)
        if same not in value.children or stride not in (1, -1) or not is_fixed(rest := condition - stride * axis):
            break
        start, stop = (maximum(0, -rest), axis.stop) if stride == 1 else (0, minimum(axis.stop, rest + 1))
        part = Axis(axis.name, 0, maximum(stop - start, 0))
        stores = [substitute(Store(stores[0].buffer, stores[0].index, kept, None), {axis: start + part})]
        axes = tuple(part if other is axis else other for other in axes)
    return pointwise_kernel(axes, stores)
