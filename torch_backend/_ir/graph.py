"""A whole graph, before fusion (views and eager calls) and after it (kernels and eager calls)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_backend._ir.expr import Buffer
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.program import Define, Ref
from torch_backend._ir.view import View
from torch_backend._symbolic.index import Extent
from torch_backend._symbolic.layout import Shape
from torch_backend._target import Target


@dataclass(frozen=True)
class Memory:
    """A tensor at run time. Its buffer's name is its variable in the program."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    device: torch.device

    def seen_as(self, shape: Shape, strides: Shape, offset: Extent) -> Operand:
        """Making a view takes as long as a small kernel, so none is made that changes nothing."""
        same = offset == 0 and shape == self.shape and strides == self.strides
        return Operand(self, None if same else (shape, strides, offset))


@dataclass(frozen=True)
class Operand:
    """A tensor handed to eager: `memory` itself, or with a `geometry` (shape, strides, offset), a view of it."""

    memory: Memory
    geometry: tuple[Shape, Shape, Extent] | None = None

    @property
    def strides(self) -> Shape:
        return self.geometry[1] if self.geometry else self.memory.strides

    @property
    def offset(self) -> Extent:
        return self.geometry[2] if self.geometry else 0


@dataclass(frozen=True)
class Opaque:
    """A Python variable whose value is only passed along."""

    name: str
    reason: str = "an argument is neither a tensor nor an integer"


@dataclass(eq=False)
class EagerCall:
    """`name = target(*args, **kwargs)`, where arguments may hold operands, opaque values, extents and bodies.

    `target` is an op, a function with a qualified name, or a `FusedGraph` of frozen calls whose one output is cached.
    `results` are the tensors in the value, each with the path that reaches it. `bindings` assign further
    variables, and `assumptions` are integers in the value with what tracing took them for.
    With `into`, the one result is allocated by us and passed as `out=`. A `pure` call is dropped if nothing uses its
    value. A call `as_in_eager` has the op and the operands' layouts that eager has, so its result is eager's.
    """

    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: list[tuple[Ref, Memory]] = field(default_factory=list)
    bindings: list[Define] = field(default_factory=list)
    assumptions: list[tuple[Ref, Extent]] = field(default_factory=list)
    as_in_eager: bool = False
    may_alias: bool = True
    into: bool = False
    pure: bool = False

    @property
    def inputs(self) -> list[Any]:
        return leaves((self.args, tuple(self.kwargs.values())))


@dataclass(frozen=True)
class FusedKernel:
    """`views` are those computed in the kernel, and `stored` gives the memory of the ones it writes."""

    kernel: Kernel
    device: torch.device
    target: Target
    views: tuple[View, ...]
    stored: Mapping[View, Memory]


@dataclass(frozen=True)
class BoundKernel:
    """The kernel of the launch `number`, and its arguments. Its buffers go by position, so equal layers share it."""

    number: int
    kernel: Kernel
    device: torch.device
    buffers: tuple[str, ...]
    sizes: tuple[Extent, ...]


@dataclass(frozen=True)
class GraphSignature:
    """`inputs` name the arguments, `bindings` find the sizes in them, and no guard has checked the `unchecked` ones.

    The outputs after the first `returned` are saved for the backward pass. `constants` are the module's attributes.
    """

    inputs: Sequence[str]
    returned: int
    bindings: Sequence[Define] = ()
    unchecked: Sequence[Memory] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """`items` are in program order. A view in `memory_of` must be in that memory for whatever follows it.

    `write_backs` are views at the end whose memory is an input that the graph mutates.
    """

    signature: GraphSignature
    items: Sequence[View | EagerCall]
    memory_of: Mapping[View, Memory]
    write_backs: Sequence[View]
    outputs: Sequence[Any]


@dataclass(frozen=True)
class FusedGraph:
    """Its steps are numbered from `first`, so that those of a graph and of the bodies in it differ."""

    signature: GraphSignature
    steps: Sequence[FusedKernel | EagerCall]
    memory: Mapping[Buffer, Memory]
    outputs: Sequence[Any]
    first: int = 0


def leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list | tuple) else [tree]


def buffers_in(tree: Any) -> list[Buffer]:
    return [leaf.memory.buffer for leaf in leaves(tree) if isinstance(leaf, Operand)]


def touched(step: FusedKernel | EagerCall) -> list[Buffer]:
    """The buffers that a step reads or writes."""
    if isinstance(step, FusedKernel):
        return step.kernel.buffers
    return buffers_in(step.inputs) + [memory.buffer for _, memory in step.results]
