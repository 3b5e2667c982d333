"""All that running a compiled graph takes. It can be pickled, and reading it imports no stage of the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Script:
    """Defines `run(args)`, which empties its list. It needs the runtime's helpers, the program's constants, the
    values that `names` stand for, and for the launch with each number n, `kernel{n}` and `fail{n}`."""

    text: str
    names: Mapping[str, Any]


@dataclass(frozen=True)
class Subroutine:
    """The body of a branch or a loop. Any other script among the names is a function of frozen weights."""

    script: Script


@dataclass(frozen=True)
class RunTable:
    """For each launch, its number and its arguments: each the position of a word of the native call, and an addend."""

    launches: tuple[tuple[int, tuple[tuple[int, int], ...]], ...]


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

    `summary` is for the log.
    """

    script: Script
    constants: Mapping[str, Any]
    launches: Mapping[int, Launched]
    code: Mapping[str, Any]
    summary: tuple[str, ...]
