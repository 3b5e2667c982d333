"""An output that the loss does not use sends back nothing, as in eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_values, compile_recorded


class AddsALoss(torch.autograd.Function):
    """The gradient of its second input does not depend on the incoming one."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones((), device=grad.device)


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


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [separate, stacked, split, constant_gradient, changed_input, across_a_break])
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
