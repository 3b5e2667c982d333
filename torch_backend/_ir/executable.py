"""All that running a compiled graph takes. It can be pickled, and reading it imports no stage of the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.program import Program


@dataclass(frozen=True)
class Launched:
    """A launch's kernel, its name in the profiler, and the error and message that each status from 1 stands for."""

    kernel: str
    device: str
    label: str
    failures: tuple[tuple[type[Exception], str], ...]


@dataclass(frozen=True)
class Executable:
    """`launches` are by number. `code` has for each kernel its library, or for CUDA its schedule, source and target.

    With CPU kernels it has the runtime library too. `summary` is for the log.
    """

    program: Program
    constants: Mapping[str, Any]
    launches: Mapping[int, Launched]
    code: Mapping[str, Any]
    summary: tuple[str, ...]
