"""From a fused graph to a program: allocations, checks and releases become steps, and torch's objects become names.

t1 = mm(a, b);  kernel(t1 -> out)
    =>  allocate t1;  call torch:mm;  allocate out;  run;  release t1
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torch_backend._graph.checks import checks_for
from torch_backend._graph.launch_runs import Segment, is_emulated, is_lookup, segments
from torch_backend._graph.memory import find_lifetimes, plan_memory
from torch_backend._graph.size_steps import SizeSteps
from torch_backend._ir import program as ir
from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import BoundKernel, EagerCall, FusedGraph, FusedKernel, Memory, Opaque, Operand
from torch_backend._ir.kernel import Store
from torch_backend._ir.names import qualified_name
from torch_backend._symbolic.index import Index, Size, grouped, hint, product
from torch_backend._symbolic.node import replace

_LARGE_BYTES = 1 << 20
_PLACE = Size(sympy.Symbol("place", integer=True), None, 1 << 10)


@dataclass(frozen=True)
class Linearized:
    """The `constants` are given beside the program: the module's, and any argument that has no plain form."""

    program: ir.Program
    constants: dict[str, Any]
    kernels: list[BoundKernel]


def linearize(graph: FusedGraph, joined: bool = True) -> Linearized:
    """Unless `joined`, each launch is a run and each buffer a tensor, so that they can be watched."""
    constants = dict(graph.signature.constants)
    kernels: list[BoundKernel] = []
    return Linearized(_Linearizer(graph, constants, kernels, joined).program(), constants, kernels)


