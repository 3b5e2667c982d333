"""What the backward pass saves and recomputes, when the program changes tensors or draws random numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_values, compile_recorded
from torch import nn
from torch.utils.checkpoint import checkpoint


def same_as_eager(program, fn, dynamic=None):
    """`program` takes `fn` or its compiled form."""
    compiled, record = compile_recorded(fn, dynamic, {"strict": True})
    results = []
    for each in (compiled, fn):
        torch.manual_seed(0)
        results.append(program(each))
    assert_values(*results)
    assert record.kernels
    return record


def _cleared(x, state):
    y = x * state.roll(1)
    state.zero_()
    return y


def _moving_average(x, state):
    y = (x - state * 2).tanh()
    with torch.no_grad():
        state.lerp_(x, 0.5)
    return y


def _queue(x, state):
    y = x * state.clone().flip(0)
    state[:3] = x.detach()[:3]
    return y


def _recurrent(x, state):
    state.copy_((h := (x + state).sin()).detach())
    return h


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("budget", [0.0, 1.0])
@pytest.mark.parametrize("fn", [_cleared, _moving_average, _queue, _recurrent])
def test_state_that_the_forward_changes(fn, budget, dynamic):
    def program(fn):
        x, state = torch.randn(8, requires_grad=True), torch.randn(16)[::2]
        return torch.autograd.grad((fn(x, state) + fn(x * 2, state)).sum(), x), state

    with torch._functorch.config.patch(activation_memory_budget=budget):
        same_as_eager(program, fn, dynamic)


def test_a_parameter_that_the_forward_changes():
    def fn(x, w):
        y = x * (w * 2).sin()
        with torch.no_grad():
            w.clamp_(-0.1, 0.1)
        return y

    def program(fn):
        x, w = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
        return torch.autograd.grad(fn(x, w).sum(), (x, w))

    same_as_eager(program, fn)


@pytest.mark.parametrize("inside", [False, True])
def test_a_residual_added_in_place(inside):
    def branch(h, w):
        return (h * 2).sin() * w

    def program(fn):
        x, w = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
        h = x.clone()
        for _ in range(2):
            h = fn(h, w) if inside else h.add_(fn(h, w))
        return torch.autograd.grad(h.sum(), (x, w))

    same_as_eager(program, (lambda h, w: h.add_(branch(h, w))) if inside else branch)


def test_a_queue_updated_after_a_graph_break():
    class Contrast(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.queue = nn.Parameter(torch.randn(4, 6)), nn.Buffer(torch.randn(4, 6))

        def forward(self):
            loss = (self.weight * self.queue.clone()).square().sum()
            torch._dynamo.graph_break()
            self.queue[0] = self.weight.detach()[0]
            return loss

    model = Contrast()
    twin = copy.deepcopy(model)
    compile_recorded(model, options={"strict": True})[0]().backward()
    twin().backward()
    assert_values((model.weight.grad, model.queue), (twin.weight.grad, twin.queue))


def test_an_output_that_the_caller_changes():
    def fn(a, b):
        y = a @ b
        return y, (y * 2).sin()

    def program(fn):
        a, b = torch.randn(5, 5, requires_grad=True), torch.randn(5, 5)
        y, z = fn(a, b)
        return torch.autograd.grad((y.mul_(3) + z).sum(), a)

    same_as_eager(program, fn)


def test_a_returned_view_of_a_saved_tensor_cannot_spoil_the_gradient():
    x = torch.randn(4, 6, requires_grad=True)
    y = compile_recorded(lambda x: (x @ x.t()).exp().view(-1))[0](x)
    expected = torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.detach().zero_()
    assert_values(torch.autograd.grad(y.sum(), x), expected)


@pytest.mark.parametrize("fn", [lambda x, w: x @ w.t(), lambda x, w: x * w[:, 0], lambda x, w: x * (w * 2).sum(0)])
def test_a_weight_changed_before_the_backward_is_an_error(fn):
    x, w = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    y = compile_recorded(fn)[0](x, w)
    expected = torch.autograd.grad(y.sum(), x, retain_graph=True)
    with torch.no_grad():
        w.mul_(2)
    try:
        assert_values(torch.autograd.grad(y.sum(), x), expected)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)


def test_what_eager_saves_is_saved_without_a_copy():
    x, w = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    h = x.clone()
    y = compile_recorded(lambda h, w: F.pad(h, (9, 9)).sin().sum() + h @ w)[0](h, w)
    assert {saved.data_ptr() for saved in y.grad_fn.saved_tensors} == {h.data_ptr(), w.data_ptr()}


@torch.library.custom_op("restride_test::noise", mutates_args=())
def _noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


_noise.register_fake(torch.empty_like)
_RANDOM = [
    lambda x: F.dropout(x, 0.5),
    lambda x: F.dropout1d(x.view(-1, 4), 0.5).view(-1),
    lambda x: x * torch.rand_like(x),
    lambda x: x * torch.randn_like(x),
    lambda x: x * torch.empty_like(x).exponential_(),
    lambda x: x * torch.randint_like(x, 9),
    lambda x: x * _noise(x.detach()),
    lambda x: checkpoint(F.dropout, x, 0.5, use_reentrant=False),
]


@pytest.mark.parametrize("budget", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("fn", _RANDOM)
def test_the_backward_sees_the_draws_of_the_forward(fn, budget):
    x = torch.ones(400, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compile_recorded(fn)[0](x)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("fn", _RANDOM)
def test_two_draws_are_not_merged(fn):
    assert compile_recorded(lambda x: fn(x) - fn(x))[0](torch.ones(400, requires_grad=True)).any()


def test_a_graph_can_be_retained_after_one_that_was_not():
    x = torch.randn(4, 4, requires_grad=True)
    compiled, _ = compile_recorded(lambda x: (x @ x).sin() @ x)
    expected = torch.autograd.grad(compiled(x).sum(), x)
    assert_values(torch.autograd.grad(compiled(x).sum(), x, retain_graph=True), expected)
