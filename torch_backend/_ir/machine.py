"""What instruction selection turns the values and vector loops of a CPU nest into. The emitter only prints these."""

from dataclasses import dataclass
from typing import Any

from torch_backend._ir.loops import Statement
from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.node import Node


@dataclass(frozen=True, eq=False)
class Instruction(Node):
    """C++ with a `{}` for each operand, which is an instruction, an index or a buffer.

    With a `declaration`, its result gets a variable, and is computed once in a scope. Otherwise it is written in place.
    """

    form: str
    operands: tuple[Any, ...]
    declaration: str


@dataclass(frozen=True, eq=False)
class Choice(Node):
    """A branch that all lanes take alike, so only one side is computed."""

    condition: Ix
    then: Node
    otherwise: Node
    type: str


@dataclass(frozen=True, eq=False)
class Checked(Node):
    """`value`, unless a lane's bit is set in `failed`. The kernel then returns `status`, with that lane's `details`."""

    failed: Node
    status: int
    details: tuple[Node, ...]
    value: Node


@dataclass(frozen=True, eq=False)
class Compute(Statement):
    """Compute `values`, execute `effects`, and run `body`, which may use those values."""

    values: tuple[Any, ...]
    effects: tuple[Node, ...]
    body: Statement


@dataclass(frozen=True, eq=False)
class VectorLoop(Statement):
    """A loop `macro` of `csrc/cpu`, given the axis, `operands` and `body`. It names the active lanes `on`.

    `hoisted` is computed before it. Neither runs unless all of `lengths` are positive.
    """

    macro: str
    axis: Axis
    operands: tuple[Any, ...]
    lengths: tuple[Ix, ...]
    hoisted: tuple[Any, ...]
    body: Statement


def call(function: str, *operands: Any) -> Instruction:
    return Instruction(f"{function}({', '.join(['{}'] * len(operands))})", operands, "const auto")


def in_place(form: str, *operands: Any) -> Instruction:
    return Instruction(form, operands, "")
