"""Build and load C++ kernels."""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from torch_backend._emit.source import Source
from torch_backend._runtime import toolchain
from torch_backend._runtime.build import Recipe, build
from torch_backend._runtime.cache import default_folder
from torch_backend._runtime.library import Function, builtin, open_library
from torch_backend._target import CpuTarget, usable_cores
from torch_backend.errors import BuildError

_FLAGS = (
    *("-std=c++17", "-O2", "-pipe", "-fPIC", "-shared"),
    "-w",  # Warnings would crowd an error out of its message.
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
    *("-fno-tree-vectorize", "-fno-tree-slp-vectorize"),  # Vector code is explicit.
)
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_functions: dict[tuple[Path, Recipe, Source], Function] = {}
_homes: dict[int, tuple[ctypes.CDLL, bytes]] = {}  # Each kernel's library, by its address.
_serial_flags: dict[int, ctypes.c_int] = {}  # Each library's `restride_serial`, by its handle.


def load(sources: Sequence[Source], target: CpuTarget) -> list[Function]:
    """Each source's entry point. Raises BuildError."""
    if not sources:
        return []
    folder, how = default_folder(), recipe(target)
    if missing := [source for source in sources if (folder, how, source) not in _functions]:
        for source, function in zip(missing, build(how, missing, _entry_point), strict=True):
            _functions[folder, how, source] = function
    _choose_threads()
    return [_functions[folder, how, source] for source in sources]


def adopt(binaries: Mapping[str, bytes]) -> list[Function]:
    """The entry point of each kernel, from the library that was built for it before."""
    functions = [_entry_point(binary, name) for name, binary in binaries.items()]
    _choose_threads()
    return functions


def binary_of(function: Function) -> bytes:
    return _homes[function.__self__][1]  # type: ignore[attr-defined]


def runner_beside(address: int) -> Function:
    """The function of `csrc/cpu/runs.h`, from the library that has the kernel at `address`."""
    return builtin(_homes[address][0], "restride_run")


def recipe(target: CpuTarget) -> Recipe:
    command = toolchain.cxx_command((*_FLAGS, *target.flags, f"-I{toolchain.include_folder()}"))
    # Python has libc and libm loaded already, and linking against them doubles a small kernel's build time.
    bare = sys.platform == "linux" and not any(word.startswith("-fsanitize") for word in command)
    return Recipe(command, ".cpp", ("-nostdlib", "-lgcc") if bare else ())


def _entry_point(binary: bytes, name: str) -> Function:
    library = open_library(binary)
    try:
        if library._handle not in _serial_flags:
            ctypes.c_void_p.in_dll(library, "restride_torch").value = ctypes.CDLL(torch._C.__file__)._handle
            _serial_flags[library._handle] = ctypes.c_int.in_dll(library, "restride_serial")
        function = builtin(library, name)
        _homes.setdefault(function.__self__, (library, binary))  # type: ignore[attr-defined]
        return function
    except (AttributeError, ValueError) as error:
        raise BuildError(f"a kernel's symbols are not exported ({error}): check the flags in CXX") from error


def _choose_threads() -> None:
    """Kernels use all of torch's pool, or none. It wakes as a whole, so threads left idle would spin away a quota."""
    alone = _forked or usable_cores() == 1
    for serial in list(_serial_flags.values()):
        serial.value = alone


def _started_by_fork() -> bool:
    """Sees a fork that came before this module's import."""
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _leave_thread_pool() -> None:
    """A forked child inherits OpenMP's pool without its threads, and would wait for them for ever."""
    global _forked
    _forked = True
    _choose_threads()


_forked = _started_by_fork()
os.register_at_fork(after_in_child=_leave_thread_pool)
