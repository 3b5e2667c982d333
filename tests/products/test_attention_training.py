"""Attention's backward pass is generated too, and stores no scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded
from torch import randn

from torch_backend._lower.products.choice import CHOICE
from torch_backend._ops.dropped_attention import dropped_attention
from torch_backend._ops.random import random_mask, random_seed

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")
attend = F.scaled_dot_product_attention
KERNELS = 3  # The forward pass, the queries' gradient, and those of the keys and the values.


def operands(queries, keys, heads=4, groups=2, width=24, dtype=torch.float32):
    sizes = (queries, heads), (keys, groups), (keys, groups)
    return [randn(2, *size, width, dtype=dtype).transpose(1, 2).requires_grad_() for size in sizes]


def is_generated(record, queries, keys):
    shapes = [memory.shape for graph in record.graphs for memory in graph.fused.memory.values()]
    calls = [op for op, _ in record.library_calls if "random_seed" not in op]
    return record.tactics.count("attention") == KERNELS and not calls and (2, 4, queries, keys) not in shapes


def test_causal_attention_with_grouped_heads(cpu_target):
    record = agrees_with_eager(lambda *x: attend(*x, is_causal=True, enable_gqa=True, scale=0.3), *operands(150, 231))
    assert is_generated(record, 150, 231)


@pytest.mark.usefixtures("always_generate")
def test_symbolic_sizes_and_a_mask_that_hides_whole_rows():
    def call(queries, keys):
        allowed = torch.rand(2, 1, queries, keys) < 0.7
        allowed[:, :, 1] = False
        return *operands(queries, keys), allowed

    calls = [call(70, 210), call(19, 5), call(300, 41)]
    record = agrees_on_calls(lambda *x: attend(*x, enable_gqa=True), calls, dynamic=True)
    assert record.tactics.count("attention") == KERNELS and not record.library_calls


@pytest.mark.usefixtures("always_generate")
def test_half_types():
    half = operands(40, 50, groups=4, dtype=torch.bfloat16)
    compiled, record = compile_recorded(lambda *x: attend(*x), options={"strict": True})
    exact = [x.detach().float().requires_grad_() for x in half]
    grad = randn(2, 4, 40, 24).bfloat16()
    got, expected = (
        torch.autograd.grad(compiled(*half), half, grad),
        torch.autograd.grad(attend(*exact), exact, grad.float()),
    )
    torch.testing.assert_close([x.float() for x in got], expected, rtol=0.02, atol=0.02)
    assert is_generated(record, 40, 50)


def test_only_the_wanted_gradients_are_computed():
    q, k, v = operands(40, 50, groups=4)
    record = agrees_with_eager(lambda *x: attend(*x), q.detach(), k.detach(), v)
    assert record.tactics.count("attention") == 2


@pytest.mark.parametrize("dim", [1, 3])
def test_operands_that_repeat(dim):
    def fn(*xs):
        return attend(*(x.narrow(dim, 0, 1).expand_as(x).contiguous() for x in xs))

    assert not agrees_with_eager(fn, *operands(20, 30, groups=4, width=8), tolerance=1e-3).library_calls


def test_the_library_finds_gradients_from_our_forward_pass(monkeypatch):
    monkeypatch.setitem(vars(CHOICE), "library_attention_share", 1000)
    record = agrees_with_eager(lambda *x: attend(*x), *operands(40, 50, groups=4))
    assert "attention" in record.tactics and ["backward" in op for op, _ in record.library_calls] == [True]


def with_dropout(q, k, v, mask, causal, seed, dropout):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = torch._scaled_dot_product_attention_math(q, k, v, mask, is_causal=causal)[1]
    return weights * random_mask(seed, weights.shape, 1 - dropout) / (1 - dropout) @ v


def assert_drops_by_its_seed(fn, q, k, v, mask, causal):
    torch.manual_seed(1)
    got = fn(q, k, v, mask)
    torch.manual_seed(1)
    expected, grad = with_dropout(q, k, v, mask, causal, random_seed(q.device), 0.25), randn(got.shape)
    got, expected = ((x, *torch.autograd.grad(x, (q, k, v), grad)) for x in (got, expected))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_drawn_again_in_the_backward_pass(causal):
    mask = None
    if not causal:  # One row is hidden, and one has scores so large that its total would vanish beside them.
        mask = randn(70, 210).index_fill(0, torch.tensor(3), -math.inf).index_fill(0, torch.tensor(5), -1e30)

    def whole(q, k, v, mask):
        return dropped_attention(q, k, v, mask, random_seed(q.device), 0.25, causal, None)[0]

    compiled, record = compile_recorded(
        lambda *x: attend(*x, 0.25, causal, enable_gqa=True), dynamic=causal, options={"strict": True}
    )
    for fn in (compiled, whole):
        assert_drops_by_its_seed(fn, *operands(70, 210), mask, causal)
    assert is_generated(record, 70, 210)


def test_dropout_inside_torchs_own_layer():
    layer, x = torch.nn.MultiheadAttention(32, 4, dropout=1e-9, batch_first=True), randn(2, 40, 32, requires_grad=True)
    padding = torch.arange(40) >= torch.tensor([[40], [25]])
    record = agrees_with_eager(lambda x, padding: layer(x, x, x, padding, need_weights=False)[0], x, padding)
    assert is_generated(record, 40, 40)


def test_a_mask_that_is_trained_gets_its_gradient():
    bias = randn(20, 30, requires_grad=True)
    agrees_with_eager(lambda *x: attend(*x, dropout_p=1e-9), *operands(20, 30, groups=4), bias)


def test_checkpointed_attention_with_dropout():
    def fn(*x):
        return torch.utils.checkpoint.checkpoint(lambda *x: attend(*x, 0.25) * 1, *x, use_reentrant=False)

    assert_drops_by_its_seed(
        compile_recorded(fn, options={"strict": True})[0], *operands(20, 30, groups=4), None, False
    )
