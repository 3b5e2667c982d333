"""Views, joins, pads and windows."""

import pytest
import torch
import torch.nn.functional as F
from layout_support import channels_last, fuses
from support import agrees_with_eager

from torch_backend._ir.view import View
from torch_backend._lower.rules.views import reshaped
from torch_backend._symbolic.index import Size
from torch_backend._symbolic.layout import indices_over

STATIC = [(torch.randn(2, 4, 6, 8),)]
CHANNELS_LAST = [(channels_last(2, 4, 6, 8),)]
DYNAMIC = [(torch.randn(2, 4, 6, 7),), (torch.randn(2, 4, 9, 21),)]


@pytest.mark.parametrize("calls", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_views(calls):
    def fn(x):
        sliced = x[:, 1:, ::2, -3:], x[:, -1], x[..., 100:], x[..., -100:2], *x.unbind(0)
        windows = x.unfold(3, 3, 2), x.diagonal(-2, 3, 1), x.transpose(1, 3).reshape(2, -1)
        moved = x.repeat(2, 1, 2, 1, 1), x.flip(1, -1), x.roll((-3, 17), (3, 2)), x.roll(5)
        return [y * 2 for y in (*sliced, *windows)] + list(moved)

    fuses(fn, *calls, grad=calls is STATIC)


def test_shuffles():
    fuses(
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), *CHANNELS_LAST, grad=True
    )


@pytest.mark.parametrize("calls", [CHANNELS_LAST, DYNAMIC], ids=["channels_last", "dynamic"])
def test_joins(calls):
    def fn(x):
        joined = torch.cat([x, x.new_empty(0), x.double()[..., :3]], -1), torch.stack([x, -x], 2)
        written = x.slice_scatter(x[..., 1::3] * 2, 3, 1, None, 3), x.select_scatter(x[:, 0] * 3, 1, -1)
        return *joined, *written, x.tril(1), x.triu(-2), torch.diag_embed(x[0, 0], -1)

    fuses(fn, *calls, grad=calls is not DYNAMIC)


def test_cat_of_many_operands():
    fuses(lambda *xs: [torch.cat(xs, 1) + 1], [torch.randn(3, n) for n in range(12)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("calls", [CHANNELS_LAST, DYNAMIC], ids=["channels_last", "dynamic"])
def test_pads_that_grow_and_crop(mode, calls):
    fuses(lambda x: [F.pad(x, (3, -2, 1, 4), mode)], *calls, grad=True)


def test_pads_of_one_and_three_dimensions():
    def fn(line, volume):
        modes = "reflect", "replicate", "circular"
        return [F.pad(line, (-1, 3), m) for m in modes] + [F.pad(volume, (1, 0, 0, 2, 1, 1), m) for m in modes]

    fuses(fn, (torch.randn(3, 5), torch.randn(1, 2, 3, 4, 5)), grad=True)


def test_wide_replication_of_one_element():
    fuses(lambda x: [F.pad(x, (40, 2, 0, 33), "replicate")], (torch.randn(2, 3, 1),), grad=True)


def test_image_to_columns_and_back():
    fuses(lambda x: (F.unfold(x, (2, 3), 1, 1, 2), F.unfold(x, 2, (2, 1), (0, 2), (1, 3))), *STATIC, grad=True)


def test_a_chain_of_layout_ops_is_one_kernel():
    def fn(x, y):
        return F.pad(F.pad(x.roll(2, 2), (1, 2, 2, 1), "reflect").transpose(2, 3).flip(2), (0, -8)) * y

    report = agrees_with_eager(fn, torch.randn(2, 3, 6, 8), torch.randn(20))
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_a_fill_that_does_not_fit_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.compile(lambda x: F.pad(x, (1, 1), value=300), backend="restride")(torch.ones(3, dtype=torch.uint8))


def test_reshape_divides_only_within_the_dimensions_that_change():
    batch, length, width = (Size(name, 2, 8) for name in "blw")
    x = View((batch, length, width), torch.float32)
    heads = reshaped(x, (batch, length, 4, width // 4))
    b, t, h, d = i = indices_over(heads.shape, "i")
    assert heads[i] is x[b, t, h * (width // 4) + d]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_gradients_have_eagers_strides(order):
    """Those of a roll or a rotation follow the gradient that reaches them, and that of `glu` is contiguous."""
    functions = [lambda x: F.glu(x, 1), lambda x: x.roll(1, 2), lambda x: x.roll((0, 2), (1, 3))]
    functions += [lambda x: x.rot90(1, (2, 3))]
    uses = [lambda y: y.flatten(), lambda y: y.permute(0, 2, 3, 1).flatten()]
    pairs = [(function, use) for function in functions for use in uses]

    def loss(xs):
        return torch.cat([use(function(x)) for (function, use), x in zip(pairs, xs)]).square().sum()

    x = torch.empty_permuted((2, 4, 6, 8), order).normal_()
    xs = [x.clone().requires_grad_() for _ in pairs]
    ours, eagers = (torch.autograd.grad(fn(xs), xs) for fn in (torch.compile(loss, backend="restride"), loss))
    torch.testing.assert_close(ours, eagers)
    assert [grad.stride() for grad in ours] == [grad.stride() for grad in eagers]
