"""An output that the loss does not use sends back nothing, as in eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_values, compile_recorded
from torch.testing._internal.two_tensor import TwoTensor


class AddsALoss(torch.autograd.Function):
    """The gradient of its second input does not depend on the incoming one."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones((), device=grad.device)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return (x * scale).round()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def gradient_of_none(x, w):
    scale = w.sqrt()
    return StraightThrough.apply(x, scale), scale * 2, StraightThrough.apply(w, x)


def list_ops(x, w):
    a, b = torch._foreach_sqrt([x, w])
    return *torch._foreach_div([a, b], [x, w]), a * b


def separate(x, w):
    return x * 2, x.sqrt() * w, w.log()


def stacked(x, w):
    h = (x * w).tanh()
    return h, h.abs().sqrt(), F.pad(h / x, (1, 1))[1:]


def split(x, w):
    a, b = (x * 3).chunk(2)
    return a.sqrt(), b * w[:2], (x * 1j).sqrt().real


def constant_gradient(x, w):
    return x.sin(), AddsALoss.apply(x, w.square().sum()), x / w


def changed_input(x, w):
    h = x.clone()
    torch._dynamo.graph_break()
    h.sqrt_()
    return w * 2, h, w.exp()


def across_a_break(x, w):
    a, b = x.sqrt(), w * 2
    torch._dynamo.graph_break()
    c = a.log()
    torch._dynamo.graph_break()
    return b + 1, c * 2, x + w


PROGRAMS = [separate, stacked, split, constant_gradient, gradient_of_none, list_ops, changed_input, across_a_break]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", PROGRAMS)
def test_any_choice_of_outputs(fn, dynamic):
    compiled, record = compile_recorded(fn, dynamic, {"strict": fn is not split})
    for used in itertools.chain.from_iterable(itertools.combinations(range(3), n) for n in (1, 2, 3)):
        results = []
        for each in (compiled, fn):
            x, w = (torch.tensor(row, device=DEVICE, requires_grad=True) for row in ([0, 1, 4, 0.0], [1, 0, 2, 3.0]))
            outputs = each(x, w)
            sum(outputs[n].sum() for n in used).backward()
            results.append((x.grad, w.grad))
        assert [grad is None for grad in results[0]] == [grad is None for grad in results[1]], used
        assert_values(*results)
    assert record.kernels and all(outcome.compiled for outcome in record.outcomes)


def test_a_custom_backward_that_is_not_reached_writes_nothing():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.count[0] += 1
            ctx.count[1] += grad.sum()
            return grad * 2, None

    def fn(x, count):
        return Counted.apply(x, count), Counted.apply(x.sqrt(), count) * 3, x + 1

    counts = []
    for each in (compile_recorded(fn, options={"strict": True})[0], fn):
        counts.append(torch.zeros(2, device=DEVICE))
        for used in (0, 1, 2, 0):
            each(torch.ones(4, device=DEVICE, requires_grad=True), counts[-1])[used].sum().backward()
    assert_values(*counts)


def test_an_unused_output_of_a_tensor_subclass():
    x, w = (TwoTensor(torch.zeros(4, device=DEVICE), torch.zeros(4, device=DEVICE)).requires_grad_() for _ in "xw")
    compile_recorded(separate, options={"strict": True})[0](x, w)[0].sum().backward()
    assert x.grad.a.tolist() == x.grad.b.tolist() == [2] * 4 and w.grad is None


def test_a_graph_with_one_output_has_no_masks():
    compiled, record = compile_recorded(lambda x: (x.sin() * x).sum())
    compiled(torch.randn(5, device=DEVICE, requires_grad=True)).backward()
    assert len(record.graphs) == 2 and not record.library_calls


def test_compiled_autograd_still_runs_the_graph():
    x, w = torch.rand(4, device=DEVICE, requires_grad=True), torch.rand(4, device=DEVICE, requires_grad=True)
    outputs = compile_recorded(separate)[0](x, w)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="restride")):
        outputs[1].sum().backward()
    assert_values((x.grad, w.grad), torch.autograd.grad(separate(x, w)[1].sum(), (x, w)))


def test_a_jagged_output_keeps_the_graph_in_eager_and_says_why():
    values, w = (torch.rand(n, 3, device=DEVICE, requires_grad=True) for n in (5, 1))
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5], device=DEVICE))
    with pytest.warns(UserWarning, match="the ragged size of a nested tensor"):
        compile_recorded(lambda x, w: (w * 2, x.sin()))[0](x, w)[0].sum().backward()
    assert values.grad is None and w.grad.tolist() == [[2] * 3]
