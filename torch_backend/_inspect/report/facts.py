"""What there is to say about one compiled graph, as plain records."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from torch_backend._capture.capture import Outcome
from torch_backend._compile import Compiled
from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, Memory, buffers_in, leaves
from torch_backend._lower.nodes import is_view
from torch_backend._lower.precision import verdicts
from torch_backend._observe.lines import Line, lines_of
from torch_backend._observe.origins import Origins, op_name
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.node import axes_of

_PICK_ELEMENTS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")  # They read little of a table.
_WHOLE_GRAPH_ADVICE = "compile a smaller part of the function, without what the reason names"


@dataclass(frozen=True)
class Timing:
    seconds: float
    copy_seconds: float  # Of a plain copy that moves as many bytes.

    @property
    def share_of_copy_speed(self) -> float:
        return self.copy_seconds / self.seconds


@dataclass(frozen=True, eq=False)
class KernelFacts:
    """One launch. Bytes are those read and written, estimated from the shapes in tracing.

    Where several kernels work on one op, its `eager_bytes` are shared among them, in proportion to their own.
    """

    name: str
    phase: str
    ops: list[str]
    lines: list[Line]
    tactic: str
    reason: str
    outputs: list[str]
    bytes: int
    eager_bytes: int
    timing: Timing | None
    source: str = field(repr=False)


@dataclass(frozen=True, eq=False)
class EagerOp:
    """A fallback, or a library op."""

    op: str
    phase: str
    reason: str
    advice: str
    lines: list[Line]
    is_library: bool


@dataclass(frozen=True, eq=False)
class LayerFacts:
    """What `precision` made of a product. `reason` tells why it has another precision than was asked for, if so."""

    module: str
    precision: str
    is_narrowed: bool
    reason: str
    lines: list[Line]


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    advice: str
    lines: list[Line]


@dataclass(frozen=True, eq=False)
class Port:
    """A tensor that enters or leaves a graph."""

    name: str


@dataclass(frozen=True, eq=False)
class GraphFacts:
    """`steps` are in the order in which they run. An edge is (from, to, the tensor's type and shape)."""

    phase: str
    steps: list[KernelFacts | EagerOp]
    edges: list[tuple[Any, Any, str]] = field(default_factory=list, repr=False)
    script: str = field(default="", repr=False)
    layers: list[LayerFacts] = field(default_factory=list, repr=False)


def describe(
    outcome: Outcome, timings: Mapping[int, Timing], weights: Collection[int], returned: int | None
) -> GraphFacts:
    """`timings` are by step. `weights` are the inputs that are parameters or buffers. The outputs after the first
    `returned` are saved for the backward pass."""
    phase, compiled = outcome.phase, outcome.compiled
    if compiled is None:
        lines = lines_of(outcome.module.graph.nodes)
        return GraphFacts(phase, [EagerOp("the whole graph", phase, outcome.reason, _WHOLE_GRAPH_ADVICE, lines, False)])
    origins, fused = Origins(compiled.translation), compiled.fused
    steps: dict[int, KernelFacts | EagerOp] = {**_kernels(compiled, fused, origins, phase, timings)}
    unplaced: list[KernelFacts | EagerOp] = []
    for translation, body in compiled.bodies:
        unplaced += _kernels(compiled, body, Origins(translation), phase, {}).values()
    calls = {
        buffer: n for n, step in enumerate(fused.steps) if isinstance(step, EagerCall) for buffer in _written(step)
    }
    for refusal in compiled.translation.refusals:
        node = refusal.node
        op = EagerOp(str(node.target), phase, refusal.reason, refusal.advice, lines_of([node]), refusal.is_library)
        results = (compiled.translation.graph.memory_of.get(view) for view in origins.views(node))
        numbers = [calls[memory.buffer] for memory in results if memory and memory.buffer in calls]
        numbers += [n for n, step in enumerate(fused.steps) if getattr(step, "target", None) is node.target]
        if (free := next((n for n in numbers if n not in steps), None)) is None:
            unplaced.append(op)
        else:
            steps[free] = op
    ordered = [steps[number] for number in sorted(steps)] + unplaced
    names = [node.name for node in compiled.module.graph.find_nodes(op="placeholder")]
    if phase == "backward":  # Weights and saved tensors would crowd the picture.
        shown, labels = (
            [n for n, name in enumerate(names) if name.startswith("tangents")],
            ("output grad", "input grad"),
        )
    else:
        shown, labels = [n for n in range(len(names)) if n not in weights], ("input", "output")
    inputs = {compiled.translation.inputs[n]: Port(labels[0]) for n in shown}
    outputs = {buffer: Port(labels[1]) for buffer in buffers_in(fused.outputs[:returned])}
    layers = [
        LayerFacts(_module_path(node), verdict.precision, verdict.is_narrowed, verdict.reason, lines_of([node]))
        for node, verdict in verdicts(compiled.module.graph).items()
    ]
    return GraphFacts(phase, ordered, _edges(fused, steps, inputs, outputs), compiled.script.text, layers)


def _module_path(node: fx.Node) -> str:
    """The innermost module that ran the node, as in `named_modules`, from the variable that Dynamo found it in."""
    path, *_ = [("",), *node.meta.get("nn_module_stack", {}).values()][-1]
    variable, *names = [word for word in re.findall(r"\w+", path) if word != "_modules"][1:] or [""]
    return ".".join(names) or variable


def _kernels(
    compiled: Compiled, fused: FusedGraph, origins: Origins, phase: str, timings: Mapping[int, Timing]
) -> dict[int, KernelFacts]:
    launches = {number: step for number, step in enumerate(fused.steps, fused.first) if isinstance(step, FusedKernel)}
    nodes = {number: origins.nodes(launch) for number, launch in launches.items()}
    moved = {number: bytes_moved(launch, fused.memory) for number, launch in launches.items()}
    shared_by: Counter[fx.Node] = Counter()
    for number in launches:
        shared_by.update(dict.fromkeys(nodes[number], moved[number]))
    eager = {node: 0 if origins.calls_library(node) else _eager_bytes(node) for node in shared_by}
    return {
        number: KernelFacts(
            name=origins.name(launch),
            phase=phase,
            ops=origins.ops(launch),
            lines=lines_of(nodes[number]),
            tactic=compiled.kernels[number].code.schedule.tactic,
            reason=compiled.kernels[number].code.schedule.reason,
            outputs=[_type(fused.memory[buffer]) for buffer in _written(launch)],
            bytes=moved[number],
            eager_bytes=sum(eager[node] * moved[number] // (shared_by[node] or 1) for node in nodes[number]),
            timing=timings.get(number),
            source=compiled.kernels[number].code.source.text,
        )
        for number, launch in launches.items()
    }


def _written(step: FusedKernel | EagerCall) -> list[Buffer]:
    if isinstance(step, EagerCall):
        return [memory.buffer for _, memory in step.results]
    return list(dict.fromkeys(store.buffer for store in step.kernel.stores))


def _edges(
    fused: FusedGraph,
    shown: Mapping[int, KernelFacts | EagerOp],
    inputs: Mapping[str, Port],
    outputs: Mapping[Buffer, Port],
) -> list[tuple[Any, Any, str]]:
    """A step that is not shown, such as a view made in eager, passes on what it reads."""
    writers: dict[Buffer, list[Any]] = {b: [inputs[b.name]] for b in fused.memory if b.name in inputs}
    edges: list[tuple[Any, Any, str]] = []

    def connect(buffers: Iterable[Buffer], reader: Any) -> None:
        edges.extend((writer, reader, _type(fused.memory[b])) for b in buffers for writer in writers.get(b, ()))

    for number, step in enumerate(fused.steps):
        read = [load.buffer for load in step.kernel.loads] if isinstance(step, FusedKernel) else buffers_in(step.inputs)
        if number in shown:
            connect(read, shown[number])
        sources = [shown[number]] if number in shown else [w for buffer in read for w in writers.get(buffer, ())]
        for buffer in _written(step):
            writers[buffer] = writers.get(buffer, []) + sources
    for buffer, port in outputs.items():
        connect([buffer], port)
    return list(dict.fromkeys(edges))


def _type(memory: Memory) -> str:
    return f"{str(memory.buffer.dtype).removeprefix('torch.')}[{', '.join(map(str, memory.shape))}]"


def bytes_moved(launch: FusedKernel, memory: Mapping[Buffer, Memory]) -> int:
    """An element that is read several times counts once: the cache serves the rest."""
    moved = 0
    for accesses in (launch.kernel.loads, launch.kernel.stores):
        counts: dict[Buffer, int] = {}
        for access in accesses:
            points = math.prod(hint(axis.extent) for axis in axes_of(access.index))
            counts[access.buffer] = counts.get(access.buffer, 0) + points
        for buffer, count in counts.items():
            shape, strides = (list(map(hint, extents)) for extents in (memory[buffer].shape, memory[buffer].strides))
            moved += min(count, _distinct(shape, strides)) * buffer.dtype.itemsize
    return moved


def _eager_bytes(node: fx.Node) -> int:
    """In eager, each op but a view reads its operands and writes its results."""
    name, written = op_name(node), _bytes_of(node)
    if is_view(node) or "empty" in name:
        return 0
    read = [] if name.endswith("_like") or name.startswith("new_") else list(map(_bytes_of, node.all_input_nodes))
    if name in _PICK_ELEMENTS:
        read[0] = min(read[0], written)
    return written + sum(read[1:] if name in ("copy", "copy_") else read)


def _bytes_of(node: fx.Node) -> int:
    def traced(extents: Iterable[Any]) -> list[int]:
        return [extent if isinstance(extent, int) else int(extent.node.hint or 0) for extent in extents]

    tensors = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return sum(_distinct(traced(x.shape), traced(x.stride())) * x.element_size() for x in tensors)


def _distinct(shape: Sequence[int], strides: Sequence[int]) -> int:
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return max(0, min(span, math.prod(extent for extent, stride in zip(shape, strides) if stride or not extent)))
