"""Run the emitted CUDA text on the host, through csrc/emulator/. It is a tool for tests, and slow."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_char, c_char_p, c_int64, c_void_p
from typing import Any

import torch

from torch_backend._emit.source import Source
from torch_backend._runtime import toolchain
from torch_backend._runtime.build import Recipe, build
from torch_backend._runtime.cuda.launches import Launches, pack
from torch_backend._runtime.library import Function, open_library
from torch_backend.errors import RestrideError

_FLAGS = ("-std=c++17", "-pipe", "-fPIC", "-shared", "-ffp-contract=off", "-fno-exceptions", "-fno-strict-aliasing")
_MACHINE = Source("restride_emulate", '#include "emulator/machine.h"\n')
_FAULT = -1
_running = threading.Lock()  # The machine and the kernels' shared memory are static.


class EmulatorFault(RestrideError):
    """A kernel did what a GPU would fault on, hang on, or get wrong."""


class _Launch(ctypes.Structure):
    _fields_ = [
        *(("thread", c_void_p), ("arguments", c_char_p), ("grid", c_int64 * 3), ("threads", c_int64)),
        *(("buffer_count", c_int64), ("buffers", c_char_p), ("details", c_int64 * 3), ("fault", c_char * 200)),
    ]


class Emulated:
    """An emulated `__global__` function."""

    def __init__(self, name: str, library: ctypes.CDLL, machine: Any) -> None:
        self._name, self._machine = name, machine
        self._thread = ctypes.cast(library[f"{name}_thread"], c_void_p)

    def run(
        self, grid: Sequence[int], threads: int, argument: bytes, buffers: Sequence[Sequence[int]]
    ) -> tuple[int, bytes]:
        """The status and the details of a failed check. Each of `buffers` is a pointer and its storage's two ends."""
        table = pack([address for buffer in buffers for address in buffer])
        launch = _Launch(self._thread, argument, tuple(grid), threads, len(buffers), table)
        with _running:
            status = self._machine(ctypes.byref(launch))
        if status == _FAULT:
            raise EmulatorFault(f"emulated kernel {self._name}, {launch.fault.decode()}")
        return status, bytes(launch.details)


def functions(sources: Sequence[tuple[Source, Sequence[str]]]) -> list[list[Emulated]]:
    """The named functions of each source. Its text is unchanged, and an entry point for each function follows it."""
    (machine,) = build(_recipe("-O1"), [_MACHINE], lambda binary, name: open_library(binary)[name])
    texts = [Source(s.name, s.text + "".join(f"RESTRIDE_EMULATE({name})\n" for name in names)) for s, names in sources]
    recipe = _recipe("-O0", "-DRESTRIDE_EMULATOR", "-fvisibility=hidden", "-Wno-unknown-pragmas")
    libraries = build(recipe, texts, lambda binary, _: open_library(binary))
    return [
        [Emulated(name, lib, machine) for name in names] for (_, names), lib in zip(sources, libraries, strict=True)
    ]


def load(kernels: Sequence[Launches]) -> list[Function]:
    named = [(k.source, [k.source.function(number) for number in range(len(k.schedule.variants))]) for k in kernels]
    return [_launcher(kernel, built) for kernel, built in zip(kernels, functions(named), strict=True)]


def _recipe(*flags: str) -> Recipe:
    return Recipe(toolchain.cxx_command((*_FLAGS, *flags, f"-I{toolchain.include_folder()}")), ".cpp")


def _launcher(kernel: Launches, built: Sequence[Emulated]) -> Function:
    count = kernel.pointer_bytes // 8

    def launcher(*words: int) -> int:
        """After a kernel's own words come the two ends of each buffer's storage."""
        launch = kernel.of(kernel.pack(*words[: -2 * count]))
        if launch is None:
            return 0
        buffers = list(zip(words[:count], words[-2 * count :: 2], words[-2 * count + 1 :: 2], strict=True))
        scratch = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in launch.scratch_bytes]
        buffers += [(tensor.data_ptr(), tensor.data_ptr(), tensor.data_ptr() + len(tensor)) for tensor in scratch]
        argument = pack([pointer for pointer, _, _ in buffers]) + launch.values
        status, details = built[launch.variant].run(launch.grid, launch.threads, argument, buffers)
        if status:
            ctypes.memmove(words[kernel.argument_bytes // 8], details, len(details))
        return status

    return launcher
