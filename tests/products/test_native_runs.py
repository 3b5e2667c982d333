"""Consecutive kernels are one native call, with one arena and one team of threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded
from torch import nn, randn

from torch_backend._ir.program import Run

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def layers(x, w):
    for _ in range(6):
        x = F.layer_norm(x + (x @ w).tanh(), x.shape[-1:])
    return x


def steps(record, kind):
    return [step for step in record.graphs[0].program.steps if isinstance(step, kind)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_are_one_call_that_reuses_its_arena(dynamic):
    calls = [(randn(m, n), randn(n, n) / n) for m, n in [(200, 64), (3, 100), (700, 17)][: 3 if dynamic else 1]]
    record = agrees_on_calls(layers, calls, dynamic=dynamic)
    (run,) = steps(record, Run)
    assert (len(record.graphs), len(run.launches), bool(run.sizes)) == (1, 12, dynamic)
    assert dynamic or run.arena.type.shape[0] <= 3 * 200 * 64 * 4


def test_a_long_chain_is_one_run():
    def fn(x, w):
        for _ in range(270):
            x = x @ w
        return x

    record = agrees_with_eager(fn, randn(16, 32), torch.eye(32).roll(1, 0))
    assert [len(run.launches) for run in steps(record, Run)] == [270]


def test_a_recycled_arena_grows_and_serves_one_caller_at_a_time(always_generate):
    w, inputs = randn(96, 96) / 96, [randn(rows, 96) for rows in (3000, 9000, 40, 5000) * 2]
    compiled, record = compile_recorded(layers, dynamic=True)
    compiled(inputs[0], w)
    assert [run.arena.recycled for run in steps(record, Run) if run.arena] == [True]
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(inputs, pool.map(lambda x: compiled(x, w), inputs)):
            torch.testing.assert_close(got, layers(x, w), rtol=1e-4, atol=1e-4)


def test_large_frozen_weights_end_no_run():
    model = nn.Sequential(*(nn.Linear(640, 640) for _ in range(3))).requires_grad_(False)
    record = agrees_with_eager(model, randn(20, 640), options={"freezing": True})
    assert [len(run.launches) for run in steps(record, Run)] == [3]


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_results_do_not_depend_on_the_threads(threads):
    x, w, before = randn(900, 96), randn(96, 96) / 96, torch.get_num_threads()
    compiled, _ = compile_recorded(layers)
    expected = compiled(x, w)
    torch.set_num_threads(threads)
    try:
        assert all(torch.equal(compiled(x, w), expected) for _ in range(5))
    finally:
        torch.set_num_threads(before)


def test_several_callers_at_once():
    w, inputs = randn(96, 96) / 96, [randn(300, 96) for _ in range(24)]
    compiled, _ = compile_recorded(layers)
    expected = [compiled(x, w) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda x: compiled(x, w), inputs), expected))


def test_a_kernel_that_fails_stops_the_run_with_its_own_error():
    def fn(x, w, rows):
        return layers(layers(x, w).index_select(0, rows), w)

    x, w, rows = randn(900, 96), randn(96, 96) / 96, torch.arange(800)
    compiled, record = compile_recorded(fn)
    with pytest.raises(IndexError, match="900"):
        compiled(x, w, rows + 101)
    assert len(steps(record, Run)) == 1
    torch.testing.assert_close(compiled(x, w, rows), fn(x, w, rows), rtol=1e-4, atol=1e-4)


def test_each_thread_gets_its_own_error():
    def fn(w, rows, a, b):
        return F.embedding(rows, w).softmax(0).sum(1), (a // b).flip(0).cumsum(0)

    compiled, record = compile_recorded(fn)
    w, rows, a = randn(10, 8), torch.zeros(5000, dtype=torch.long), torch.ones(7000, dtype=torch.long)
    compiled(w, rows, a, a.clone())

    def fail_often(n):
        args = (w, rows + 10 + n, a, a.clone()) if n % 2 else (w, rows, a, a * 0)
        for _ in range(500):
            with pytest.raises(IndexError if n % 2 else RuntimeError, match=str(10 + n) if n % 2 else "ZeroDivision"):
                compiled(*args)

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(fail_often, range(4))]
    assert len(steps(record, Run)) == 1
