"""From a call's sizes and pointers to the variant that runs, its grid and its parameters."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._emit.cuda import CudaSource
from torch_backend._ir.schedule import Schedule
from torch_backend._schedule.cuda.variant import CudaVariant
from torch_backend._symbolic.index import Div, Extent, Index, Pick, Sum

_MISALIGNMENT = bytes(byte % 16 for byte in range(256))
_REMEMBERED = 256


class GridLaunch(NamedTuple):
    variant: int
    grid: tuple[int, int, int]
    threads: int
    scratch_bytes: tuple[int, ...]
    values: bytes  # The end of the function's argument, after the pointers to the buffers and to the scratch memory.


class Launches:
    def __init__(self, schedule: Schedule[CudaVariant], source: CudaSource) -> None:
        self.schedule, self.source = schedule, source
        self.pointer_bytes = 8 * len(schedule.kernel.buffers)
        self.argument_bytes = self.pointer_bytes + 8 * len(schedule.kernel.sizes)
        words = self.argument_bytes // 8 + bool(schedule.kernel.failures)
        self.pack = struct.Struct(f"{words}q").pack
        self._remembered = functools.lru_cache(_REMEMBERED)(self._choose)

    def of(self, packed: bytes) -> GridLaunch | None:
        """None if there is nothing to do."""
        misalignments = packed[: self.pointer_bytes : 8].translate(_MISALIGNMENT)
        return self._remembered(misalignments, packed[self.pointer_bytes : self.argument_bytes])

    def _choose(self, misalignments: bytes, sizes: bytes) -> GridLaunch | None:
        kernel = self.schedule.kernel
        value = _Evaluation(zip(kernel.sizes, struct.unpack(f"{len(kernel.sizes)}q", sizes), strict=True))
        if any(value[axis.extent] <= 0 for axis in kernel.outer):
            return None
        offsets = dict(zip(kernel.buffers, misalignments, strict=True))
        number, variant = next(
            (number, variant)
            for number, variant in enumerate(self.schedule.variants)
            if all(offsets.get(buffer, 0) % width == 0 for buffer, width in variant.aligned)
            and all(value[size] == fixed for size, fixed in variant.sizes.items())
            and all(value[condition] >= 0 for condition in variant.requires)
        )
        x, y, z, *_ = *(value[count] for count in variant.grid), 1, 1
        scratch = tuple(value[length] * buffer.dtype.itemsize for buffer, length in variant.scratch)
        words = [
            value[extent] if kind == "value" else division_constants(value[extent], variant.index_bits)[kind]
            for kind, extent in self.source.signatures[number]
        ]
        return GridLaunch(number, (x, y, z), variant.threads, scratch, pack(words or [0]))


def division_constants(divisor: int, bits: int) -> dict[str, int]:
    """For `divide` in csrc/cuda/arithmetic.cuh. A divisor is below 1 only where the quotient is never used."""
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    return {"magic": (1 << bits) * ((1 << shift) - divisor) // divisor + 1, "shift": shift}


def pack(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}Q", *(word % 2**64 for word in words))


class _Evaluation(dict[Extent, int]):
    """Extents' values, starting from those of the sizes."""

    def __missing__(self, x: Extent) -> int:
        match x:
            case Sum():
                value = sum(factor * math.prod(self[atom] for atom in atoms) for atoms, factor in x.terms)
            case Div():
                value = self[x.dividend] // (self[x.divisor] or 1)
            case Pick():
                value = self[x.then if self[x.condition] >= 0 else x.otherwise]
            case _:
                assert not isinstance(x, Index), f"{x} is not known at launch"
                value = x
        self[x] = value
        return value
