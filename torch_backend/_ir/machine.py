"""What instruction selection turns the values and loops of a CPU nest into. The emitter only prints these.

An operand is an instruction, an index, a buffer, a constant, or a name that `csrc/cpu` defines.
"""

from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.expr import Buffer
from torch_backend._ir.loops import Statement
from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.node import Node

ON = "on"  # A vector loop's active lanes.


@dataclass(frozen=True)
class Template:
    """A function or a type of `csrc/cpu`. Its `parameters` are numbers, dtypes, names or further templates."""

    name: str
    parameters: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class FunctionCall(Node):
    """One that is `kept` gets a variable, and is computed once in a scope. Any other is written where it is used."""

    function: str | Template
    operands: tuple[Any, ...]
    kept: bool


@dataclass(frozen=True, eq=False)
class MethodCall(FunctionCall):
    """Of its first operand."""


@dataclass(frozen=True, eq=False)
class Operator(Node):
    """With one operand or two."""

    symbol: str
    operands: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Cast(Node):
    """An index as a scalar of `dtype`, or a buffer as one of such elements that is only read."""

    dtype: torch.dtype
    operand: Any


@dataclass(frozen=True, eq=False)
class Address(Node):
    buffer: Buffer | Cast
    index: Ix


@dataclass(frozen=True, eq=False)
class Aggregate(Node):
    """A struct made of its members. Without a `type`, it is the array that a function takes."""

    type: str | Template
    members: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Accumulator(Node):
    """A variable that its methods change. The `name` tells it from others with the same start."""

    name: str
    start: Node


@dataclass(frozen=True, eq=False)
class Masked(Node):
    """Those of the active lanes `on` in which `mask` is set."""

    on: Any
    mask: Node


@dataclass(frozen=True, eq=False)
class Choice(Node):
    """A branch that all lanes take alike, so only one side is computed."""

    condition: Ix
    then: Node
    otherwise: Node
    type: Template


@dataclass(frozen=True, eq=False)
class Checked(Node):
    """`value`, unless a lane's bit is set in `failed`. The kernel then returns `status`, with that lane's `details`."""

    failed: Node
    status: int
    details: tuple[Node, ...]
    value: Node


@dataclass(frozen=True, eq=False)
class Declare(Statement):
    """A local buffer for the rest of the task."""

    buffer: Buffer
    on_heap: bool


@dataclass(frozen=True, eq=False)
class Compute(Statement):
    """Compute `values`, execute `effects`, and run `body`, which may use those values."""

    values: tuple[Any, ...]
    effects: tuple[Node, ...]
    body: Statement


@dataclass(frozen=True, eq=False)
class VectorLoop(Statement):
    """A loop `macro` of `csrc/cpu`, given the type of any `packed` elements, the axis, `operands` and `body`.

    `hoisted` is computed before it. Neither runs unless all of `lengths` are positive.
    """

    macro: str
    packed: torch.dtype | None
    axis: Axis
    operands: tuple[Any, ...]
    lengths: tuple[Ix, ...]
    hoisted: tuple[Any, ...]
    body: Statement


def template(name: str, *parameters: Any) -> Template:
    return Template(name, parameters)


def call(function: str | Template, *operands: Any) -> FunctionCall:
    return FunctionCall(function, operands, True)


def inline(function: str | Template, *operands: Any) -> FunctionCall:
    return FunctionCall(function, operands, False)


def method(owner: Node, function: str | Template, *operands: Any) -> FunctionCall:
    return MethodCall(function, (owner, *operands), False)
