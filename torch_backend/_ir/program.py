"""A compiled graph as plain data: steps that run in order, over named variables.

It is what caches and saved files hold. Nothing in it is a closure, Python text or a torch object, and reading it needs
no stage of the compiler. Tensors and subgraphs of the module are variables whose values are given beside the program.
An argument of a call is None, a number, a string, a `Ref`, `StridedView`, `Global`, `Device` or `Body`, or a list or
tuple of those.
"""

from __future__ import annotations

from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, TypeAlias

from torch_backend._ir.names import Device, Global

Integer: TypeAlias = "int | Ref"


@dataclass(frozen=True)
class Ref:
    """A variable, subscripted by each of `items`. With `query`, its length, or its size or stride along `dim`."""

    variable: str
    items: tuple[int, ...] = ()
    query: Literal["len", "size", "stride"] | None = None
    dim: int = 0


@dataclass(frozen=True)
class StridedView:
    """A view of the tensor in the variable `base`. A `tracked` one shares that tensor's version counter."""

    base: str
    shape: tuple[Integer, ...]
    strides: tuple[Integer, ...]
    offset: Integer
    tracked: bool = False


@dataclass(frozen=True)
class Body:
    """An argument of a branch or a loop: a function from a list of inputs to the outputs of `program`."""

    program: Program


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Integer, ...]
    strides: tuple[Integer, ...]
    dtype: Global
    device: Device


@dataclass(frozen=True)
class AllocateTensor:
    """A `large` tensor asks for huge pages. A `recycled` one may take the memory of an earlier run's dropped output."""

    name: str
    type: TensorType
    large: bool
    recycled: bool


@dataclass(frozen=True)
class Define:
    name: str
    value: Ref | StridedView


@dataclass(frozen=True)
class ComputeSize:
    """A size. "divide" rounds down, and takes a divisor of 0 for 1. "pick" is `b if a >= 0 else c`.

    "evaluate" has one operand, an expression of torch's that is no polynomial. It never occurs within a run.
    """

    name: str
    op: Literal["add", "multiply", "divide", "pick", "evaluate"]
    operands: tuple[Any, ...]


@dataclass(frozen=True)
class Pointer:
    """`offset` bytes into the tensor in the variable `tensor`."""

    tensor: str
    offset: Integer = 0


@dataclass(frozen=True)
class Launch:
    """`buffers` and `sizes` are the kernel's arguments. One that `can_fail` also takes a place for the details.

    Launches and calls share one sequence of numbers, by which the log, `explain` and `verify` know them.
    """

    number: int
    buffers: tuple[Pointer, ...]
    sizes: tuple[Integer, ...]
    can_fail: bool


@dataclass(frozen=True)
class Run:
    """One native call: it computes `sizes`, allocates the `arena` for the buffers that never leave it, and launches.

    Its sizes and its arena are its own. The emulator of CUDA also takes the bounds of each launch's buffers.
    """

    processor: Literal["cpu", "cuda", "emulator"]
    sizes: tuple[ComputeSize, ...]
    arena: AllocateTensor | None
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Cached:
    """`name` gets the one output of `body`, which runs again only for other `weights` or after they change."""

    name: str
    body: Program
    weights: tuple[Ref | StridedView, ...]


@dataclass(frozen=True)
class Fetch:
    """Results that are kept of frozen weights, all checked at once. `number` is that of the first."""

    number: int
    results: tuple[Cached, ...]


@dataclass(frozen=True)
class Call:
    """`name = op(*args, **kwargs)`. Without a name, the result is dropped."""

    number: int
    name: str | None
    op: Global | Ref
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Expect:
    """Fail unless an integer is what tracing took it for. `origin` tells the user where it came from."""

    value: Ref
    traced: Integer
    origin: str


@dataclass(frozen=True)
class Conform:
    """Check a tensor against the trace, converting it where allowed. `check` is a function of `_runtime/conform.py`."""

    name: str
    traced: TensorType
    check: str
    origin: str


@dataclass(frozen=True)
class Release:
    names: tuple[str, ...]


Step: TypeAlias = AllocateTensor | Define | ComputeSize | Run | Fetch | Call | Expect | Conform | Release


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]


def variables_read(part: Any) -> set[str]:
    """By a step or a value, leaving out the weights that a `Fetch` hands on. A body has variables of its own."""
    match part:
        case Ref(name) | StridedView(name) | Pointer(name) | Conform(name):
            own = {name}
        case Body() | Fetch():
            return set()
        case _:
            own = set()
    children = part if isinstance(part, list | tuple) else vars(part).values() if is_dataclass(part) else ()
    return own.union(*map(variables_read, children))
