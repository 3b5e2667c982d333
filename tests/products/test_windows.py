"""Convolutions that stage each pixel once."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import nn, randn

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "inference", "always_generate")
FROZEN = {"freezing": True}


def with_a_nan(*shape):
    """It must reach only the outputs that read it."""
    x = randn(shape)
    x.view(-1)[x.numel() // 3] = torch.nan
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_tiles_read_staged_pixels_in_any_rank(cpu_target, dynamic):
    line = nn.Conv1d(20, 32, 5, padding=9, dilation=3)
    plane = nn.Conv2d(6, 96, (3, 5), (2, 1), (1, 0), groups=2, padding_mode="reflect")
    deep, volume = nn.Conv2d(200, 16, 2), nn.Conv3d(3, 16, 3, (1, 2, 1), 1)

    def fn(a, b, c, d):
        return line(a.relu()), plane(b).relu(), deep(c), volume(d)

    sizes = [(301, 23, 9), (77, 130, 13)] if dynamic else [(301, 23, 9)]
    calls = [
        (randn(2, 20, a), with_a_nan(1, 6, 27, b), randn(1, 200, 11, c), randn(2, 3, 4, 19, c)) for a, b, c in sizes
    ]
    record = agrees_on_calls(fn, calls, dynamic=dynamic, options=FROZEN)
    assert record.tactics.count("convolution") == len(record.tactics) >= 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_narrow_groups(cpu_target, dynamic):
    layers = [nn.Conv2d(40, 40, 3, stride, 1, groups=40 // width) for width, stride in ((2, 1), (4, 2), (8, 1))]
    record = agrees_with_eager(
        lambda x: [layer(x).relu() for layer in layers], with_a_nan(2, 40, 9, 13), dynamic=dynamic
    )
    assert record.tactics.count("depthwise") == {"avx512": 3, "avx2": 2}.get(cpu_target, 1)


@pytest.mark.parametrize("options", [{}, FROZEN])
@pytest.mark.parametrize("side", [7, 26])
def test_winograd_in_a_volume_with_few_patches_and_many(cpu_target, options, side):
    layer = nn.Conv3d(40, 64, 3, (2, 1, 1), 1)
    record = agrees_with_eager(layer, with_a_nan(1, 40, 5, side, side + 1), options=options)
    assert "winograd" in record.tactics


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_expansion_is_computed_inside_its_depthwise_convolution(cpu_target, tiny_cache, dynamic):
    def block(stride, taps):
        norm = nn.BatchNorm2d(72)
        nn.init.uniform_(norm.running_var, 0.5, 2)
        layers = nn.Conv2d(12, 72, 1), norm, nn.SiLU(), nn.ZeroPad2d((0, stride - 1) * 2)
        return nn.Sequential(*layers, nn.Conv2d(72, 72, taps, stride, taps // 2 * (2 - stride), groups=72)).eval()

    blocks = block(1, 3), block(2, 5)
    calls = [(with_a_nan(2, 12, *size),) for size in ((19, 70), (40, 11))[: 1 + dynamic]]
    record = agrees_on_calls(lambda x: [each(x) for each in blocks], calls, dynamic=dynamic, options=FROZEN)
    assert set(record.tactics) == {"depthwise"}


@pytest.mark.parametrize(("added", "tactics"), [(0, ["depthwise"]), (8, ["product", "depthwise"])])
def test_an_expansion_reads_no_weights_for_channels_that_a_pad_adds(tiny_cache, added, tactics):
    expand, layer = nn.Linear(12, 72), nn.Conv2d(72 + added, 72 + added, 5, groups=72 + added)

    def fn(x):
        return layer(F.pad(expand(x).relu(), (added, 0)).permute(0, 3, 1, 2))

    assert agrees_with_eager(fn, randn(2, 19, 70, 12)).tactics == tactics


def test_a_pad_rides_in_a_small_depthwise_convolution():
    layer = nn.Conv2d(24, 24, 3, 2, groups=24)
    assert agrees_with_eager(lambda x: layer(F.pad(x, (0, 1, 0, 1))), randn(1, 24, 20, 20)).tactics == ["depthwise"]


def test_a_depthwise_convolution_of_one_tap_after_a_pad():
    layer = nn.Conv2d(24, 24, 1, groups=24)
    assert agrees_with_eager(lambda x: layer(F.pad(x, (1, 1))), randn(1, 24, 9, 9)).tactics == ["depthwise"]


def test_narrow_groups_may_share_one_filter():
    def fn(x, one, repeated):
        return [F.conv2d(x, w, groups=16) for w in (one.expand(32, 2, 3, 3), repeated, torch.ones(32, 2, 3, 3))]

    one = randn(1, 2, 3, 3)
    assert agrees_with_eager(fn, randn(1, 32, 7, 9), one, one.neg().expand(32, 2, 3, 3)).tactics.count("depthwise") == 3


def test_a_padded_blur_of_few_channels_keeps_its_lanes_along_the_rows():
    def blur(x, weight):
        return F.conv2d(F.pad(x, (1, 1, 1, 1)), weight, groups=3)

    tactics = agrees_with_eager(blur, randn(1, 3, 40, 40), randn(3, 1, 3, 3)).tactics
    assert tactics and "depthwise" not in tactics


def test_a_strided_convolution_stores_no_copy_of_its_input():
    layer, image = nn.Conv2d(3, 32, 8, 8), torch.randint(256, (1, 3, 64, 96), dtype=torch.uint8)
    assert len(agrees_with_eager(lambda x: layer(x / 255), image, options=FROZEN).kernels) == 1


def test_freezing_keeps_what_an_op_with_several_results_gives():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 32, 3))
    record = agrees_with_eager(layer, randn(1, 16, 100), options=FROZEN)
    assert record.tactics == ["convolution"]
