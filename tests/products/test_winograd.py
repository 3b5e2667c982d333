"""Winograd's convolution: where it is used, how large its error is, and that a bad pixel stays in its own outputs."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded
from torch import nn, randn

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def convolve(x, w):
    return F.conv2d(x, w, padding=1)


def winograd(x, w):
    compiled, record = compile_recorded(convolve)
    result = compiled(x, w)
    assert "winograd" in record.tactics
    return result


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_with_layout_ops_around_it(cpu_target, frozen, dynamic):
    layer = nn.Conv2d(37, 32, 3).requires_grad_(False)

    def fn(low, skip):
        x = torch.cat((skip, F.interpolate(low, scale_factor=2.0)), 1)
        return F.silu(layer(F.pad(x, (1, 1, 2, 1), mode="reflect")))

    calls = [(randn(n, 30, h, w), randn(n, 7, 2 * h, 2 * w)) for n, h, w in [(2, 21, 25), (3, 2, 3), (2, 9, 70)]]
    record = agrees_on_calls(fn, calls[: 3 if dynamic else 1], dynamic=dynamic, options={"freezing": frozen})
    assert record.tactics.count("winograd") == len(record.graphs) and record.library_calls == []


def test_the_option_turns_it_off():
    record = agrees_with_eager(convolve, randn(1, 32, 40, 40), randn(32, 32, 3, 3) / 17, options={"winograd": False})
    assert "winograd" not in record.tactics and "convolution" in record.tactics


@pytest.mark.parametrize("channels", [32, 64, 100, 256])
@pytest.mark.parametrize("pixels", [torch.randn, torch.rand, lambda *shape: randn(shape).relu()])
def test_the_error_is_within_twice_eagers(channels, pixels):
    """With channels last, where eager too adds up one long sum. It is more exact on planar images."""
    x, w = pixels(2, 40, 40, channels).permute(0, 3, 1, 2), randn(64, channels, 3, 3)
    exact = convolve(x.double(), w.double())
    ours, eagers = ((result - exact).norm().item() for result in (winograd(x, w), convolve(x, w)))
    assert ours <= 2 * eagers


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e30, 1e6])
def test_a_bad_pixel_spoils_no_output_that_does_not_read_it(bad):
    x, w = randn(1, 32, 41, 43), randn(32, 32, 3, 3) / 17
    for place in [(0, 0, 0), (5, 3, 4), (31, 17, 22), (9, 40, 42), (2, 28, 11)]:
        x[0][place] = bad
    torch.testing.assert_close(
        winograd(x, w), convolve(x.double(), w.double()).float(), equal_nan=True, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_weight_spoils_only_its_channel(bad):
    x, w = torch.rand(1, 32, 41, 43) + 1, randn(32, 32, 3, 3) / 17
    w[3, 4, 1, 1] = bad
    torch.testing.assert_close(winograd(x, w), convolve(x, w), equal_nan=True, rtol=1e-4, atol=1e-4)


def whole(low, high, *shape):
    return torch.randint(low, high, shape).float()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_whole_numbers_are_exact(cpu_target, frozen, dynamic):
    layer = nn.Conv2d(37, 64, 3, padding=1).requires_grad_(False)
    layer.weight.copy_(whole(-128, 128, 64, 37, 3, 3))
    layer.bias.copy_(whole(-1000, 1000, 64))
    calls = [(whole(0, 256, n, 37, h, w),) for n, h, w in [(2, 41, 50), (3, 2, 3), (2, 9, 71)]]
    record = agrees_on_calls(
        layer, calls[: 3 if dynamic else 1], dynamic=dynamic, options={"freezing": frozen}, tolerance=0
    )
    assert "winograd" in record.tactics


def test_whole_numbers_are_exact_in_any_form():
    x, w = whole(0, 16, 1, 32, 41, 43), whole(-8, 8, 32, 32, 3, 3)
    powers = 2.0 ** whole(-20, 20, 32, 1, 1)
    with_a_hole = x.clone()
    with_a_hole[..., 8:30, 5:25] = 0
    forms = [
        (x / 64, w * powers[:, None]),
        (x * powers, w / powers),
        (with_a_hole, w),
        (x * (x > 13), w * (w < -6)),
        (whole(0, 2**16, *x.shape), whole(-1, 2, *w.shape)),
        (whole(0, 2, *x.shape), whole(-(2**15), 2**15, *w.shape)),
    ]
    compiled, record = compile_recorded(convolve)
    for x, w in forms:
        assert torch.equal(compiled(x, w).double(), convolve(x.double(), w.double()))
    assert "winograd" in record.tactics


def test_whole_numbers_are_exact_beside_real_ones():
    x, w = whole(0, 16, 1, 32, 41, 43), whole(-8, 8, 32, 32, 3, 3)
    x[..., 22:] += torch.rand(41, 21)
    w[5:] += torch.rand(27, 32, 3, 3)
    got, exact = winograd(x, w), convolve(x.double(), w.double()).float()
    assert torch.equal(got[:, :5, :, :21], exact[:, :5, :, :21])
    torch.testing.assert_close(got, exact, rtol=1e-4, atol=1e-2)


def test_the_gradients_of_whole_numbers_are_exact():
    x, w = whole(0, 16, 1, 32, 41, 43).requires_grad_(), whole(-8, 8, 32, 32, 3, 3).requires_grad_()
    compiled, record = compile_recorded(convolve)
    grad = whole(-8, 8, *x.shape)
    ours, eagers = (torch.autograd.grad(fn(x, w), (x, w), grad) for fn in (compiled, convolve))
    assert all(map(torch.equal, ours, eagers)) and record.tactics.count("winograd") == 2


def test_real_values_keep_the_transforms():
    """Only through those does a pixel change the last bits of an output that does not read it."""
    x, w = randn(1, 32, 40, 40).relu(), randn(32, 32, 3, 3)
    compiled, _ = compile_recorded(convolve)
    for pixels, weights in [(x, w), (x, w.bfloat16().float()), (x, w.sign()), (x.sign(), w)]:
        moved = pixels.clone()
        moved[..., 1::4, 1::4] = pixels[..., 1::4, 1::4].flip(1)
        changed = compiled(pixels, weights)[..., 3::4, 3::4] != compiled(moved, weights)[..., 3::4, 3::4]
        assert changed.any(1).float().mean() > 0.9
