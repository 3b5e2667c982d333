"""A run of launches on a GPU as one native call, through `csrc/cuda/launch.h`.

Variants and grids depend only on the sizes and on the pointers' alignments, so a table is kept for each set of those.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._emit.source import Source
from torch_backend._runtime import host
from torch_backend._runtime.build import build, cpu_recipe
from torch_backend._runtime.cuda import driver
from torch_backend._runtime.cuda.launches import Launches, pack
from torch_backend._runtime.library import Function, open_library
from torch_backend._target import cpu_target
from torch_backend.errors import BuildError

Argument = tuple[int, int]  # The position of a word of the call, and an addend.
_NATIVE = Source("restride_launch", '#include "cuda/launch.h"\n')
_SCRATCH, _ZERO, _FIRST = 2, 3, 4  # Among the native call's words, after the table and the stream.
_POSITION_BITS, _ALIGNMENT, _SCRATCH_ALIGNMENT, _REMEMBERED = 16, 16, 256, 256


@dataclass(frozen=True)
class _Step:
    function: ctypes.c_void_p
    name: str
    grid: tuple[int, int, int]
    threads: int
    argument: list[Argument]


@functools.cache
def native_launcher() -> Function | None:
    """None where there is no C++ compiler, as NVRTC needs none. Each launch then goes through ctypes."""
    try:
        (library,) = build(cpu_recipe(cpu_target("generic")), [_NATIVE], lambda binary, _: open_library(binary))
        return host.runtime().function(library, _NATIVE.name)
    except BuildError:
        return None


def launcher(kernels: Sequence[tuple[Launches, Sequence[ctypes.c_void_p], Sequence[Argument]]], index: int) -> Function:
    context, device, native = driver.context(driver.LIBRARY, index), torch.device("cuda", index), native_launcher()
    masks: dict[int, int] = {}
    for kernel, _, arguments in kernels:
        for n, (word, _) in enumerate(arguments[: kernel.argument_bytes // 8]):
            masks[word] = masks.get(word, 0) | (_ALIGNMENT - 1 if 8 * n < kernel.pointer_bytes else 2**64 - 1)
    count, mask = max(masks) + 1, sum(bits << 64 * word for word, bits in masks.items())
    layout = struct.Struct(f"{count}q")

    @functools.lru_cache(_REMEMBERED)
    def plan(key: int) -> tuple[list[_Step], int, Any, int]:
        words, steps, scratch = layout.unpack(key.to_bytes(layout.size, "little")), [], 0
        for kernel, functions, arguments in kernels:
            own = arguments[: kernel.argument_bytes // 8]
            if launch := kernel.of(pack([words[word] + addend for word, addend in own])):
                argument = [(_FIRST + word, addend) for word, addend in own[: kernel.pointer_bytes // 8]]
                for size in launch.scratch_bytes:
                    argument.append((_SCRATCH, scratch))
                    scratch += size + -size % _SCRATCH_ALIGNMENT
                argument += [(_ZERO, value) for (value,) in struct.iter_unpack("q", launch.values)]
                name = f"{kernel.source.function(launch.variant)} ({kernel.schedule.variants[launch.variant].tactic})"
                steps.append(_Step(functions[launch.variant], name, launch.grid, launch.threads, argument))
        rows = context.for_native_code()
        for x in steps:
            rows += [
                x.function.value or 0,
                *x.grid,
                x.threads,
                len(x.argument),
                *(n for pair in x.argument for n in pair),
            ]
        table = (ctypes.c_int64 * (len(rows) + 1))(*rows)
        return steps, scratch, table, ctypes.addressof(table)

    def launch(*words: int) -> int:
        steps, scratch_bytes, _table, address = plan(int.from_bytes(layout.pack(*words[:count]), "little") & mask)
        # Freed on return: the allocator gives it only to later work on the same stream.
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else None
        stream = torch._C._cuda_getCurrentRawStream(index)
        given = address, stream, 0 if scratch is None else scratch.data_ptr(), 0, *words
        if native is None:
            for step in steps:
                argument = pack([given[word] + addend for word, addend in step.argument])
                context.launch(step.function, step.name, step.grid, step.threads, stream, argument)
        elif steps and (status := native(*given)):
            error, position = divmod(status, 1 << _POSITION_BITS)
            step = steps[position]
            context.check(error, f"launching kernel {step.name} with {step.grid} blocks of {step.threads} threads")
        return 0

    return launch
