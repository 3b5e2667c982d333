"""Graphs that change their inputs, and inputs that share memory."""

import io
import logging

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded

from torch_backend._capture import fallback, overlap
from torch_backend._symbolic.layout import points

OWN_TARGET = {
    "same element": lambda x: x.mul_(2).add_(x.sin()),
    "flip": lambda x: x.copy_(x.flip(0, 1)),
    "transpose": lambda x: x.add_(x.t().clone()),
    "roll": lambda x: x.copy_(x.roll(1, 1)),
    "shift": lambda x: x[:, 1:].copy_(x[:, :-1].clone()),
    "own row": lambda x: x.sub_(x[0].clone()),
    "row sums": lambda x: x.sub_(x.sum(1, keepdim=True)),
    "column sums": lambda x: x.sub_(x.sum(0)),
    "scan": lambda x: x.cumsum_(1),
    "old value returned": lambda x: (x * 2, x.add_(1) * 3),
    "old value read elsewhere": lambda x: (x.flip(1), x.add_(1) * 3),
    "old value in a matmul": lambda x: (x.clone(), x.add_(1))[0] @ x,
    "sum of the new value": lambda x: x.mul_(3).sum(0),
    "own elements by index": lambda x: x.index_copy_(0, torch.arange(3), x[1:4].clone()),
    "diagonal": lambda x: x.diagonal().copy_(x[0].clone()),
}


@pytest.mark.parametrize("name", OWN_TARGET)
def test_update_that_reads_its_own_target(name):
    agrees_with_eager(OWN_TARGET[name], torch.randn(37, 37))


def test_swapping_two_inputs():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    agrees_with_eager(swap, torch.randn(40), torch.randn(40))


def test_two_inputs_get_the_same_new_value():
    def update(a, b):
        new = a + b
        a.copy_(new)
        b.copy_(new)
        return new

    agrees_with_eager(update, torch.randn(5, 40), torch.randn(40, 5).t())


def test_update_leaves_the_gaps_of_a_strided_input():
    whole = torch.zeros(6, 40)
    compile_recorded(lambda x: x.add_(1), options={"strict": True})[0](whole[1:5, ::2])
    assert whole.sum() == 80 and whole[1:5, ::2].eq(1).all()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.uint16])
def test_update_of_an_unsupported_type(dtype):
    agrees_with_eager(lambda x, y: (x.copy_(y), y * 2), torch.zeros(9, dtype=dtype), torch.rand(9) * 9, fused=False)


def by_index_copy(cache, new, position):
    cache.index_copy_(2, position, new)


def by_index_put(cache, new, position):
    cache[:, :, position] = new


def by_slice(cache, new, position):
    cache[:, :, 5:6] = new


def by_select(cache, new, position):
    cache[:, :, 5] = new[:, :, 0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", [by_index_copy, by_index_put, by_slice, by_select])
def test_cache_is_updated_in_place(write, dynamic):
    def step(keys, values, token, position):
        write(keys, token * 2, position)
        write(values, token + 1, position)
        return F.scaled_dot_product_attention(token, keys, values)

    cache = torch.randn(2, 3, 64, 16)
    record = agrees_with_eager(step, cache, -cache, torch.randn(2, 3, 1, 16), torch.tensor([5]), dynamic=dynamic)
    writes = [code.kernel for code in record.kernels if code.schedule.tactic not in ("product", "reduce")]
    assert len(writes) == 2 and all(points(kernel.outer) <= 2 * 3 * 16 for kernel in writes)


def test_cache_is_updated_in_place_at_a_moving_position():
    def step(cache, new, start):
        cache[:, start : start + new.shape[1]] = new
        return cache[:, : start + new.shape[1]].sum(1)

    calls = [(torch.randn(3, 64, 16), torch.randn(3, count, 16), start) for start, count in [(5, 4), (9, 2), (50, 7)]]
    record = agrees_on_calls(step, calls, dynamic=True)
    assert len(record.graphs) == 1
    assert all(points(code.kernel.outer) <= 3 * 4 * 16 for code in record.kernels)


def add_then_read(a, b):
    a.add_(1)
    return a * b


def aliasings():
    base = torch.randn(24)
    apart = torch.randn(8), torch.randn(8)
    return [apart, (base[:8], base[4:12]), (base[:8], base[8:16]), (base[2:10], base[:8]), (base[:8], base[:8]), apart]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [0, 1, 2])
def test_inputs_that_alias_on_some_calls(first, dynamic):
    agrees_on_calls(add_then_read, aliasings()[first:], dynamic=dynamic, fused=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_overlap_is_logged_once(first, dynamic, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(logging.getLogger("restride"), "handlers", [logging.StreamHandler(text := io.StringIO())])
    agrees_on_calls(add_then_read, aliasings()[first:], dynamic=dynamic, fused=False)
    assert text.getvalue().count("shares memory with another input") == 1


def test_overlap_through_different_storages():
    compiled, memory = compile_recorded(add_then_read)[0], torch.zeros(12).numpy()
    compiled(torch.zeros(8), torch.zeros(8))
    assert compiled(torch.from_numpy(memory[:8]), torch.from_numpy(memory[4:])).tolist() == [1] * 4 + [0] * 4


def test_overlap_with_an_update_that_versions_do_not_count():
    def normalize(x, mean, variance, other):
        return F.batch_norm(x, mean, variance, training=True) + other

    x, base = torch.randn(6, 4), torch.rand(12)
    calls = [(x, torch.rand(4), torch.rand(4), torch.rand(4)), (x, base[:4], base[8:], base[2:6])]
    agrees_on_calls(normalize, calls, fused=False)
    agrees_on_calls(normalize, calls[::-1], fused=False)


def test_halves_of_one_cache_are_compiled():
    both = torch.randn(2, 5, 8)
    agrees_with_eager(add_then_read, both[0], both[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_read_only_aliases_are_compiled_and_never_checked(mode, monkeypatch):
    monkeypatch.delattr(overlap, "spans_meet")
    with mode():
        weight = torch.randn(6, 6).mul_(2)
        compiled, record = compile_recorded(lambda a, b, c: a + b * c, options={"strict": True})
        torch.testing.assert_close(compiled(weight, weight.t(), weight[0]), weight + weight.t() * weight[0])
    assert len(record.kernels) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tied_weights_beside_an_update_are_compiled(mode):
    def step(state, a, b):
        return state.add_(a * b) * 2

    with mode():
        state, weight = torch.zeros(6, 6), torch.randn(6, 6).mul_(2)
        compiled, record = compile_recorded(step, options={"strict": True})
        torch.testing.assert_close(compiled(state, weight, weight.t()), weight * weight.t() * 2)
    assert record.kernels


def test_update_is_seen_by_autograd():
    x = torch.randn(4, requires_grad=True)
    saved = torch.randn(4)
    loss = (x * saved).sum()
    compile_recorded(lambda t: t.add_(1))[0](saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
