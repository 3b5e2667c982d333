"""From a program to a function: the helpers that its script calls, and the values of the script's other names."""

import ctypes
import functools
import hashlib
import math
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_backend._ir import program as ir
from torch_backend._ir.executable import Executable
from torch_backend._ir.names import Device, Global, resolve
from torch_backend._runtime import allocation, conform
from torch_backend._runtime.native import NativeRun, native_run
from torch_backend._runtime.once import Frozen, Preparation, Results
from torch_backend._runtime.python import GpuLaunches, Mode, print_program

Run = Callable[[list[Any]], Any]
# Makes a function from the weights of all the preparations to their results, which it keeps.
Keeper = Callable[[Sequence[Preparation]], Callable[..., Results]]


def empty_on(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def tracked_view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def bounds(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class _Report(threading.local):
    """Where the calling thread's kernels leave the details of a failure: `Report` in csrc/runtime/run.h."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * 4)()
        self.address = ctypes.addressof(self.words)

    @property
    def launch(self) -> int:
        return self.words[3]


_report = _Report()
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
    "report": _report,
}


class Loader:
    """Loads an executable's program, or another form of it. `functions` are its kernels, by launch number."""

    def __init__(self, executable: Executable, functions: Mapping[int, Any], keep: Keeper = Frozen) -> None:
        self._executable, self._functions, self._keep = executable, functions, keep

    def load(self, program: ir.Program, mode: Mode = "native") -> Callable[..., Any]:
        script = print_program(program, mode)
        scope = {"math": math, "torch": torch, **HELPERS, **self._executable.constants}
        scope |= {"kernels": self._functions, "fail": self._fail}
        scope |= {name: self._value_of(x) for name, x in script.names.items()}
        exec(_compiled(script.text), scope)
        return scope.pop("run")  # Or the function and its globals would form a cycle.

    def _value_of(self, x: Any) -> Any:
        match x:
            case Global(name):
                return resolve(name)
            case Device(name):
                return torch.device(name)
            case ir.Body(program):
                return self.load(program)
            case NativeRun():
                return native_run(x, self._functions)
            case GpuLaunches(launches):
                kernels = [(self._functions[number], arguments) for number, arguments in launches]
                return kernels[0][0].joined(kernels)
            case ir.Fetch(_, results):
                return self._keep([*map(self.preparation, results)])
        return x

    def preparation(self, cached: ir.Cached) -> Preparation:
        text, body = repr(cached.body), functools.cache(functools.partial(self.load, cached.body))
        objects = [id(x) for name, x in self._executable.constants.items() if repr(name) in text]
        recipe = hashlib.sha256(text.encode()).digest(), *objects
        return Preparation(lambda *weights: body()([*weights])[0], recipe, len(cached.weights), not objects)

    def _fail(self, status: int, number: int) -> None:
        if status < 0:
            raise MemoryError("restride: a kernel could not allocate its working memory")
        kind, message = self._executable.launches[number].failures[status - 1]
        raise kind(message.format(*_report.words))


@functools.lru_cache(64)  # Equal layers prepare their weights with equal scripts.
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<restride>", "exec")
