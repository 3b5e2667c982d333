"""`F.interpolate`, down to which pixel eager's rounding picks."""

import math

import pytest
import torch
import torch.nn.functional as F
from layout_support import channels_last, fuses
from support import agrees_with_eager, assert_values, compile_recorded

from torch_backend._lower.formulas import sampling
from torch_backend._ops import whole

MODES = [("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True), ("bicubic", False)]


@pytest.mark.parametrize(("mode", "align_corners"), MODES)
def test_sizes_and_scales(mode, align_corners):
    def fn(x, last):
        how = {"mode": mode, "align_corners": align_corners}
        scaled = F.interpolate(x, scale_factor=(0.5, 2), **how), F.interpolate(last, scale_factor=(1.1, 2.3), **how)
        return *scaled, F.interpolate(x, (1, 37), **how)

    fuses(fn, (torch.randn(2, 3, 6, 21), channels_last(2, 5, 7, 4)), grad=True)


@pytest.mark.parametrize(("mode", "align_corners"), [("nearest", None), ("bilinear", False)])
def test_symbolic_sizes(mode, align_corners):
    def fn(x, like):
        how = {"mode": mode, "align_corners": align_corners}
        return F.interpolate(x, like.shape, **how), F.interpolate(x, scale_factor=(2.0, 1.2), **how)

    shapes = [((6, 7), (11, 5)), ((5, 4), (5, 40)), ((9, 70), (2, 140))]
    fuses(fn, *[(torch.randn(2, 3, *a), torch.empty(b, dtype=torch.bool)) for a, b in shapes], grad=True)


def test_one_and_three_dimensions():
    def fn(line, volume):
        lines = [F.interpolate(line, 50, mode=mode) for mode in ("linear", "nearest")]
        return lines + [F.interpolate(volume, (12, 2, 8), mode=mode) for mode in ("trilinear", "nearest-exact")]

    fuses(fn, (torch.randn(2, 3, 7, dtype=torch.float64), channels_last(1, 4, 3, 5, 4)), grad=True)


@pytest.mark.parametrize(("mode", "inputs", "outputs"), [("nearest", 26, 22), ("nearest-exact", 2, 61)])
def test_nearest_rounds_in_float32(mode, inputs, outputs):
    x = torch.arange(float(inputs)).view(1, 1, -1)
    exact = (2 * torch.arange(outputs) + (mode != "nearest")) * inputs // (2 * outputs)
    assert not torch.equal(F.interpolate(x, outputs, mode=mode).flatten().long(), exact)
    fuses(lambda x: (F.interpolate(x, outputs, mode=mode), F.interpolate(x[None], (1, outputs), mode=mode)), (x,))


def test_nearest_shortcuts_depend_on_the_kernel_that_eager_picks():
    """A scale of 1.2 leaves 4 rows at 4. Eager copies them for small or channels-last images, and not for others."""

    def fn(*images):
        return [F.interpolate(x, scale_factor=(1.2, 2.1)) for x in images]

    fuses(fn, (torch.randn(1, 4, 4, 8), torch.randn(1, 4, 4, 80), channels_last(1, 4, 4, 80)), grad=True)


def test_coordinates_far_from_the_origin_round_as_in_eager():
    fuses(lambda x: [F.interpolate(x, 7001, mode="linear")], (torch.randn(1, 1, 5003),), grad=True)


def test_an_infinite_gradient_reaches_only_what_it_does_in_eager():
    weights = torch.ones(1, 1, 23)
    weights[..., 11] = math.inf
    fuses(
        lambda x, w: [F.interpolate(x, 23, mode="linear") * w.detach() + w], (torch.rand(1, 1, 9), weights), grad=True
    )


def test_narrow_types():
    def fn(image, half):
        return F.interpolate(image, scale_factor=1.7), F.interpolate(half, scale_factor=2.0, mode="bilinear")

    fuses(fn, (torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8), torch.rand(1, 2, 5, 6).bfloat16()))


def test_what_is_not_fused_is_one_eager_op():
    report = agrees_with_eager(lambda x: F.interpolate(x, (4, 5)) + 1, torch.rand(1, 1, 1, whole.HUGE), fused=False)
    assert len(report.kernels) == 1
    assert ["or more elements" in given for _, given in report.fallbacks] == [True]


def test_a_resize_fuses_with_its_neighbours():
    def fn(image, lateral):
        return F.interpolate(image.permute(0, 3, 1, 2).float(), lateral.shape[2:], mode="bilinear") / 255 + lateral

    report = agrees_with_eager(fn, torch.randint(256, (1, 30, 40, 3), dtype=torch.uint8), torch.randn(1, 3, 12, 17))
    assert (len(report.kernels), report.fallbacks) == (1, [])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mode", "inputs", "outputs"),
    [
        ("linear", [5], [5]),
        ("bilinear", [5, 6], [5, 6]),
        ("bilinear", [5, 6], [5, 9]),
        ("trilinear", [4, 5, 6], [4, 5, 6]),
        ("bicubic", [7, 8], [7, 8]),
    ],
)
def test_an_infinity_goes_through_an_unchanged_extent_as_in_eager(mode, inputs, outputs, dynamic):
    x, weights = torch.randn(2, 2, *inputs), torch.randn(2, 2, *outputs)
    x[(0, 0, *[2] * len(inputs))] = weights[(1, 1, *[2] * len(inputs))] = math.inf
    x.requires_grad_()
    agrees_with_eager(lambda x, w, size: F.interpolate(x, size, mode=mode) * w, x, weights, outputs, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_where_eager_copies_an_unchanged_image_infinities_stay(monkeypatch, mode, dynamic):
    monkeypatch.setattr(sampling, "cpu_copies_unchanged", lambda *_: True)  # As on CUDA.
    resize, record = compile_recorded(lambda x, size: F.interpolate(x, size, mode=mode), dynamic)
    x = torch.randn(2, 3, 5, 6)
    assert_values(resize(x.clone().requires_grad_(), [7, 9]), F.interpolate(x, [7, 9], mode=mode))
    x[0, 0, 2, 2] = math.inf
    y = resize(x.requires_grad_(), [5, 6])
    assert torch.equal(y, x) and torch.equal(torch.autograd.grad(y, x, x)[0], x)
    assert not record.fallbacks
