"""Sweep one workload of each family from 1 KB to 1 GB of input, at one thread and at all.

Each size is timed with extents that are powers of two ("even") and with extents one past those ("odd"). Rows are named
like transpose/odd/2t/16384KB. Set RESTRIDE_TARGET=avx2 to sweep that target.
"""

import itertools
import math

import torch
import torch.nn.functional as F

from benchmarks import common, kernels
from benchmarks.workloads.main import rotate_half

FAMILIES = {
    "pad": lambda x: (lambda x: F.pad(x, (1, 1, 1, 1)), (x,)),
    "resize": lambda x: (rotate_half, (x,)),
    "broadcast": lambda x: (lambda x, scale: x * scale + 1, (x, torch.rand(len(x), 1))),
    "transpose": lambda x: (lambda x: x.t().contiguous(), (x,)),
}


def add_arguments(parser):
    parser.add_argument("--largest", type=float, default=1024, metavar="MB", help="the largest input (default: 1024)")
    parser.set_defaults(inductor=False, rounds=5)


def run(options):
    all_threads = torch.get_num_threads()
    thread_counts = sorted({1, all_threads}) if options.device == "cpu" else [all_threads]
    sizes = [4**power for power in range(16) if 4**power <= options.largest * 1024]
    cases = {
        f"{family}/{extents}/{threads}t/{kilobytes}KB": (family, extents, threads, kilobytes)
        for threads, family, extents, kilobytes in itertools.product(thread_counts, FAMILIES, ("even", "odd"), sizes)
    }

    def measure(case):
        family, extents, threads, kilobytes = case
        side = math.isqrt(kilobytes * 1024 // 4) + (extents == "odd")
        torch.set_num_threads(threads)
        try:
            row = kernels.measure(*FAMILIES[family](torch.rand(side, side)), options)
        finally:
            torch.set_num_threads(all_threads)
        return row | {"family": family, "extents": extents, "threads": threads, "kilobytes": kilobytes}

    table = common.Table(options, kernels.columns(options))
    table.fill(cases, measure)
    return table.finish(common.speedups(table.rows, options.backend), "bandwidth")
