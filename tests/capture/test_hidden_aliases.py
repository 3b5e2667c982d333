"""Ops that return their input or a view of it in eager, though their schemas do not say so."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import nn

ALIASES = [
    lambda x: F.dropout(x, 0.5, training=False),
    lambda x: F.dropout(x, 0.0),
    lambda x: torch.dropout(x, 0.5, False),
    lambda x: torch.ops.aten.dropout(x, 0.5, False),
    lambda x: F.dropout(x, 0.5, training=False).view(-1),
    lambda x: torch.vmap(lambda row: F.dropout(row, 0.5, training=False))(x),
    nn.Dropout().eval(),
    nn.Dropout1d().eval(),
    lambda x: F.dropout2d(x[None], 0.0),
    lambda x: F.dropout3d(x[None], 0.0),
    nn.AlphaDropout().eval(),
    nn.FeatureAlphaDropout().eval(),
]


def written_through(aliases):
    def fn(xs):
        return [alias(x).mul_(2) for alias, x in zip(aliases, xs)], [x + 1 for x in xs]

    return fn


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_an_inactive_dropout_reaches_its_input(dynamic):
    xs = [torch.randn(2, 3, 4) for _ in ALIASES]
    assert agrees_with_eager(written_through(ALIASES), xs, dynamic=dynamic).kernels


def test_such_a_write_reaches_the_gradient():
    def fn(x):
        y = x * 3
        F.dropout(y, 0.5, training=False).mul_(2)
        return y

    agrees_with_eager(fn, torch.randn(7, requires_grad=True))


def test_a_dropout_of_nothing_is_its_input():
    x = torch.randn(0, 3)
    assert torch.compile(lambda x: (F.dropout(x, 0.5), x + 1), backend="restride")(x)[0] is x


def test_a_write_to_an_unsafe_split_or_a_dequantized_float_reaches_its_input():
    aliases = [
        lambda x: x.unsafe_chunk(2, dim=1)[1],
        lambda x: torch.unsafe_split(x, 1)[0],
        lambda x: x.unsafe_split_with_sizes([1, 3], 2)[1],
        lambda x: x.dequantize(),
    ]
    agrees_on_calls(written_through(aliases), [([torch.randn(2, 3, 4) for _ in aliases],)])


def test_torchs_own_kernels_are_back_after_tracing():
    ops = torch.ops.aten.dropout.default, torch.ops.aten.hardshrink.default
    before = [dict(op.py_kernels) for op in ops]
    agrees_with_eager(lambda x: F.hardshrink(F.dropout(x, training=False)), torch.randn(7))
    assert [op.py_kernels for op in ops] == before
