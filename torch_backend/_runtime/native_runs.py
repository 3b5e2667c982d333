"""A run of launches, as the table that `csrc/cpu/runs.h` goes through, or as one call of `cuda/runs.py`."""

import copy
import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_backend._ir.executable import RunTable
from torch_backend._runtime import cpu
from torch_backend._runtime.library import Function


class _Position(threading.local):
    """Where a run leaves the position of the launch that failed. Each calling thread has its own."""

    def __init__(self) -> None:
        self.cell = ctypes.c_int64()
        self.address = ctypes.addressof(self.cell)


class NativeRun:
    """`call(table, position.address, *words)` gives a status, and `fail(status)` raises what that stands for."""

    def __init__(self, table: RunTable, functions: Mapping[int, Function], failures: Mapping[int, Any]) -> None:
        self._launches = table.launches
        self._failures: Sequence[Callable[[int], None]] = [failures[number] for number, _ in table.launches]
        self.table, self.position = 0, _Position()
        if joined := getattr(functions[table.launches[0][0]], "joined", None):  # On a GPU, it raises its own errors.
            self.call = joined([(functions[number], arguments) for number, arguments in table.launches])
            return
        words: list[int] = []
        for number, arguments in table.launches:
            address = functions[number].__self__  # type: ignore[attr-defined]
            words += [address, len(arguments), *(part for argument in arguments for part in argument)]
        self._table = (ctypes.c_int64 * (len(words) + 1))(*words)
        self.table = ctypes.addressof(self._table)
        self.call = cpu.runner_beside(address)

    def fail(self, status: int) -> None:
        self._failures[self.position.cell.value](status)

    def through(self, functions: Mapping[int, Function]) -> "NativeRun":
        """The same run, with each launch made from Python."""

        def call(*words: int) -> int:
            for position, (number, arguments) in enumerate(self._launches):
                if status := functions[number](*(words[word] + addend for word, addend in arguments)):
                    self.position.cell.value = position
                    return status
            return 0

        other = copy.copy(self)
        other.call = call
        return other
