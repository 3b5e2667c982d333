"""From a kernel to loaded code, through its target's half of each stage."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._emit.source import Source
from torch_backend._ir.kernel import Kernel
from torch_backend._runtime import cpu
from torch_backend._runtime.library import Function
from torch_backend._target import CpuTarget, Target


@dataclass(frozen=True)
class Code:
    """`schedule` is the target's own, and has a `tactic` and a `reason`."""

    kernel: Kernel
    schedule: Any
    source: Source
    target: Target


@dataclass(frozen=True)
class Loaded:
    code: Code
    function: Function


def _stage(package: str, target: Target) -> Any:
    """A target's half of a stage, imported only when it is used."""
    return importlib.import_module(f"torch_backend._{package}.{'cpu' if isinstance(target, CpuTarget) else 'cuda'}")


def generate(kernel: Kernel, target: Target) -> Code:
    schedule = _stage("schedule", target).schedule(kernel, target)
    return Code(kernel, schedule, _stage("emit", target).emit(schedule), target)


def build(codes: list[Code], device: torch.device) -> list[Function]:
    target = codes[0].target
    runtime = _stage("runtime", target)
    if isinstance(target, CpuTarget):
        return runtime.load([code.source for code in codes], target)
    return runtime.load([(code.schedule, code.source) for code in codes], target, device)


def stored_form(loaded: Loaded) -> Any:
    """What an `Executable` holds of a kernel. Cubins stay in the kernel cache, which knows the CUDA compiler."""
    code = loaded.code
    if isinstance(code.target, CpuTarget):
        return cpu.binary_of(loaded.function)
    return code.schedule, code.source, code.target
