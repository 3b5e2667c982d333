"""From a fused graph to a program: allocations, checks and releases become steps, and torch's objects become names.

t1 = mm(a, b);  kernel(t1 -> out)
    =>  allocate t1;  call torch:mm;  allocate out;  launch;  release t1
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from torch_backend._graph.checks import checks_for
from torch_backend._graph.launch_runs import join_launches
from torch_backend._graph.memory import plan_memory
from torch_backend._ir import program as ir
from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, KernelRun, Memory, Opaque, Operand
from torch_backend._ir.kernel import Store
from torch_backend._ir.names import qualified_name
from torch_backend._symbolic.extents import to_sympy
from torch_backend._symbolic.index import Index, Size, grouped, hint, product
from torch_backend._symbolic.node import replace
from torch_backend._target import CudaTarget

_LARGE_BYTES = 1 << 20
_PLACE = Size(sympy.Symbol("place", integer=True), None, 1 << 10)


def linearize(graph: FusedGraph, in_runs: bool = True) -> tuple[ir.Program, dict[str, Any]]:
    """The program, and the constants to give beside it: the module's, and any argument that has no plain form.

    Without `in_runs`, each launch is a step and each buffer a tensor, so that they can be watched.
    """
    constants = dict(graph.signature.constants)
    return _Linearizer(graph, constants, in_runs).program(), constants


class _Linearizer:
    def __init__(self, graph: FusedGraph, constants: dict[str, Any], in_runs: bool = False) -> None:
        self.graph, self.constants = join_launches(graph) if in_runs else graph, constants
        self.in_runs = in_runs
        self.lifetimes, self.checks = plan_memory(self.graph), checks_for(graph)

    def program(self) -> ir.Program:
        graph, signature = self.graph, self.graph.signature
        steps: list[ir.Step] = [*signature.bindings]
        for memory in signature.unchecked:
            origin = (
                "An operand of a branch or a loop"
                if graph.first
                else "A gradient or a saved tensor of the backward pass"
            )
            steps.append(self._conform(memory, origin))
        numbers = itertools.count(graph.first)
        for position, step in enumerate(graph.steps):
            steps += self._allocations(position)
            if isinstance(step, KernelRun):
                launches = tuple(_launch(next(numbers), each) for each in step.kernels)
                offsets = tuple((buffer.name, self._plain(offset)) for buffer, offset in step.offsets.items())
                steps.append(ir.LaunchRun(launches, step.arena.name if step.arena else None, offsets))
            elif isinstance(step, FusedKernel):
                steps.append(_launch(next(numbers), step))
            else:
                steps += self._call(next(numbers), step)
            if position in self.lifetimes.released:
                steps.append(ir.Release(tuple(self.lifetimes.released[position])))
        steps += self._allocations(len(graph.steps))
        # Autograd notices by its version counter that a saved tensor has changed before the backward pass.
        outputs = (self._plain(value, tracked=n >= signature.returned) for n, value in enumerate(graph.outputs))
        return ir.Program(tuple(signature.inputs), tuple(steps), tuple(outputs))

    def _allocations(self, number: int) -> Iterator[ir.Step]:
        for buffer in self.lifetimes.allocated.get(number, ()):
            memory, previous = self.graph.memory[buffer], self.lifetimes.reuses.get(buffer)
            if previous is None:
                large = hint(product(memory.shape)) * buffer.dtype.itemsize >= _LARGE_BYTES
                yield ir.AllocateTensor(
                    buffer.name, self._type(memory), large, large and buffer in self.lifetimes.recycled
                )
            else:
                yield ir.Define(buffer.name, self._plain(previous.seen_as(memory.shape, memory.strides, 0)))
                yield ir.Release((previous.buffer.name,))

    def _call(self, number: int, call: EagerCall) -> list[ir.Step]:
        is_kept = isinstance(call.target, FusedGraph)
        op = ir.Cached(_Linearizer(call.target, self.constants).program()) if is_kept else self._plain(call.target)
        args, kwargs = self._plain(call.args), self._plain(tuple(call.kwargs.items()))
        if call.into:
            return [ir.Call(number, None, op, args, (*kwargs, ("out", ir.Ref(call.results[0][1].buffer.name))))]
        origin = f"The result of {getattr(call.target, '_name', None) or getattr(call.target, '__name__', 'a call')}"
        if isinstance(op, ir.Cached) and [result.items for result, _ in call.results] == [()]:  # So it is checked once.
            check = dataclasses.replace(self._conform(call.results[0][1], origin), name=op.body.outputs[0].variable)
            return [
                ir.Call(
                    number,
                    call.name,
                    ir.Cached(dataclasses.replace(op.body, steps=(*op.body.steps, check))),
                    args,
                    kwargs,
                )
            ]
        steps: list[ir.Step] = [ir.Call(number, call.name, op, args, kwargs), *call.bindings]
        steps += [ir.Expect(value, to_sympy(traced), origin) for value, traced in call.assumptions]
        for result, memory in call.results:
            if result.items:
                steps.append(ir.Define(memory.buffer.name, result))
            steps.append(self._conform(memory, origin))
        if any(result.items for result, _ in call.results):
            steps.append(ir.Release((call.name,)))
        return steps

    def _conform(self, memory: Memory, origin: str) -> ir.Conform:
        return ir.Conform(memory.buffer.name, self._type(memory), self.checks[memory.buffer], origin)

    def _type(self, memory: Memory) -> ir.TensorType:
        return ir.TensorType(*self._plain((memory.shape, memory.strides, memory.buffer.dtype, memory.device)))

    def _plain(self, value: Any, tracked: bool = False) -> Any:
        match value:
            case Operand(memory, None):
                return ir.Ref(memory.buffer.name)
            case Operand(memory, geometry):
                shape, strides, offset = self._plain(geometry)
                return ir.StridedView(memory.buffer.name, shape, strides, offset, tracked)
            case Opaque(name):
                return ir.Ref(name)
            case Index():
                return to_sympy(value)
            case list():
                return [self._plain(item) for item in value]
            case tuple():
                return tuple(self._plain(item) for item in value)
            case torch.device():
                return ir.Device(str(value))
            case FusedGraph():
                return ir.Body(_Linearizer(value, self.constants, self.in_runs).program())
        if value is None or type(value) in (bool, int, float, complex, str):
            return value
        if qualified := qualified_name(value):
            return ir.Global(qualified)
        self.constants[name := f"object{len(self.constants)}"] = value
        return ir.Ref(name)


def _launch(number: int, fused: FusedKernel) -> ir.Launch:
    """Name buffers by position, and pass a part's place in its tensor as an argument: more kernels are then equal."""
    kernel, target = fused.kernel, fused.target
    buffers = {Buffer(f"p{n}", old.dtype, None): old for n, old in enumerate(kernel.buffers)}
    kernel = replace(kernel, {old: new for new, old in buffers.items()})
    store = kernel.stores[0]
    start = grouped(store.index).get((), 0)
    if hint(start) > 0 and len(kernel.stores) == 1 and all(load.buffer is not store.buffer for load in kernel.loads):
        kernel = replace(kernel, {store: Store(store.buffer, store.index - start + _PLACE, store.value, store.combine)})
    names = tuple(buffers[buffer].name for buffer in kernel.buffers)
    sizes = tuple(to_sympy(start if size is _PLACE else size) for size in kernel.sizes)
    emulated = isinstance(target, CudaTarget) and target.emulated
    return ir.Launch(number, kernel, ir.Device(str(fused.device)), names, sizes, emulated)
