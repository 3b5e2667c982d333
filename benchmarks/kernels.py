"""Time fused kernels beside eager, Inductor and a plain copy.

"copy" is Tensor.copy_ moving as many bytes as a row's inputs and outputs hold. That is the practical limit, unless the
row reads only part of an input or is bound by arithmetic. "best peer" is the faster of eager and Inductor.
"""

import functools
import statistics

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import common
from benchmarks.workloads import SETS
from torch_backend._inspect.timing import compile_apart, first_call, race

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def add_arguments(parser):
    parser.add_argument("--set", choices=SETS, default="main", help="which workloads (default: main)")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    common.add_tuning_argument(parser)
    parser.add_argument("--scale", type=int, default=1, help="multiply batch sizes; 32 is well past a GPU's L2 cache")


def run(options):
    table = common.Table(options, columns(options))
    table.fill(SETS[options.set], lambda workload: measure(*workload(options.scale), options, options.dynamic))
    fused = statistics.mean(not row["left"] for row in table.rows.values())
    return table.finish(common.speedups(table.rows, options.backend) | {"share_fused": fused}, "share_of_copy")


def columns(options):
    timed = ["eager", *common.backends(options), *common.tuned(options), "copy"]
    return {
        "MB": lambda row: f"{row['bytes'] / 1e6:.1f}",
        **{f"{name} us": common.cell("seconds", name, 1e6, 0) for name in timed},
        "vs best peer": common.versus_best_peer(options.backend),
        "of copy": lambda row: f"{row['seconds']['copy'] / row['seconds'][options.backend]:.0%}",
        "left to ATen": lambda row: " ".join(row["left"]),
    }


def measure(fn, args, options, dynamic=False):
    args = [arg.detach().to(options.device).requires_grad_(arg.requires_grad) for arg in args]
    leaves = [arg for arg in args if arg.requires_grad]
    tangents = [torch.randn_like(fn(*args))] if leaves else []

    def both_ways(fn):
        output = fn(*args)
        return output, torch.autograd.grad(output, leaves, tangents)

    def bind(fn):
        return functools.partial(both_ways, fn) if leaves else functools.partial(fn, *args)

    with torch.set_grad_enabled(bool(leaves)):
        calls, first_calls = {"eager": bind(fn)}, {}
        expected = calls["eager"]()
        for name in common.backends(options):
            calls[name] = bind(compile_apart(fn, backend=name, dynamic=dynamic, fullgraph=True))
            got, first_calls[name] = first_call(calls[name])
        assert_same(got, expected)
        for name in common.tuned(options):
            calls[name] = bind(compile_apart(fn, backend=options.backend, mode=name, dynamic=dynamic, fullgraph=True))
            got, first_calls[name] = first_call(calls[name])
            assert_same(got, expected)
        moved = sum(tensor.nbytes for tensor in (*args, *tangents, *tree_leaves(expected)))
        del got, expected
        source = torch.rand(max(1, moved // 8), device=options.device)
        calls["copy"] = functools.partial(torch.empty_like(source).copy_, source)
        seconds, left = race(calls, options.rounds), common.left_to_aten(calls[options.backend])
    return {"seconds": seconds, "first_call": first_calls, "bytes": moved, "left": left}


def assert_same(got, expected):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not torch.equal(ours, theirs) or ours.dtype != theirs.dtype:  # Quick, and takes no memory.
            tolerance = TOLERANCE.get(theirs.dtype, 0)
            # A sum over a batch rounds in proportion to its terms, however small it comes out.
            scale = max(1.0, theirs.detach().float().nan_to_num(0, 0, 0).abs().mean().item())
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
