"""Long chains of writes, joins and views give eager's results, and the work to compile them grows with their length."""

import math
import random
import sys

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from support import agrees_on_calls, agrees_with_eager

from benchmarks.workloads.chains import CHAINS, STEPS, in_sequence
from torch_backend._compile import generate_graph
from torch_backend._context import Context
from torch_backend._options import parse
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._target import cpu_target_names

TARGETS = (cpu_target_names()[-1], "cuda-emulator")
QUICK = ("rows", "nested_lookups")


def pytest_generate_tests(metafunc):
    if "chain" in metafunc.fixturenames:
        names = list(CHAINS) if metafunc.config.getoption("--long") else QUICK
        metafunc.parametrize("chain", [CHAINS[name] for name in names], ids=names)


def traced(fn, args):
    graphs = []
    aot_function(fn, lambda graph, _: graphs.append(graph) or make_boxed_func(graph))(*args)
    return graphs[0]


def calls_to_generate(graph, most=math.inf):
    """Python calls in all passes from lowering to printing. It fails past `most`, so that it cannot hang."""
    calls, before = 0, sys.gettrace()

    def count(*_):
        nonlocal calls
        calls += 1
        if calls > most:
            pytest.fail(f"compiling takes more than {most} calls")

    sys.settrace(count)
    try:
        generate_graph(graph, Context(parse(None, {"strict": True})))
    finally:
        sys.settrace(before)
    return calls


def test_work_grows_linearly(chain, monkeypatch):
    """A few steps may fit in one cheap kernel. So the shorter chain is long enough to fill one."""
    steps, most_calls_a_step = 32, 150_000
    fn, args = chain(3 * steps)
    short, longer = traced(chain(steps)[0], args), traced(fn, args)  # The same shapes, since the work depends on them.
    for target in TARGETS:
        monkeypatch.setenv("RESTRIDE_TARGET", target)
        calls = calls_to_generate(short, steps * most_calls_a_step)
        assert calls_to_generate(longer, 9 * calls) < 6 * calls


@pytest.mark.parametrize("target", TARGETS)
def test_values_computed_once_for_many_cases(chain, target, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", target)
    monkeypatch.setitem(vars(TUNING), "most_copied_values", 0)
    fn, args = chain(10)
    agrees_with_eager(fn, *args)


@pytest.mark.parametrize("target", TARGETS)
def test_random_mixes_of_steps(target, monkeypatch, long):
    monkeypatch.setenv("RESTRIDE_TARGET", target)
    monkeypatch.setitem(vars(TUNING), "most_copied_values", 0)
    steps = [step for name, step in STEPS.items() if name != "nested_lookups"]  # It needs values in [0, 1).
    for seed in range(24 if long else 1):
        fn, args = in_sequence(random.Random(seed).choices(steps, k=8))
        agrees_with_eager(fn, *args, dynamic=seed % 4 == 3)


def test_rows_filled_in_a_loop_and_read_in_slices():
    def fn(row, depth):
        table = torch.zeros(len(depth), *row.shape)
        for n in range(len(depth)):
            table[n] = row + n
        x, y, z = (table[..., k : k + 1] * depth for k in range(3))
        return torch.cat([z / (x * x + y * y + 1).sqrt(), y / (x + 9)], -1)[..., 1:] + table[..., 2:]

    assert len(agrees_with_eager(fn, torch.rand(4, 3), torch.rand(16, 4, 4)).kernels) <= 2


def test_a_loop_that_reads_its_state_does_not_repeat_all_earlier_steps():
    def fn(x):
        table, totals = torch.zeros_like(x), []
        for n in range(len(x)):
            table[n] = x[n] * 2
            totals.append(table.mm(x.t()))
        return totals

    generated = generate_graph(traced(fn, [torch.rand(60, 4)]), Context())
    assert sum(len(getattr(step, "views", ())) for step in generated.fused.steps) < 30 * 60


def test_more_views_of_views_than_python_has_frames():
    def fn(x):
        y = x * 2
        for _ in range(100):
            y = y[1:].t().unsqueeze(0).transpose(1, 2).squeeze(0)
        return y + 1

    assert len(agrees_with_eager(fn, torch.rand(105, 3)).kernels) == 1


def test_a_long_chain_of_views_at_any_size_shares_its_base():
    def fn(x):
        base = y = x * 2
        for n in range(12):
            y = y.t()[None, :, n % 2 :][0]
        return base, y, y + 1

    agrees_on_calls(fn, [(torch.rand(9, 11),), (torch.rand(14, 10),)], dynamic=True)
