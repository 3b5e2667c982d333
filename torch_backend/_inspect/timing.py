"""Time calls fairly, and measure the memory that they take."""

import itertools
import os
import random
import statistics
import time
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_backend._runtime.ninja import unbound

Call = Callable[[], Any]
_twins = itertools.count()


def compile_apart(fn: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Compile `fn` behind a code object of its own, so that Dynamo shares no cache and no shape history."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    inner = fn if isinstance(fn, types.FunctionType) and not fn.__dict__ and not fn.__kwdefaults__ else run
    code = inner.__code__.replace(co_name=f"{inner.__code__.co_name}_{next(_twins)}")
    twin = types.FunctionType(code, inner.__globals__, code.co_name, inner.__defaults__, inner.__closure__)
    return torch.compile(twin, **settings)


def first_call(call: Call) -> tuple[Any, float]:
    """The result and the seconds of a call that compiles. Compilers get every core, even under OMP_PROC_BIND."""
    start = time.perf_counter()
    with unbound():
        result = call()
    _wait()
    return result, time.perf_counter() - start


def race(calls: Mapping[str, Call], rounds: int = 9, slot: float = 0.015) -> dict[str, float]:
    """Median seconds of each call. They take turns of about `slot` seconds, so that drift hits all alike.

    The order is shuffled, since a call is slower for a while after one that has emptied the caches.
    """
    repeats = {name: max(1, int(slot / seconds_per_call(call, 2))) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random()  # Leaves the program's own random state alone.
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(seconds_per_call(calls[name], repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that torch's allocator holds during `call`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints its own start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def seconds_per_call(call: Call, repeats: int) -> float:
    call()
    _wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _wait()
    return (time.perf_counter() - start) / repeats


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
