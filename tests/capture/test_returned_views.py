"""Outputs are views of each other, and of hidden tensors, as they are in eager."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_values, compile_recorded


def family(tensors):
    """Each tensor's base, and whose version moves when it is changed."""
    known = [*tensors, *(t._base for t in tensors)]
    bases = [
        t._base is not None and (next(n for n, k in enumerate(known) if k is t._base), t._base.shape) for t in tensors
    ]
    moved = []
    for changed in tensors:
        before = [t._version for t in tensors]
        torch.autograd.graph.increment_version(changed)
        moved.append([t._version > version for t, version in zip(tensors, before, strict=True)])
    return bases, moved, [[a is b for a in tensors] for b in tensors], [t.requires_grad for t in tensors]


def _written_through(y):
    y.view(-1).add_(1)
    return y, y.t()


_SHARED = [
    lambda y: (y, y[1:]),
    lambda y: (y[1:], y, y.t()[2]),
    lambda y: (y[1:], y[:2]),
    lambda y: (y, y.view(y.shape)),
    lambda y: (y, y.detach()),
    lambda y: (y.detach()[1:], y),
    lambda y: (y, y.t().reshape(-1)),
    lambda y: (y, y.expand(2, -1, -1)),
    _written_through,
]
_WITHOUT_GRAD = [
    lambda y: (y[1:],),
    lambda y: y.chunk(2),
    lambda y: (y, *y.unbind()[:2]),
    lambda y: (F.linear(y[None], y, y[:, 0]),),
    lambda y: (z := y[None] @ y.t(), z[0]),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("views", "mode"),
    [(views, mode) for views in _SHARED + _WITHOUT_GRAD for mode in ("plain", "no_grad")]
    + [(views, "grad") for views in _SHARED],
)
def test_bases_and_version_counters(views, mode, dynamic):
    def fn(x):
        return views(x * 2)

    x = torch.randn(4, 6, requires_grad=mode == "grad")
    compiled, record = compile_recorded(fn, dynamic, {"strict": True})
    with torch.set_grad_enabled(mode != "no_grad"):
        got, expected = compiled(x), fn(x)
    assert_values(got, expected)
    assert family(got) == family(expected) and record.kernels


def test_a_returned_view_can_take_part_in_autograd():
    def program(fn):
        whole, part = fn(torch.ones(4), torch.ones(4))
        w = torch.ones(3, requires_grad=True)
        part.mul_(w)
        return torch.autograd.grad(whole.sum(), w)

    def fn(x, counter):
        counter += 1
        return (y := x * 2), y[1:]

    assert_values(program(compile_recorded(fn)[0]), program(fn))


def test_inference_mode():
    with torch.inference_mode():
        whole, part = compile_recorded(lambda x: (y := x * 2, y[1:]))[0](torch.ones(4))
        part.zero_()
    assert whole.tolist() == [2, 0, 0, 0]
