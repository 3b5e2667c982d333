"""From a printed script to a function: the helpers that it calls, and the values of its other names."""

import ctypes
import math
import pkgutil
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_backend._emit.python import RunTable, Script
from torch_backend._ir.expr import Failure
from torch_backend._ir.program import Device, Global
from torch_backend._runtime import allocation, conform
from torch_backend._runtime.kernels import Loaded
from torch_backend._runtime.library import Function
from torch_backend._runtime.native_runs import NativeRun
from torch_backend._runtime.once import Once

Run = Callable[[list[Any]], Any]


def empty_on(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def tracked_view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def bounds(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Failures:
    """Raises what a kernel's status stands for, with the details that the kernel left at `address`."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        self._failures = failures
        self._details = (ctypes.c_int64 * 3)()
        self.address = ctypes.addressof(self._details)

    def __call__(self, status: int) -> None:
        if status < 0:
            raise MemoryError("restride: a kernel could not allocate its working memory")
        failure = self._failures[status - 1]
        raise failure.kind(failure.message.format(*self._details))


HELPERS: dict[str, Any] = {
    "empty": allocation.empty,
    "empty_large": allocation.empty_large,
    "recycled": allocation.recycled,
    "empty_on": empty_on,
    "view": allocation.view,
    "tracked_view": tracked_view,
    "size_of": conform.size_of,
    "misjudged": conform.misjudged,
    "as_traced": conform.as_traced,
    "of_traced_shape": conform.of_traced_shape,
    "with_traced_strides": conform.with_traced_strides,
    "bounds": bounds,
}


def load_script(script: Script, constants: Mapping[str, Any], kernels: Mapping[int, Loaded]) -> Run:
    scope = {"math": math, "torch": torch, **HELPERS, **constants}
    failures = {number: Failures(loaded.code.kernel.failures) for number, loaded in kernels.items()}
    for name, value in script.names.items():
        scope[name] = (
            NativeRun(value, kernels, failures) if isinstance(value, RunTable) else _resolved(value, constants)
        )
    for number, loaded in kernels.items():
        scope[f"kernel{number}"], scope[f"fail{number}"] = loaded.function, failures[number]
    exec(compile(script.text, "<restride>", "exec"), scope)
    return scope["run"]


def _resolved(value: Any, constants: Mapping[str, Any]) -> Any:
    match value:
        case Global(name):
            return pkgutil.resolve_name(name)
        case Device(name):
            return torch.device(name)
        case Script():
            body = load_script(value, constants, {})
            return Once(lambda *weights: body([*weights])[0])
    return value


def with_launchers(run: Run, functions: Mapping[int, Function], **names: Any) -> Run:
    """The same script, launching through other functions."""
    names |= {f"kernel{number}": function for number, function in functions.items()}
    return types.FunctionType(run.__code__, run.__globals__ | names)
