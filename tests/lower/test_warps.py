"""Antialiased and uint8 resizes, `affine_grid` and `grid_sample`."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_on_calls, agrees_with_eager

from torch_backend._symbolic.layout import points

MODES = ["bilinear", "bicubic"]
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU blends bytes")


def photo(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).permute(0, 3, 1, 2)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", MODES)
@on_the_cpu
def test_bytes_have_eagers_exact_rounding(mode, antialias, long):
    chooser = random.Random(mode)
    cases = [((20, 225), {"size": (33, 224)}), ((40, 9), {"scale_factor": (0.37, 1.05)}), ((5, 301), {"size": (3, 19)})]
    for _ in range(40 if long else 1):
        sides = [chooser.randint(1, chooser.choice([6, 150])) for _ in range(4)]
        cases.append((sides[:2], {"size": sides[2:], "align_corners": chooser.random() < 0.3}))
    for number, (sides, how) in enumerate(cases):
        x = photo(2, *sides, 3 + number % 3)
        agrees_with_eager(
            lambda x, how=how: F.interpolate(x, mode=mode, antialias=antialias, **how),
            x.contiguous() if number % 2 else x,
        )


@on_the_cpu
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_many_taps_of_bytes_are_read_from_a_transposed_copy(layout):
    x = photo(2, 45, 301, 3).contiguous(memory_format=layout)
    record = agrees_with_eager(lambda x: F.interpolate(x, (45, 19), mode="bilinear", antialias=True), x)
    assert "transpose" in record.tactics
    assert not any("gather_words" in code.source.text for code in record.kernels)


@pytest.mark.parametrize("dtype", [pytest.param(torch.uint8, marks=on_the_cpu), torch.float32])
@pytest.mark.parametrize("mode", MODES)
def test_antialiasing_with_symbolic_sizes(mode, dtype):
    calls = [
        (photo(2, *sides, 3).to(dtype).requires_grad_(dtype != torch.uint8),) for sides in ((31, 47), (10, 90), (5, 14))
    ]
    agrees_on_calls(
        lambda x: F.interpolate(x, (10, 14), mode=mode, antialias=True), calls, dynamic=True, tolerance=1e-3
    )


@pytest.mark.parametrize("mode", MODES)
def test_an_infinity_spreads_only_as_far_as_in_eager(mode):
    x = torch.randn(1, 2, 37, 41)
    x[0, 0, 20, 20], x[0, 1, 0, 40] = math.inf, math.nan
    agrees_with_eager(lambda x: F.interpolate(x, (16, 14), mode=mode, antialias=True), x)


@on_the_cpu
@pytest.mark.parametrize("as_floats", [False, True])
def test_a_crop_computes_only_the_pixels_that_it_keeps(as_floats):
    def fn(x):
        x = F.interpolate(x.float() if as_floats else x, (128, 160), mode="bilinear", antialias=True)
        return (x[..., 48:80, 64:96] / 255 - 0.4) / 0.2

    record = agrees_with_eager(fn, photo(2, 240, 320, 3))
    assert max(points(code.kernel.outer) for code in record.kernels) <= 2 * 3 * 70 * 70


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_warp_in_every_mode_with_its_gradients(mode):
    def fn(x, grid):
        ways = itertools.product(["zeros", "border", "reflection"], [False, True])
        return [F.grid_sample(x, grid, mode, padding, aligned) for padding, aligned in ways]

    x, grid = torch.randn(2, 3, 5, 11, dtype=torch.float64), torch.randn(2, 4, 9, 2, dtype=torch.float64) * 1.5
    agrees_with_eager(fn, x.requires_grad_(), grid.requires_grad_())


@on_the_cpu
def test_few_channels_share_their_taps_which_are_gathered_in_pairs(cpu_target):
    calls = [(torch.randn(2, c, 5, w), torch.randn(2, 7, 9, 2)) for c, w in ((3, 11), (3, 2), (4, 40))]
    record = agrees_on_calls(lambda x, grid: F.grid_sample(x, grid, align_corners=False), calls, dynamic=True)
    assert record.tactics[-1] == "interleave"
    assert "gather_pairs" in record.kernels[-1].source.text and "gather(" not in record.kernels[-1].source.text


@on_the_cpu
@pytest.mark.parametrize(
    ("mode", "padding", "sides"),
    [("bilinear", "zeros", (5, 11)), ("bicubic", "reflection", (5, 11)), ("nearest", "border", (3, 4, 5))],
)
def test_many_channels_are_sampled_a_pixel_at_a_time(mode, padding, sides):
    x, grid = torch.randn(2, 19, *sides), torch.randn(2, *sides, len(sides))
    record = agrees_with_eager(
        lambda x, grid: F.grid_sample(x, grid, mode, padding, False),
        x.requires_grad_(),
        grid.requires_grad_(),
        tolerance=1e-4,
    )
    assert "transpose" in record.tactics
    assert not any("scatter_by" in code.source.text for code in record.kernels)


@pytest.mark.parametrize("channels", [2, 9])
def test_coordinates_that_are_not_finite_or_far_away(channels):
    def fn(x, grid):
        return [
            F.grid_sample(x, grid, mode, padding, False)
            for mode in ("bilinear", "nearest")
            for padding in ("zeros", "border")
        ]

    values = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e10, 0.3, 1.0, -1.0])
    agrees_with_eager(fn, torch.randn(1, channels, 4, 5), torch.cartesian_prod(values, values).view(1, 8, 8, 2))


@pytest.mark.parametrize("rank", [2, 3])
def test_an_affine_warp_with_symbolic_sizes(rank):
    def fn(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, align_corners=False), align_corners=False)

    def call(*shape):
        theta = torch.eye(rank, rank + 1) + torch.randn(shape[0], rank, rank + 1) / 5
        return torch.randn(shape[: rank + 2]).double().requires_grad_(), theta.double().requires_grad_()

    agrees_on_calls(fn, [call(5, 6, 7, 9, 8), call(7, 5, 12, 6, 10)], dynamic=True)
