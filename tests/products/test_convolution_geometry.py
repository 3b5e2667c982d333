"""Convolutions on maps that fill a block, with the channels, taps and outputs of 1 that make loops vanish or merge."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support import agrees_with_eager

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "always_generate")
BATCH = 5


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


def drawn(rng, grad):
    rank, is_transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.2
    groups, inputs, outputs = (rng.choice(x) for x in ([1, 1, 1, 2, 8, 17], [1, 1, 1, 2, 4, 16], [1, 1, 2, 4, 16, 19]))
    taps, stride, dilation, padding = (
        [rng.choice(x) for _ in range(rank)] for x in ([1, 1, 2, 3, 3, 5], [1, 1, 1, 2], [1, 1, 2, 3], [0, 0, 1, 2])
    )
    pixels = [[150], [rng.choice([1, 14, 14]), 19], [rng.choice([1, 3]), 9, 13]][rank - 1]
    sides = [n * s + (k - 1) * d for n, s, k, d in zip(pixels, stride, taps, dilation, strict=True)]
    x = whole_numbers(rng.choice([1, 2]), groups * inputs, *(n + 4 * is_transposed for n in sides))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.4 else x
    weight = whole_numbers(*((groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)), *taps)
    op = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    layer = functools.partial(op, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return layer, (x.requires_grad_(grad), weight.requires_grad_(grad))


def check(cases, **settings):
    layers, operands = zip(*cases, strict=True)

    def fn(*flat):
        return [layer(x, weight).relu() for layer, x, weight in zip(layers, flat[::2], flat[1::2], strict=True)]

    return agrees_with_eager(fn, *(x for pair in operands for x in pair), **settings)


@pytest.mark.parametrize("taps, dilation", [((3, 3), 2), ((5, 1), 1), ((2, 5), (1, 3))])
def test_a_single_channel_is_read_at_its_taps(cpu_target, taps, dilation):
    layer = functools.partial(F.conv2d, dilation=dilation)
    assert "convolution" in check([(layer, (whole_numbers(2, 1, 30, 41), whole_numbers(16, 1, *taps)))]).tactics


@pytest.mark.parametrize("grad", [False, True])
def test_random_geometries(cpu_target, grad, long):
    rng, tactics = random.Random(f"{cpu_target} {grad}"), set()
    for _ in range(20 if long else 1):
        tactics.update(check([drawn(rng, grad) for _ in range(BATCH)], tolerance=1e-3).tactics)
    assert tactics & {"convolution", "depthwise", "product"}
