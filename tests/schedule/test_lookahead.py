"""Which accesses of a CPU kernel are prefetched, and how far ahead."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import randn

from torch_backend._ir.expr import Load
from torch_backend._ir.loops import Kind, Prefetch, loops_in, stores_in
from torch_backend._symbolic.node import find


@pytest.fixture(autouse=True)
def small_cpu(only_on_the_cpu, describe_cpu):
    describe_cpu(l2_bytes=1 << 16, lookahead_bytes=1024)


def distances(record):
    """In elements, for the inputs and for the outputs of the only kernel."""
    (code,) = record.kernels
    inputs, outputs = set(), set()
    for loop in loops_in(code.schedule.traced.nest):
        stores, fetches = stores_in(loop), find(Prefetch, loop) if loop.kind is Kind.VECTOR else []
        for found, accesses in ((inputs, find(Load, *stores)), (outputs, stores)):
            for place in (fetch for fetch in fetches if fetch.level == 1):
                first = next((access for access in accesses if access.buffer is place.buffer), None)
                found.update([place.index - first.index] if first else [])
    assert ("prefetch_near(" in code.source.text) == bool(inputs or outputs)
    return inputs, outputs


@pytest.mark.parametrize("dtype, ahead", [(torch.float32, 256), (torch.bfloat16, 512), (torch.uint8, 1024)])
def test_short_rows_that_follow_each_other_are_one_run(cpu_target, dtype, ahead):
    x = (torch.rand(301, 103) * 100).to(dtype)
    assert distances(agrees_with_eager(lambda x: F.pad(x, (1, 2)), x)) == ({ahead}, {ahead})


def test_a_vector_prefetches_each_line_that_it_takes(cpu_target):
    record = agrees_with_eager(lambda x: x[:, 0] + x[:, 1] + x[:, 3], randn(9001, 4))
    assert len(distances(record)[0]) == {"avx512": 4, "avx2": 2, "neon": 1, "generic": 1}[cpu_target]


def test_rows_with_gaps_look_at_the_same_part_of_a_later_row():
    assert distances(agrees_with_eager(lambda x: x[:, :96] + 1, randn(301, 192))) == ({384}, {256})


def test_rows_that_lie_far_apart_are_left_out():
    assert distances(agrees_with_eager(lambda x: x[:, :96] + 1, randn(301, 1000))) == (set(), {256})


def test_small_operands_are_left_out():
    record = agrees_with_eager(lambda x, y: x + y, randn(3000), randn(30, 1))
    assert distances(record) == (set(), {256})


def test_streamed_outputs_are_left_out(tiny_cache):
    assert distances(agrees_with_eager(lambda x: F.pad(x, (1, 2)), randn(301, 103))) == ({256}, set())


def test_a_target_may_leave_it_to_the_hardware(describe_cpu):
    describe_cpu(lookahead_bytes=0)
    assert distances(agrees_with_eager(lambda x: F.pad(x, (1, 2)), randn(301, 103))) == (set(), set())


def test_symbolic_rows_chosen_by_data(cpu_target):
    calls = [(randn(9, width), torch.randint(9, (count,))) for width, count in ((2001, 12), (5, 3))]
    record = agrees_on_calls(lambda table, rows: table[rows] * 2, calls, dynamic=True)
    assert distances(record) == ({256}, {256})
