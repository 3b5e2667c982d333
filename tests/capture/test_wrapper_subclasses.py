"""A subclass around a single tensor. AOTAutograd unwraps it, and then shows a backend as many plain inputs."""

import pytest
import torch
from support import compile_recorded
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class Boxed(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Boxed({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Boxed(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain_args, plain_kwargs = tree_map_only(Boxed, lambda x: x.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, Boxed, op(*plain_args, **plain_kwargs))
        return return_and_correct_aliasing(op, args, kwargs or {}, result)


@pytest.mark.usefixtures("inference")
@pytest.mark.parametrize("is_given", [True, False])
def test_it_may_be_given_or_made_in_the_graph(is_given):
    def fn(x):
        return (x if is_given else Boxed(x)).flip(0) * 2

    x, (compiled, record) = torch.randn(5, 7), compile_recorded(fn)
    result = compiled(Boxed(x) if is_given else x)
    assert type(result) is Boxed and torch.equal(result.inner, x.flip(0) * 2) and record.kernels


def test_it_is_written_and_gets_its_gradient():
    def fn(x, total):
        total.add_(x.detach())
        return x.flip(0) * x

    x, (compiled, record) = torch.randn(5, 7), compile_recorded(fn)
    leaf, total = Boxed(x).requires_grad_(), Boxed(torch.ones(5, 7))
    (gradient,) = torch.autograd.grad(compiled(leaf, total), leaf, Boxed(torch.ones(5, 7)))
    assert torch.equal(gradient.inner, 2 * x.flip(0)) and torch.equal(total.inner, x + 1) and record.kernels
