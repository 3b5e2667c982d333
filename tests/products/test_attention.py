"""Attention is one kernel that stores no scores, however it is written."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded
from torch import randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_backend._ir.loops import Kind, loops_in
from torch_backend._symbolic.index import hint

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")
FLEX_FUSES = torch.__version__ >= "2.13"  # Torch 2.11 lays out the result with `as_strided_scatter`, a fallback.


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention(cpu_target, dynamic):
    def fn(q, k, v, allowed, bias):
        attend = F.scaled_dot_product_attention
        plain = attend(q[:, :2], k, v), attend(q, k, v, is_causal=True, enable_gqa=True, scale=0.3)
        return *plain, attend(q[:, :2], k, v, allowed), attend(q[:, 1:3], k, v, bias).transpose(1, 2).flatten(2)

    def operands(queries, keys):
        allowed = torch.rand(2, 1, queries, keys) < 0.7
        allowed[:, :, 1] = False
        return randn(2, 6, queries, 24), randn(2, 2, keys, 24), randn(2, 2, keys, 24), allowed, randn(queries, keys)

    record = agrees_on_calls(fn, [operands(150, 231), operands(19, 19), operands(300, 41)], dynamic=dynamic)
    assert record.tactics.count("attention") == 4 * len(record.graphs) and record.library_calls == []


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_written_out_stores_no_scores(cpu_target, dynamic):
    def fn(q, k, v, bias):
        scores = (q @ k.transpose(-1, -2) / 9).tanh() * 9 + bias
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    record = agrees_with_eager(
        fn, randn(4, 3, 49, 32), randn(4, 3, 210, 32), randn(4, 3, 210, 20), randn(3, 49, 210), dynamic=dynamic
    )
    assert record.tactics == ["attention"]


@pytest.mark.parametrize("scale", [1e-7, 1e-5, 0.3, 1.0, 7.0, -0.3, 0.0])
def test_weights_are_accurate_at_any_scale(cpu_target, scale):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=scale), (q @ k.mT / (1 / (scale or 1))).softmax(-1) @ v

    # Each query has one exact score for each key, from far below the least float32 weight up to the top.
    q, k, v = torch.zeros(1, 2, 40, 8), torch.zeros(1, 2, 250, 8), torch.eye(250).expand(1, 2, -1, -1)
    q[..., 0], k[..., 0] = 2.0 ** torch.randint(-4, 2, (40,)), torch.rand(250) * -100 / (scale or 1)
    compiled, record = compile_recorded(fn, options={"strict": True})
    for got, exact in zip(compiled(q, k, v), fn(q.double(), k.double(), v.double()), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=2e-5, atol=1e-37)
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=3e-7)
    assert record.tactics == ["attention"] * 2


def test_weights_that_are_returned_are_not_attention(cpu_target):
    def fn(q, k, v):
        weights = (q @ k.t()).softmax(-1)
        return weights @ v, weights

    assert "attention" not in agrees_with_eager(fn, randn(30, 8), randn(40, 8), randn(40, 9)).tactics


def largest_buffer(record):
    return max(torch.Size(memory.shape).numel() for graph in record.graphs for memory in graph.fused.memory.values())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("dynamic", [False, True])
def test_flex_attention(dynamic):
    documents, slopes = torch.arange(300) // 70, torch.rand(4)
    mask = create_block_mask(lambda b, h, m, n: (m > n) & (documents[m] == documents[n]), None, None, 300, 300, "cpu")

    def fn(q, k, v):
        def alibi(score, b, h, m, n):
            return score + slopes[h] * (n - m)

        grouped = flex_attention(q, k[:, :2], v[:, :2], alibi, mask, enable_gqa=True)
        return flex_attention(q, k, v, lambda score, *_: 9 * (score / 9).tanh(), scale=0.5), grouped

    record = agrees_with_eager(
        fn, *(randn(2, 300, 4, 16).transpose(1, 2) for _ in range(3)), dynamic=dynamic, fused=FLEX_FUSES
    )
    assert record.tactics.count("attention") == 2 and record.library_calls == []
    assert dynamic or largest_buffer(record) <= 300 * 300  # At most the mask, which all heads share.


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
def test_flex_attention_with_its_row_sums():
    agrees_with_eager(
        lambda q, k: flex_attention(q, k, k, return_lse=True), randn(1, 2, 40, 8), randn(1, 2, 50, 8), fused=FLEX_FUSES
    )


def test_a_score_that_is_not_finite_spoils_only_its_query(cpu_target):
    q, k, v, bias = randn(1, 2, 40, 8), randn(1, 2, 250, 8), randn(1, 2, 250, 8), randn(40, 250)
    bias[3, 7], bias[5, 240], bias[9, :200], bias[11] = torch.nan, torch.inf, -torch.inf, -torch.inf
    record = agrees_with_eager(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, q, k, v, bias)
    assert record.tactics == ["attention"]


def test_queries_that_are_a_stack():
    def fn(q, k):
        return F.scaled_dot_product_attention(torch.stack([q, q.flip(2)], 2), k, k)

    assert agrees_with_eager(fn, randn(2, 3, 13), randn(2, 3, 17, 13)).tactics == ["product", "reduce", "product"]


def test_many_queries_that_are_a_stack():
    def fn(q, k):
        return F.scaled_dot_product_attention(torch.stack([q, q.flip(3)], 2).flatten(2, 3), k, k)

    assert agrees_with_eager(fn, randn(2, 3, 8, 13), randn(2, 3, 17, 13)).tactics == ["attention"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_two_products_are_chained_with_no_softmax(cpu_target, dynamic):
    def fn(q, k, v):
        return (q @ k.mT / 8).sigmoid() @ v / 16

    record = agrees_with_eager(fn, randn(2, 261, 24), randn(2, 300, 24), randn(2, 300, 19), dynamic=dynamic)
    assert record.tactics == ["attention"]


@pytest.mark.parametrize("queries", [1, 2, 40])
def test_only_the_filled_part_of_a_cache_is_read(queries):
    def fn(q, k, v, last):
        mask = torch.arange(600) <= last - torch.arange(queries)[:, None]
        first = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return F.scaled_dot_product_attention(first, k, v, mask, enable_gqa=True)

    compiled, record = compile_recorded(fn, options={"strict": True})
    q, k, v = randn(2, 4, queries, 24), randn(2, 2, 600, 24), randn(2, 2, 600, 24)
    for last in (599, 77, 0, -1):
        unfilled = torch.arange(600)[:, None] > max(last, 0)
        got = compiled(q, *(x.masked_fill(unfilled, torch.nan) for x in (k, v)), torch.tensor(last))
        torch.testing.assert_close(got, fn(q, k, v, last), rtol=1e-4, atol=1e-4)
    assert len(record.graphs) == 1 and not record.library_calls


@pytest.mark.parametrize("causal", [False, True])
def test_one_query_takes_vectors_along_its_keys_and_values(cpu_target, causal):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    calls = [(randn(1, 6, 1, 40), randn(1, 3, n, 40), randn(1, 3, n, 40)) for n in (70, 301, 9)]
    assert set(agrees_on_calls(fn, calls).tactics) == {"product", "reduce"}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_skips_the_blocks_that_its_mask_hides():
    documents = torch.arange(700) // 384
    mask = create_block_mask(lambda b, h, m, n: documents[m] == documents[n], None, None, 700, 700, "cpu")
    compiled, _ = compile_recorded(lambda *x: flex_attention(*x, block_mask=mask), options={"strict": FLEX_FUSES})
    q, k, v = randn(3, 1, 2, 700, 16)
    expected = flex_attention(q, k, v, block_mask=mask)
    torch.testing.assert_close(compiled(q, k, v), expected, rtol=1e-4, atol=1e-4)
    v[:, :, -1] = torch.nan  # Any block that reads it gives NaN, even with a weight of 0.
    torch.testing.assert_close(compiled(q, k, v)[:, :, :256], expected[:, :, :256], rtol=1e-4, atol=1e-4)


def tasks_of(code):
    loops = [loop for loop in loops_in(code.schedule.traced.nest) if loop.kind is Kind.CPU_THREAD]
    return math.prod(hint(loop.longest) for loop in loops)


@pytest.mark.parametrize(("cores", "dynamic"), [(32, True), (96, False)])
def test_one_query_gives_every_thread_work(describe_cpu, monkeypatch, cores, dynamic):
    describe_cpu(cores=cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    calls = [(randn(1, 32, 1, 128), *randn(2, 1, 8, keys, 128)) for keys in ((1030, 3, 64) if dynamic else (1030,))]
    record = agrees_on_calls(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), calls, dynamic=dynamic)
    tasks = [tasks_of(code) for code in record.kernels if code.schedule.tactic == "product"]
    assert sum(count >= cores for count in tasks) >= 2, tasks  # The scores, and the sum over the values.


def test_one_query_gives_the_same_bits_on_any_number_of_threads(describe_cpu):
    describe_cpu(cores=32)
    operands, usual, results = (randn(1, 4, 1, 32), *randn(2, 1, 2, 1030, 32)), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            compiled, _ = compile_recorded(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True))
            results.append(compiled(*operands))
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(*results)
