"""Time what a backend costs besides its kernels.

cold: seconds for the first calls of three workloads, in a new process with empty caches. warm: the same in a second
process. Both are above backend="aot_eager", which only traces. call: microseconds for one tiny kernel. chain: for
twenty tiny kernels between twenty tiny matmuls.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks import common, kernels
from benchmarks.workloads import main
from torch_backend._inspect.timing import compile_apart, first_call, race
from torch_backend._runtime.ninja import unbound


def add_arguments(parser):
    """The common ones are all."""


def one_kernel(x, w):
    return F.pad(x, (1, -1)) + 1


def chain(x, w):
    for _ in range(20):
        x = torch.tanh(F.pad(x @ w, (1, -1)))
    return x


def run(options):
    backends = common.backends(options)
    with tempfile.TemporaryDirectory() as scratch:

        @functools.cache
        def tracing():
            return min(in_new_process("aot_eager", options.device, scratch) for _ in range(2))

        @functools.cache
        def first_calls(process):
            if process > 1:
                first_calls(process - 1)
            seconds = {name: in_new_process(name, options.device, scratch) - tracing() for name in backends}
            return {"unit": "s", "cost": seconds}

        cases = {"cold": lambda: first_calls(1), "warm": lambda: first_calls(2)}
        cases |= {"call": lambda: per_call(one_kernel, options), "chain": lambda: per_call(chain, options)}
        columns = {name: common.cell("cost", name, 1, 2) for name in ("eager", *backends)}
        table = common.Table(options, {"unit": lambda row: row["unit"], **columns})
        table.fill(cases, lambda case: case())
    costs = {name: row["cost"] for name, row in table.rows.items() if options.inductor}
    return table.finish({f"{name}_share_of_inductor": c[options.backend] / c["inductor"] for name, c in costs.items()})


def in_new_process(backend, device, scratch):
    env = os.environ | common.caches_in(scratch)
    with unbound():
        command = [sys.executable, "-m", "benchmarks.startup", backend, device]
        return float(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[1]).split()[-1])


@torch.no_grad()
def per_call(fn, options):
    args = torch.randn(2, 16, device=options.device), torch.randn(16, 16, device=options.device) / 4
    calls = {"eager": functools.partial(fn, *args)}
    for name in common.backends(options):
        calls[name] = functools.partial(compile_apart(fn, backend=name), *args)
        kernels.assert_same(first_call(calls[name])[0], fn(*args))
    return {"unit": "us", "cost": {name: seconds * 1e6 for name, seconds in race(calls, options.rounds).items()}}


def time_first_calls(backend, device):
    seconds = 0
    for workload in (main.resize_rope, main.transpose_swin_windows, main.pad_circular_laplacian):
        fn, args = workload(1)
        args = [arg.to(device) for arg in args]
        seconds += first_call(lambda fn=fn, args=args: torch.compile(fn, backend=backend)(*args))[1]
    return seconds


if __name__ == "__main__":
    print(time_first_calls(*sys.argv[1:]))
