"""Time each kernel on its real operands, in turns with a copy of as many bytes."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torch_backend._inspect.report.facts import Timing, bytes_moved
from torch_backend._ir.graph import FusedGraph, FusedKernel
from torch_backend._observe.watch import Watcher, unobserved
from torch_backend._runtime.library import Function

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 50, 0.02


class Timer(Watcher):
    """Fills `timings`, by step. The last launch is the one that counts, so results are as without it."""

    def __init__(self, fused: FusedGraph, timings: dict[int, Timing]) -> None:
        self._fused, self._timings = fused, timings
        self._variables: Mapping[str, Any] = {}

    @contextlib.contextmanager
    def step(self, number: int, variables: Mapping[str, Any]) -> Iterator[None]:
        self._variables = variables
        yield

    @unobserved()
    def launch(self, number: int, function: Function, *words: int) -> int:
        launch = self._fused.steps[number]
        assert isinstance(launch, FusedKernel)
        if number in self._timings:
            return function(*words)
        # What a kernel updates in place is put back before each launch. `.data` keeps autograd from seeing that.
        updated = {store.buffer for store in launch.kernel.stores} & {load.buffer for load in launch.kernel.loads}
        saved = [(tensor, tensor.clone()) for tensor in (self._variables[buffer.name].data for buffer in updated)]
        elements = max(1, bytes_moved(launch, self._fused.memory) // 8)
        source, target = torch.ones(2, elements, dtype=torch.int32, device=launch.device)
        ours: list[float] = []
        copies: list[float] = []
        while len(ours) < _LEAST_ROUNDS or (len(ours) < _MOST_ROUNDS and sum(ours) < _SECONDS):
            copies.append(_timed(lambda: target.copy_(source), launch.device)[1])
            for tensor, original in saved:
                tensor.copy_(original)
            status, seconds = _timed(lambda: function(*words), launch.device)
            if status:
                return status
            ours.append(seconds)
        self._timings[number] = Timing(statistics.median(ours), statistics.median(copies))
        return 0


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start
