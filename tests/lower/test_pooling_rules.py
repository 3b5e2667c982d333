"""Pooling: ties and NaN, windows that overhang, and windows too large to unroll."""

import math

import pytest
import torch
import torch.nn.functional as F
from layout_support import channels_last, fuses
from support import agrees_with_eager

STATIC = [(torch.randn(2, 3, 8, 11),)]
CHANNELS_LAST = [(channels_last(2, 5, 7, 6),)]
DYNAMIC = [(torch.randn(2, 3, 8, 11),), (torch.randn(4, 2, 13, 36),)]


def compiles(calls):
    """Torch 2.11 specializes the backward of these pools, for any backend."""
    return len(calls) if torch.__version__ < "2.13" else 1


@pytest.mark.parametrize("calls", [CHANNELS_LAST, DYNAMIC], ids=["channels_last", "dynamic"])
def test_max_pooling(calls):
    fuses(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), *calls, grad=True, compiles=compiles(calls))


def test_average_pooling():
    fuses(
        lambda x: [F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)], *DYNAMIC, grad=True, compiles=compiles(DYNAMIC)
    )


@pytest.mark.parametrize("calls", [STATIC, CHANNELS_LAST, DYNAMIC], ids=["static", "channels_last", "dynamic"])
def test_an_adaptive_pool_with_few_outputs_adds_whole_rows_first(calls):
    fuses(lambda x: [F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool3d(x, (2, 2, 7))], *calls, grad=True)


@pytest.mark.parametrize("calls", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_adaptive_pooling(calls):
    fuses(lambda x: (F.adaptive_avg_pool2d(x, (3, 14)), *F.adaptive_max_pool2d(x, (1, 4), True)), *calls, grad=True)


def test_windows_that_overhang_or_are_dilated():
    def fn(x):
        averages = F.avg_pool2d(x, 4, 3, 1, ceil_mode=True), F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3)
        return *averages, *F.max_pool2d(x, (2, 3), (1, 2), 1, 2, ceil_mode=True, return_indices=True)

    fuses(fn, *STATIC, grad=True)


def test_one_and_three_dimensions():
    def fn(line, volume):
        return F.max_pool1d(line, 3, 1, 1), F.avg_pool1d(line, 2), F.max_pool3d(volume, 2), F.avg_pool3d(volume, 4, 1)

    fuses(fn, (torch.randn(2, 3, 9), torch.randn(2, 4, 5, 6)), grad=True)


def test_the_first_maximum_or_the_last_nan_wins():
    x = torch.randn(4, 9, 9).round()
    x[1], x[2, 3:5, 2:4] = -math.inf, math.nan
    fuses(lambda x: [y for k in (3, 7) for y in F.max_pool2d(x, k, 2, k // 2, return_indices=True)], (x,), grad=True)


def test_pooling_fuses_with_its_neighbours():
    report = agrees_with_eager(lambda x: F.max_pool2d(F.pad(x.relu(), (0, 1, 0, 1)), 2) + 1, torch.randn(2, 3, 9, 9))
    assert (len(report.kernels), report.fallbacks) == (1, [])
