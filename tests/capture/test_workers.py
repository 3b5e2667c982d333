"""Compiled functions in threads and in worker processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import compile_recorded


def layer(x):
    return F.pad(x, (1, 2)).t().contiguous().softmax(1)


def check(compiled, rows=300):
    x = torch.randn(rows, 500)
    torch.testing.assert_close(compiled(x), layer(x))


def test_many_threads_call_at_once():
    compiled, record = compile_recorded(layer, dynamic=True, options={"strict": True})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: check(compiled, 20 + 7 * n), range(64)))
    assert record.kernels


def test_a_call_goes_through_while_another_thread_is_tracing():
    warm, calls = torch.compile(layer, backend="restride"), []
    check(warm)

    @torch.compiler.allow_in_graph
    def traced(x):
        with ThreadPoolExecutor(1) as pool:
            calls.append(pool.submit(check, warm))
        return x + 1

    torch.compile(lambda x: traced(x) * 2, backend="restride")(torch.randn(3))
    assert len(calls) > 1 and [call.exception() for call in calls] == [None] * len(calls)


def test_an_error_in_one_thread_stays_there():
    compiled = compile_recorded(lambda x, index: x[index] * 2, options={"strict": True})[0]
    x = torch.arange(10.0)

    def call(n):
        try:
            return compiled(x, torch.full((20_000,), n % 20))[0].item()
        except IndexError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(100))) == [2 * n if n < 10 else None for n in range(20)] * 5


def compile_and_check():
    check(torch.compile(layer, backend="restride", options={"strict": True}))


def compile_in_a_thread_and_after_its_end():
    compiled = torch.compile(layer, backend="restride")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check, compiled).result()
    check(compiled, 200)


def exit_code(method, target):
    process = multiprocessing.get_context(method).Process(target=target)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_worker_after_the_thread_pool_was_used():
    compiled, x = torch.compile(layer, backend="restride", options={"strict": True}), torch.randn(300, 500)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = compiled(x).numpy()

        def work():  # Compared by numpy, since ATen's own threaded ops hang after a fork.
            assert (compiled(x).numpy() == expected).all()

        assert exit_code("fork", work) == 0
    finally:
        torch.set_num_threads(threads)


def test_spawned_worker():
    assert exit_code("spawn", compile_and_check) == 0


def test_the_thread_that_compiled_first_may_end():
    assert exit_code("spawn", compile_in_a_thread_and_after_its_end) == 0
