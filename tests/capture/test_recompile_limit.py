"""First calls that arrive together leave Dynamo's recompile limit for the inputs that differ."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo import convert_frame
from torch._dynamo.utils import counters

from torch_backend._capture.dynamo_callbacks import register_dynamo_callbacks

THREADS = 12


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    register_dynamo_callbacks()  # The reset before each test removes them.


def scaled(x):
    return x.t() * 2


def breaks_at_once(x):
    torch._dynamo.graph_break()
    return scaled(x)


def call_together(compiled, inputs):
    """Every thread has missed Dynamo's cache before the first may compile."""

    def waiting():
        return sum(frame.f_code is convert_frame.CatchErrorsWrapper.__call__.__code__ for frame in frames().values())

    frames, deadline = sys._current_frames, time.monotonic() + 60
    with ThreadPoolExecutor(len(inputs)) as pool:
        with convert_frame.compile_lock:
            calls = [pool.submit(compiled, x) for x in inputs]
            while waiting() < len(inputs):
                assert time.monotonic() < deadline
                time.sleep(0.01)
        for call, x in zip(calls, inputs, strict=True):
            torch.testing.assert_close(call.result(), scaled(x))


def gets_a_graph(compiled, x):
    before = counters["stats"]["unique_graphs"]
    torch.testing.assert_close(compiled(x), scaled(x))
    return counters["stats"]["unique_graphs"] > before


@pytest.mark.parametrize("fn", [scaled, breaks_at_once])
@pytest.mark.parametrize("rows", [[8] * THREADS, range(8, 8 + THREADS)], ids=["one size", "many sizes"])
def test_duplicates_leave_room_for_a_new_input(fn, rows):
    compiled = torch.compile(fn, backend="restride")
    call_together(compiled, [torch.randn(count, 5) for count in rows])
    assert gets_a_graph(compiled, torch.randn(8, 5, dtype=torch.float64))


def test_the_limit_still_holds_for_inputs_that_differ():
    compiled = torch.compile(scaled, backend="restride", dynamic=False)
    call_together(compiled, [torch.randn(8, 5)] * THREADS)
    with torch._dynamo.config.patch(recompile_limit=3):
        assert [gets_a_graph(compiled, torch.randn(rows, 5)) for rows in (9, 10, 11)] == [True, True, False]


def test_the_entries_of_another_backend_count_as_ever():
    torch.compile(scaled, backend="eager")(torch.randn(8, 5))
    compiled = torch.compile(scaled, backend="restride", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [gets_a_graph(compiled, torch.randn(rows, 5)) for rows in (8, 9)] == [True, False]
