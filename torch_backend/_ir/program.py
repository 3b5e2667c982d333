"""A compiled graph as plain data: steps that run in order, over named variables.

Nothing in it is a closure, Python text or a torch object, so it can be printed, compared and stored. Tensors and
subgraphs of the module are variables whose values are given beside the program. An argument of a call is None, a
number, a string, a sympy expression, a `Ref`, `StridedView`, `Global`, `Device` or `Body`, or a list or tuple of those.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import sympy

from torch_backend._ir.kernel import Kernel
from torch_backend._ir.names import Device, Global

SymbolicInt: TypeAlias = "int | sympy.Expr"  # Each symbol is a variable of the program.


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
    shape: tuple[SymbolicInt, ...]
    strides: tuple[SymbolicInt, ...]
    offset: SymbolicInt
    tracked: bool = False


@dataclass(frozen=True)
class Cached:
    """An op that gives the one output of `body`, and runs it again only for other tensors or after they change."""

    body: Program


@dataclass(frozen=True)
class Body:
    """An argument of a branch or a loop: a function from a list of inputs to the outputs of `program`."""

    program: Program


@dataclass(frozen=True)
class TensorType:
    shape: tuple[SymbolicInt, ...]
    strides: tuple[SymbolicInt, ...]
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
class Launch:
    """`buffers` and `sizes` are the arguments for the kernel's own. The CUDA emulator also takes the buffers' bounds.

    Launches and calls share one sequence of numbers, by which the log, `explain` and `verify` know them.
    """

    number: int
    kernel: Kernel
    device: Device
    buffers: tuple[str, ...]
    sizes: tuple[SymbolicInt, ...]
    with_bounds: bool


@dataclass(frozen=True)
class LaunchRun:
    """Launches in one native call. Each buffer in `offsets` is no variable, and lies that many bytes into `arena`."""

    launches: tuple[Launch, ...]
    arena: str | None
    offsets: tuple[tuple[str, SymbolicInt], ...]


@dataclass(frozen=True)
class Call:
    """`name = op(*args, **kwargs)`. Without a name, the result is dropped."""

    number: int
    name: str | None
    op: Global | Cached | Ref
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Expect:
    """Fail unless an integer is what tracing took it for. `origin` tells the user where it came from."""

    value: Ref
    traced: SymbolicInt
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


Step: TypeAlias = AllocateTensor | Define | Launch | LaunchRun | Call | Expect | Conform | Release


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]

    @property
    def launches(self) -> list[Launch]:
        found: list[Launch] = []
        for step in self.steps:
            if isinstance(step, Call):
                found += [launch for arg in step.args if isinstance(arg, Body) for launch in arg.program.launches]
            elif isinstance(step, Launch | LaunchRun):
                found += step.launches if isinstance(step, LaunchRun) else [step]
        return found
