"""Build and load C++ kernels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch_backend._emit.source import Source
from torch_backend._runtime import host
from torch_backend._runtime.build import Recipe, build, cpu_recipe
from torch_backend._runtime.cache import default_folder
from torch_backend._runtime.library import Function, open_library
from torch_backend._target import CpuTarget

_functions: dict[tuple[Path, Recipe, Source], Function] = {}
_binaries: dict[int, bytes] = {}  # Each kernel's library, by the kernel's address.


def load(sources: Sequence[Source], target: CpuTarget) -> list[Function]:
    """Each source's entry point. Raises BuildError."""
    if not sources:
        return []
    folder, how = default_folder(), cpu_recipe(target)
    if missing := [source for source in sources if (folder, how, source) not in _functions]:
        for source, function in zip(missing, build(how, missing, _entry_point), strict=True):
            _functions[folder, how, source] = function
    host.choose_threads()
    return [_functions[folder, how, source] for source in sources]


def adopt(names: Sequence[str], code: Mapping[str, bytes]) -> list[Function]:
    """The entry point of each kernel, from the libraries that were stored `with_runtime`."""
    host.runtime(code[host.SOURCE.name])
    host.choose_threads()
    return [_entry_point(code[name], name) for name in names]


def with_runtime(code: Mapping[str, object]) -> dict[str, object]:
    """What a process with no compiler needs to run these kernels."""
    has_libraries = any(isinstance(each, bytes) for each in code.values())
    return {**code, host.SOURCE.name: host.runtime().binary} if has_libraries else {**code}


def binary_of(function: Function) -> bytes:
    return _binaries[function.__self__]  # type: ignore[attr-defined]


def _entry_point(binary: bytes, name: str) -> Function:
    library, runtime = open_library(binary), host.runtime()
    runtime.attach(library)
    function = runtime.function(library, name)
    _binaries.setdefault(function.__self__, binary)  # type: ignore[attr-defined]
    return function
