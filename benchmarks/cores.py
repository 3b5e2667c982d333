"""Scaling beside eager from one thread to all, and what plans for 32 and 96 cores cost.

Each count of threads has two speeds, eager's and restride's, over eager's on one thread. "work" is the time of the plan
for so many cores over that of the plan for one, both on one thread. "busy" is how many threads its main kernel uses.
"""

import contextlib
import dataclasses
import functools
import uuid
from unittest import mock

import torch
import torch.nn.functional as F
from torch import randint, randn

from benchmarks import common
from torch_backend import _target
from torch_backend._inspect.threads import busy_threads
from torch_backend._inspect.timing import compile_apart, first_call, race
from torch_backend.backend import restride

MANY = 32, 96


def bags(ids, table, offsets=None):
    return F.embedding_bag(ids, table, offsets)


def add_rows(x, index, source):
    return x.index_add(0, index, source)


def block(x, up, down):
    return F.layer_norm(x + F.gelu(x @ up) @ down, x.shape[-1:])


WORKLOADS = {
    "bags": lambda: (bags, randint(50_000, (4096, 20)), randn(50_000, 64)),
    "ragged_bags": lambda: (bags, randint(50_000, (81_920,)), randn(50_000, 64), torch.arange(0, 81_920, 20)),
    "scatter_few_rows": lambda: (add_rows, randn(100, 64), randint(100, (100_000,)), randn(100_000, 64)),
    "scatter_many_rows": lambda: (add_rows, randn(50_000, 64), randint(50_000, (100_000,)), randn(100_000, 64)),
    "histogram": lambda: (add_rows, randn(256), randint(256, (2_000_000,)), randn(2_000_000)),
    "deep_product": lambda: (lambda a, b: a @ b, randn(64, 49_152) / 200, randn(49_152, 96)),
    "square_product": lambda: (lambda a, b: a @ b, randn(768, 768) / 30, randn(768, 768)),
    "one_token": lambda: (block, randn(1, 1024), randn(1024, 4096) / 32, randn(4096, 1024) / 64),
    "feed_forward": lambda: (block, randn(128, 768), randn(768, 3072) / 30, randn(3072, 768) / 60),
    "convolution": lambda: (lambda x, w: F.conv2d(x, w, padding=1), randn(1, 128, 28, 28), randn(128, 128, 3, 3) / 30),
    "softmax": lambda: (lambda x: x.softmax(-1), randn(2048, 1024)),
    "column_sums": lambda: (lambda x: x.sum(0), randn(16_384, 256) / 100),
}


def add_arguments(parser):
    """The common ones are all."""


def run(options):
    most = torch.get_num_threads()
    counts = sorted({most, *(2**n for n in range(most.bit_length()))})

    def measure(make):
        fn, *args = make()
        expected = fn(*args)

        def checked(compiled):
            call = functools.partial(compiled, *args)
            torch.testing.assert_close(first_call(call)[0], expected, rtol=2e-3, atol=2e-3)
            return call

        row, plans = {"threads": {}, "busy": {}}, {}
        for count in counts:
            with pool_of(count):
                ours = checked(compile_apart(fn, backend=options.backend))
                row["threads"][count] = race({"eager": lambda: fn(*args), options.backend: ours}, options.rounds)
        with pool_of(1):
            for cores in (1, *MANY):
                outcomes = []
                with planning_for(cores):
                    plans[cores] = checked(
                        compile_apart(fn, backend=functools.partial(restride, _observe=outcomes.append))
                    )
                schedules = [kernel.code.schedule for each in outcomes for kernel in each.compiled.kernels.values()]
                row["busy"] |= {cores: min(busy_threads(schedules), cores)} if schedules else {}
            seconds = race(plans, options.rounds)
        return row | {"seconds": row["threads"][most], "work": {n: seconds[n] / seconds[1] for n in MANY}}

    def speeds(count):
        def text(row):
            return " / ".join(f"{row['threads'][1]['eager'] / each:.1f}" for each in row["threads"][count].values())

        return text

    columns = {f"{count} threads".rjust(11): speeds(count) for count in counts}
    for cores in MANY:
        columns |= {
            f"work, {cores}": common.cell("work", cores, 1, 2),
            f"busy, {cores}": common.cell("busy", cores, 1, 0),
        }
    table = common.Table(options, columns)
    with torch.no_grad():
        table.fill(WORKLOADS, measure)
    worst = {f"most_work_for_{n}": max(row["work"][n] for row in table.rows.values()) for n in MANY}
    return table.finish(common.speedups(table.rows, options.backend) | worst)


@contextlib.contextmanager
def pool_of(threads):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


@contextlib.contextmanager
def planning_for(cores):
    """As on a machine with so many cores and threads. The fresh key makes restride plan, and not recall a plan."""
    usual = _target.cpu_target
    with (
        mock.patch.object(_target, "cpu_target", lambda name: dataclasses.replace(usual(name), cores=cores)),
        mock.patch.object(torch, "get_num_threads", lambda: cores),
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),
    ):
        yield