class _Linearizer:
    """Adds to `constants` and `kernels`, which a graph shares with the bodies in it."""

    def __init__(self, graph: FusedGraph, constants: dict[str, Any], kernels: list[BoundKernel], joined: bool) -> None:
        self.graph, self.constants, self.kernels, self.joined = graph, constants, kernels, joined
        lives, self.checks = find_lifetimes(graph), checks_for(graph)
        apart = (Segment(range(n, n + 1)) for n in range(len(graph.steps)))
        self.segments = [*(segments(graph, lives) if joined else apart)]
        placed = {buffer.name for segment in self.segments for buffer in segment.offsets}
        self.plan = plan_memory(graph, lives, [segment.steps for segment in self.segments], placed)
        self.steps: list[ir.Step] = [*graph.signature.bindings]
        self.add = self.steps.append
        self.sizes = SizeSteps(self.add, "size")

    def program(self) -> ir.Program:
        graph, signature = self.graph, self.graph.signature
        for memory in signature.unchecked:
            origin = (
                "An operand of a branch or a loop"
                if graph.first
                else "A gradient or a saved tensor of the backward pass"
            )
            self.add(self._conform(memory, origin))
        for position, segment in enumerate(self.segments):
            self._allocate(position)
            steps: list[Any] = [graph.steps[n] for n in segment.steps]
            number = graph.first + segment.steps.start
            if isinstance(steps[0], FusedKernel):
                self._run(number, steps, segment)
            elif is_lookup(steps[0]):
                self._fetch(number, steps)
            else:
                self._call(number, steps[0])
            if released := self.plan.released.get(position):
                self.add(ir.Release(tuple(released)))
        self._allocate(len(self.segments))
        # Autograd notices by its version counter that a saved tensor has changed before the backward pass.
        outputs = tuple(self._plain(value, tracked=n >= signature.returned) for n, value in enumerate(graph.outputs))
        return ir.Program(tuple(signature.inputs), tuple(self.steps), outputs)

    def _allocate(self, position: int) -> None:
        for buffer in self.plan.allocated.get(position, ()):
            memory, previous = self.graph.memory[buffer], self.plan.reuses.get(buffer)
            if previous is None:
                large = hint(product(memory.shape)) * buffer.dtype.itemsize >= _LARGE_BYTES
                recycled = large and buffer in self.plan.recycled
                self.add(ir.AllocateTensor(buffer.name, self._type(memory), large, recycled))
            else:
                self.add(ir.Define(buffer.name, self._plain(previous.seen_as(memory.shape, memory.strides, 0))))
                self.add(ir.Release((previous.buffer.name,)))

    def _run(self, first: int, kernels: list[FusedKernel], segment: Segment) -> None:
        computed: list[ir.ComputeSize] = []
        sizes, device, arena = SizeSteps(computed.append, f"size{first}_", self.sizes), kernels[0].device, None
        if segment.offsets:
            memory = ir.TensorType((sizes.of(segment.arena_bytes),), (1,), *self._plain((torch.uint8, device)))
            large = hint(segment.arena_bytes) >= _LARGE_BYTES
            arena = ir.AllocateTensor("arena", memory, large, large and self.plan.may_recycle)
        places = {buffer.name: ir.Pointer("arena", sizes.of(offset)) for buffer, offset in segment.offsets.items()}
        launches = []
        for number, kernel in enumerate(kernels, first):
            self.kernels.append(bound := _bind(number, kernel))
            buffers = tuple(places.get(name, ir.Pointer(name)) for name in bound.buffers)
            launches.append(ir.Launch(number, buffers, tuple(map(sizes.of, bound.sizes)), bool(bound.kernel.failures)))
        processor: Any = "emulator" if is_emulated(kernels[0]) else device.type
        self.add(ir.Run(processor, tuple(computed), arena, tuple(launches)))

    def _fetch(self, first: int, calls: list[EagerCall]) -> None:
        self.add(ir.Fetch(first, tuple(ir.Cached(x.name, self._checked_body(x), self._plain(x.args)) for x in calls)))
        for call in calls:
            self.steps += call.bindings
            self.steps += [ir.Define(memory.buffer.name, result) for result, memory in call.results if result.items]
            if any(result.items for result, _ in call.results):
                self.add(ir.Release((call.name,)))

    def _checked_body(self, call: EagerCall) -> ir.Program:
        """It gives a tensor or a flat list. Each tensor is checked once, when it is made."""
        body = _Linearizer(call.target, self.constants, self.kernels, self.joined).program()
        whole, steps = body.outputs[0].variable, [*body.steps]
        count = next((hint(length) for value, length in call.assumptions if value.query == "len"), 0)
        parts = [f"part{n}" for n in range(count)]
        steps += [ir.Define(name, ir.Ref(whole, (n,))) for n, name in enumerate(parts)]
        for result, memory in call.results:
            name = parts[result.items[0]] if result.items else whole
            steps.append(dataclasses.replace(self._conform(memory, _origin(call)), name=name))
        outputs = (tuple(map(ir.Ref, parts)),) if parts else body.outputs
        return dataclasses.replace(body, steps=tuple(steps), outputs=outputs)

    def _call(self, number: int, call: EagerCall) -> None:
        op, args, kwargs = self._plain((call.target, call.args, tuple(call.kwargs.items())))
        if call.into:
            self.add(ir.Call(number, None, op, args, (*kwargs, ("out", ir.Ref(call.results[0][1].buffer.name)))))
        else:
            self.add(ir.Call(number, call.name, op, args, kwargs))
            self._check_results(call)

    def _check_results(self, call: EagerCall) -> None:
        self.steps += call.bindings
        for value, traced in call.assumptions:
            self.add(ir.Expect(value, self.sizes.of(traced), _origin(call)))
        for result, memory in call.results:
            if result.items:
                self.add(ir.Define(memory.buffer.name, result))
            self.add(self._conform(memory, _origin(call)))
        if any(result.items for result, _ in call.results):
            self.add(ir.Release((call.name,)))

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
                return self.sizes.of(value)
            case list():
                return [self._plain(item) for item in value]
            case tuple():
                return tuple(self._plain(item) for item in value)
            case torch.device():
                return ir.Device(str(value))
            case FusedGraph():
                return ir.Body(_Linearizer(value, self.constants, self.kernels, self.joined).program())
        if value is None or type(value) in (bool, int, float, complex, str):
            return value
        if qualified := qualified_name(value):
            return ir.Global(qualified)
        self.constants[name := f"object{len(self.constants)}"] = value
        return ir.Ref(name)


def _origin(call: EagerCall) -> str:
    return f"The result of {getattr(call.target, '_name', None) or getattr(call.target, '__name__', 'a call')}"


def _bind(number: int, fused: FusedKernel) -> BoundKernel:
    """Name buffers by position, and pass a part's place in its tensor as an argument: more kernels are then equal."""
    kernel = fused.kernel
    buffers = {Buffer(f"p{n}", old.dtype, None): old for n, old in enumerate(kernel.buffers)}
    kernel = replace(kernel, {old: new for new, old in buffers.items()})
    store = kernel.stores[0]
    start = grouped(store.index).get((), 0)
    if hint(start) > 0 and len(kernel.stores) == 1 and all(load.buffer is not store.buffer for load in kernel.loads):
        kernel = replace(kernel, {store: Store(store.buffer, store.index - start + _PLACE, store.value, store.combine)})
    names = tuple(buffers[buffer].name for buffer in kernel.buffers)
    sizes = tuple(start if size is _PLACE else size for size in kernel.sizes)
    return BoundKernel(number, kernel, fused.device, names, sizes)
