"""Update a mutated input in its own memory, rather than through a copy of it.

new = cache;  new[position] = key;  attention(new);  cache = new
    =>  cache[position] = key;  attention(cache)

This happens only if nothing reads the old contents once the first write has begun, except that very
write at the element that it replaces.
"""

from collections.abc import Sequence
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
    steps, ends = list(graph.steps), set(write_backs)
    aliased = {b for step in steps if isinstance(step, EagerCall) and step.may_alias for b in buffers_in(step.inputs)}
    pinned = aliased | set(buffers_in(graph.outputs))
    targets = [
        memory for step in steps if isinstance(step, FusedKernel) for v, memory in step.stored.items() if v in ends
    ]
    for target in (target for target in targets if target.buffer not in aliased):
        while found := _plain_copy(steps, target):  # What is left may be a copy again.
            last, source = found
            first = next(n for n, step in enumerate(steps) if source in touched(step))
            if source in pinned or graph.memory[source].shape != target.shape:
                break
            if not _is_safe(steps[first:last], source, target.buffer):
                break
            moved = (_moved(step, source, target) for step in steps[first:last] + steps[last + 1 :])
            steps[first:] = [step for step in moved if step is not None]
        pinned.add(target.buffer)  # Another input may now be copied from it.
    return changed(graph, steps=steps)


def _plain_copy(steps: Sequence[FusedKernel | EagerCall], target: Memory) -> tuple[int, Buffer] | None:
    """The step and its source, if the only write to `target` copies all of it from memory of the same layout."""
    match [
        (n, step.kernel)
        for n, step in enumerate(steps)
        if isinstance(step, FusedKernel) and target in step.stored.values()
    ]:
        case [(n, Kernel(stores=[Store(index=index, value=Load() as load)]) as kernel)] if load.index == index:
            whole = linear_form(index, kernel.outer) and product(a.extent for a in kernel.outer) == product(
                target.shape
            )
            return (n, load.buffer) if whole else None
    return None


def _is_safe(steps: Sequence[FusedKernel | EagerCall], new: Buffer, old: Buffer) -> bool:
    if not steps or not isinstance(steps[0], FusedKernel) or any(old in touched(step) for step in steps[1:]):
        return False
    kernel = steps[0].kernel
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

    if buffer not in touched(step):
        return step
    if isinstance(step, EagerCall):
        return changed(step, args=swapped(step.args), kwargs={key: swapped(arg) for key, arg in step.kwargs.items()})
    kernel = _trimmed(replace(step.kernel, {buffer: target.buffer}))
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
