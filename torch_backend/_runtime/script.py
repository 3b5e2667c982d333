"""From a printed script to a function: the helpers that it calls, and the values of its other names."""

import ctypes
import functools
import math
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_backend._ir.executable import Executable, RunTable, Script, Subroutine
from torch_backend._ir.names import Device, Global, resolve
from torch_backend._runtime import allocation, conform
from torch_backend._runtime.library import Function
from torch_backend._runtime.native_runs import NativeRun
from torch_backend._runtime.once import Once

Run = Callable[[list[Any]], Any]
# Given a function of frozen weights and its script, one that keeps its result.
Keeper = Callable[[Callable[..., Any], Script], Callable[..., Any]]


def empty_on(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def tracked_view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def bounds(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Failures(threading.local):
    """Raises what a kernel's status stands for, with the details that it left at the calling thread's `address`."""

    def __init__(self, failures: Sequence[tuple[type[Exception], str]]) -> None:
        self._failures = failures
        self._details = (ctypes.c_int64 * 3)()
        self.address = ctypes.addressof(self._details)

    def __call__(self, status: int) -> None:
        if status < 0:
            raise MemoryError("restride: a kernel could not allocate its working memory")
        kind, message = self._failures[status - 1]
        raise kind(message.format(*self._details))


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


def load_script(executable: Executable, functions: Mapping[int, Function], keep: Keeper | None = None) -> Run:
    """`functions` are by launch number. By default, a kept result is renewed when its weights change."""
    failures = {number: Failures(launch.failures) for number, launch in executable.launches.items()}

    def value_of(x: Any) -> Any:
        match x:
            case Global(name):
                return resolve(name)
            case Device(name):
                return torch.device(name)
            case RunTable():
                return NativeRun(x, functions, failures)
            case Subroutine(script):
                return define(script, launchers)
            case Script():
                body = define(x, {})
                return (keep or once)(lambda *weights: body([*weights])[0], x)
        return x

    def once(compute: Callable[..., Any], script: Script) -> Once:
        has_objects = any(name in script.text for name in executable.constants)  # Which no text describes.
        return Once(compute, object() if has_objects else repr(script))

    def define(script: Script, names: Mapping[str, Any]) -> Run:
        scope = {"math": math, "torch": torch, **HELPERS, **executable.constants, **names}
        scope |= {name: value_of(x) for name, x in script.names.items()}
        exec(_compiled(script.text), scope)
        return scope["run"]

    launchers: dict[str, Any] = {f"kernel{number}": function for number, function in functions.items()}
    launchers |= {f"fail{number}": fail for number, fail in failures.items()}
    return define(executable.script, launchers)


@functools.lru_cache(64)  # Equal layers prepare their weights with equal scripts.
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<restride>", "exec")


def with_launchers(run: Run, functions: Mapping[int, Function], **names: Any) -> Run:
    """The same script, launching through other functions."""
    names |= {f"kernel{number}": function for number, function in functions.items()}
    names |= {name: x.through(functions) for name, x in run.__globals__.items() if isinstance(x, NativeRun)}
    return types.FunctionType(run.__code__, run.__globals__ | names)
