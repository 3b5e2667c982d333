"""The backward pass sees the inputs that eager's sees, whatever changes them between the two passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_values, compile_recorded
from torch import nn


def same_as_eager(program, fn, dynamic=None):
    compiled, record = compile_recorded(fn, dynamic, {"strict": True})
    results = []
    for each in (compiled, fn):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            results.append(program(each))
    assert_values(*results)
    assert record.kernels


def fused_step(w):
    w.grad = torch.ones_like(w)
    torch.optim.SGD([w], lr=0.5, fused=True).step()


@pytest.mark.parametrize("budget", [0.0, 1.0])
@pytest.mark.parametrize("change", [fused_step, lambda w: w.data[1].add_(3)])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (w * 2).sin() + x,
        lambda x, w: (x * w).sin(),
        lambda x, w: (x + w.t()[1:2]).cos(),
        lambda x, w: F.gelu(F.layer_norm(x, (4,), w[0], w[1])),
    ],
)
def test_a_weight_changed_with_no_count(fn, change, budget):
    def program(fn):
        x, w = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
        y = fn(x, w)
        change(w)
        return torch.autograd.grad(y.sum(), (x, w))

    with torch._functorch.config.patch(activation_memory_budget=budget):
        same_as_eager(program, fn)


def test_a_weight_that_eager_does_not_save_may_be_stepped():
    def program(fn):
        w = torch.randn(8, requires_grad=True)
        y = fn(w)
        with torch.no_grad():
            w.mul_(3)
        return torch.autograd.grad(y.sum(), w)

    same_as_eager(program, lambda w: (w * 2).sin(), dynamic=True)


@pytest.mark.parametrize("compiled_calls", [(0, 1), (1,), (0,)])
@pytest.mark.parametrize("with_grad", [False, True])
def test_running_statistics_move_before_the_backward(compiled_calls, with_grad):
    def run(norm, calls):
        x = torch.arange(30.0, device=DEVICE).view(5, 6).sin().requires_grad_()
        first = calls[0](norm.eval(), x)
        with torch.set_grad_enabled(with_grad):
            second = calls[1](norm.train(), x * 4 + 3)
        return torch.autograd.grad(first.sum() + second.sum(), [x, norm.weight]), norm.running_var

    def twice(norm, x):
        return norm(norm(x).sin()).cos()

    norm, compiled = nn.BatchNorm1d(6, device=DEVICE), compile_recorded(twice, options={"strict": True})[0]
    ours = run(copy.deepcopy(norm), [compiled if n in compiled_calls else twice for n in range(2)])
    assert_values(ours, run(norm, [twice, twice]))


class Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, history):
        history[0] += x.abs().max()
        ctx.history = history
        return x * history[0]

    @staticmethod
    def backward(ctx, grad):
        ctx.history[1] += 1
        return grad * ctx.history.sum(), None


class Accumulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, totals):
        ctx.save_for_backward(x)
        ctx.total = totals[1]
        return x + totals[1]

    @staticmethod
    def backward(ctx, grad):
        ctx.total.add_((ctx.saved_tensors[0] * grad).sum())
        return grad, None


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale[0]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale.exp().mean(), None


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [Tracked, Accumulated, Scaled])
def test_state_of_a_custom_function_with_several_calls_in_flight(function, dynamic):
    def program(fn):
        x, state, seen = torch.randn(6).double().requires_grad_(), torch.rand(2).double(), []
        pending = [fn(x * n, state) for n in (1, 2, 3)]
        for y in pending:
            state.mul_(0.5)
            seen += [torch.autograd.grad(y.sum(), x), state.clone()]
        return seen

    same_as_eager(program, lambda x, state: function.apply(function.apply(x, state).sin(), state).cos(), dynamic)


def test_a_write_in_the_backward_counts_as_a_change():
    x, state = torch.randn(6, device=DEVICE, requires_grad=True), torch.rand(2, device=DEVICE)
    y = compile_recorded(lambda x, state: Accumulated.apply(x, state).sin())[0](x, state)
    before = state._version
    y.sum().backward()
    assert state._version > before
