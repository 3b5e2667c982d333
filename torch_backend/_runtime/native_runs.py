"""A run of launches, as the table that `csrc/cpu/runs.h` goes through."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_backend._emit.python import RunTable
from torch_backend._runtime import cpu
from torch_backend._runtime.kernels import Loaded


class NativeRun:
    """`call(table, position, *words)` gives a status, and `fail(status)` raises what that stands for."""

    def __init__(self, table: RunTable, kernels: Mapping[int, Loaded], failures: Mapping[int, Any]) -> None:
        self._failures: Sequence[Callable[[int], None]] = [failures[number] for number, _ in table.launches]
        words: list[int] = []
        for number, arguments in table.launches:
            address = kernels[number].function.__self__  # type: ignore[attr-defined]
            words += [address, len(arguments), *(part for argument in arguments for part in argument)]
        self._table, self._position = (ctypes.c_int64 * (len(words) + 1))(*words), ctypes.c_int64()
        self.table, self.position = ctypes.addressof(self._table), ctypes.addressof(self._position)
        self.call = cpu.runner_beside(address)

    def fail(self, status: int) -> None:
        self._failures[self._position.value](status)
