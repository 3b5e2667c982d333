"""How compile time and memory grow with the size of a graph: `python -m benchmarks.scaling [GRAPH ...]`.

Each row runs in a fresh process with an empty cache. Times are CPU seconds, so a busy machine changes them little.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.workloads.chains import CHAINS, Workload


def many_ops(count: int) -> Workload:
    """Five ops a step. Each step has constants of its own, so no two kernels are alike."""

    def fn(x: torch.Tensor) -> torch.Tensor:
        y = x
        for step in range(count // 5):
            y = (y.t() * (0.5 + step / count) + x).clamp(-2, 2).flip(step % 2)
        return y

    return fn, (torch.randn(48, 48),)


def wide_cat(count: int) -> Workload:
    return lambda *parts: torch.cat(parts, 1) * 2, tuple(torch.randn(4, 1 + n % 7) for n in range(count))


def pads_and_rolls(count: int) -> Workload:
    def fn(x: torch.Tensor) -> torch.Tensor:
        for step in range(count // 2):
            x = F.pad(x, (1, 0, 0, step % 2), value=step).roll(2 + step % 5, step % 2)
        return x

    return fn, (torch.randn(20, 30),)


GRAPHS: dict[str, Callable[[int], Workload]] = {make.__name__: make for make in (many_ops, wide_cat, pads_and_rolls)}
GRAPHS |= CHAINS
SIZES = {"many_ops": (500, 5000), "wide_cat": (100, 1000), "pads_and_rolls": (10, 100, 1000)}
SIZES |= dict.fromkeys(CHAINS, (64, 256))


def _measure(name: str, count: int) -> str:
    from torch_backend._capture import capture

    compile_graph, spent = capture.compile_graph, []

    def timed(*args: Any) -> Any:
        before = os.times()
        compiled = compile_graph(*args)
        spent.append(([b - a for a, b in zip(before, os.times())], len(compiled.kernels)))
        return compiled

    with tempfile.TemporaryDirectory() as os.environ["RESTRIDE_CACHE_DIR"]:
        torch.compile(lambda x: x + 1, backend="restride")(torch.ones(3))  # Imports are not part of the growth.
        (fn, args), start = GRAPHS[name](count), resource.getrusage(resource.RUSAGE_SELF)
        with mock.patch.object(capture, "compile_graph", timed):
            result = torch.compile(fn, backend="restride", options={"strict": True})(*args)
    end = resource.getrusage(resource.RUSAGE_SELF)
    torch.testing.assert_close(result, fn(*args))
    (((user, system, child_user, child_system, _), launches),) = spent
    tracing = end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime - user - system
    times = f"{tracing:>11.2f}{user + system:>12.2f}{child_user + child_system:>8.2f}"
    return f"{name:<20}{count:>6}{launches:>10}{times}{(end.ru_maxrss - start.ru_maxrss) / 1024:>10.0f}"


def main() -> None:
    print(f"{'graph':<20}{'size':>6}{'launches':>10}{'tracing s':>11}{'restride s':>12}{'C++ s':>8}{'more MB':>10}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or GRAPHS:
            for count in SIZES[name]:
                print(pool.apply(_measure, (name, count)), flush=True)


if __name__ == "__main__":
    main()
