"""From the launches of a program to loaded code. Equal kernels are scheduled, printed and built once."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._emit.python import Launcher
from torch_backend._emit.source import Source
from torch_backend._ir.expr import Buffer
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.program import Launch
from torch_backend._runtime.library import Function
from torch_backend._symbolic.index import Extent, Size, grouped, hint
from torch_backend._symbolic.node import replace
from torch_backend._target import CpuTarget, CudaTarget, Target, target_for


@dataclass(frozen=True)
class Code:
    """`schedule` is the target's own, and has a `tactic` and a `reason`."""

    kernel: Kernel
    schedule: Any
    source: Source


@dataclass(frozen=True)
class Loaded:
    code: Code
    launcher: Launcher
    function: Function


def load_kernels(launches: Mapping[int, Launch]) -> dict[int, Loaded]:
    loaded: dict[int, Loaded] = {}
    for device in dict.fromkeys(launch.device for launch in launches.values()):
        target = target_for(device)
        calls = {n: _canonical(launch.kernel, target) for n, launch in launches.items() if launch.device == device}
        codes = [generate(kernel, target) for kernel in dict.fromkeys(kernel for kernel, _ in calls.values())]
        built = {code.kernel: (code, f) for code, f in zip(codes, _load(codes, target, device), strict=True)}
        loaded |= {n: Loaded(built[kernel][0], launcher, built[kernel][1]) for n, (kernel, launcher) in calls.items()}
    return loaded


def _stage(package: str, target: Target) -> Any:
    """A target's half of a stage, imported only when it is used."""
    return importlib.import_module(f"torch_backend._{package}.{'cpu' if isinstance(target, CpuTarget) else 'cuda'}")


def generate(kernel: Kernel, target: Target) -> Code:
    schedule = _stage("schedule", target).schedule(kernel, target)
    return Code(kernel, schedule, _stage("emit", target).emit(schedule))


def _load(codes: list[Code], target: Target, device: torch.device) -> list[Function]:
    runtime = _stage("runtime", target)
    if isinstance(target, CpuTarget):
        return runtime.load([code.source for code in codes], target)
    return runtime.load([(code.schedule, code.source) for code in codes], target, device)


def _canonical(kernel: Kernel, target: Target) -> tuple[Kernel, Launcher]:
    """Name buffers by position, and pass a part's place in its tensor as an argument: more kernels are then equal."""
    originals: dict[Any, Any] = {Buffer(f"p{n}", old.dtype, None): old for n, old in enumerate(kernel.buffers)}
    kernel = replace(kernel, {old: new for new, old in originals.items()})
    if len(kernel.stores) == 1 and all(load.buffer is not kernel.stores[0].buffer for load in kernel.loads):
        store = kernel.stores[0]
        start: Extent = grouped(store.index).get((), 0)
        if hint(start) > 0:
            originals[place := Size("place", None, 1 << 10)] = start
            kernel = replace(kernel, {store: Store(store.buffer, store.index - start + place, store.value, None)})
    buffers, sizes = ([originals.get(item, item) for item in items] for items in (kernel.buffers, kernel.sizes))
    return kernel, Launcher(buffers, sizes, bool(kernel.failures), isinstance(target, CudaTarget) and target.emulated)
