"""Compiled functions in threads and in worker processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import compile_recorded

# Before 2.13, Dynamo refuses a call while another thread traces.
COMPILES_BESIDE_CALLS = torch.__version__ >= "2.13"


def layer(x):
    return F.pad(x, (1, 2)).t().contiguous().softmax(1)


def check(compiled, rows=300):
    x = torch.randn(rows, 500)
    torch.testing.assert_close(compiled(x), layer(x))


def test_many_threads_call_at_once():
    compiled, record = compile_recorded(layer, dynamic=True, options={"strict": True})
    if not COMPILES_BESIDE_CALLS:
        check(compiled, 20)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: check(compiled, 20 + 7 * n), range(64)))
    assert record.kernels


def test_an_error_in_one_thread_stays_there():
    compiled = compile_recorded(lambda x, index: x[index] * 2, options={"strict": True})[0]
    x = torch.arange(10.0)

    def call(n):
        try:
            return compiled(x, torch.full((20_000,), n % 20))[0].item()
        except IndexError:
            return None

    if not COMPILES_BESIDE_CALLS:
        call(0)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(100))) == [2 * n if n < 10 else None for n in range(20)] * 5


def compile_and_check():
    check(torch.compile(layer, backend="restride", options={"strict": True}))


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
