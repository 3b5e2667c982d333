"""Variants for what symbolic sizes were like in tracing, and launches for which that no longer holds."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls
from torch import randn

from torch_backend._symbolic.guesses import Guess
from torch_backend._symbolic.index import Lookup
from torch_backend._symbolic.node import find

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def variants_on(fn, calls, **settings):
    record = agrees_on_calls(fn, calls, dynamic=True, **settings)
    (code,) = record.kernels
    assert not any(find(Guess, variant.nest) for variant in code.schedule.variants)
    return code.schedule.variants


@pytest.mark.parametrize(
    ("how", "sides"),
    [
        ({"mode": "bilinear"}, [(66, 70, 132, 140), (9, 5, 18, 10), (9, 5, 18, 11), (8, 6, 3, 12)]),
        ({"mode": "bilinear", "align_corners": True}, [(66, 70, 131, 139), (9, 5, 17, 9), (9, 5, 18, 10)]),
        ({"mode": "nearest-exact"}, [(90, 70, 30, 280), (12, 5, 4, 20), (13, 5, 4, 20)]),
    ],
)
def test_a_whole_ratio_needs_no_tables(how, sides):
    calls = [(randn(1, 1, h, w), torch.empty(size, dtype=torch.bool)) for h, w, *size in sides]
    guessed, *_, general = variants_on(lambda x, like: F.interpolate(x, like.shape, **how), calls)
    assert not find(Lookup, guessed.nest)
    assert find(Lookup, general.nest)


def test_another_ratio_still_has_the_variant_for_three_channels():
    def fn(image):
        return F.interpolate(image.permute(2, 0, 1)[None].float(), (70, 80), mode="bilinear").contiguous()

    shapes = (140, 160, 3), (141, 160, 3), (140, 160, 4)
    variants = variants_on(fn, [(torch.randint(256, shape, dtype=torch.uint8),) for shape in shapes])
    assert [list(variant.sizes.values()) for variant in variants] == [[0, 0, 3], [3], []]


def test_a_chain_of_whole_ratios():
    def fn(x, middle, last):
        return F.interpolate(F.interpolate(x, middle.shape[2:]) + middle, last.shape[2:]) + last

    lengths = (70, 140, 280), (5, 10, 20), (5, 10, 21), (5, 11, 22)
    variants_on(fn, [tuple(randn(1, 1, n) for n in each) for each in lengths])


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_adaptive_windows_are_unrolled_while_they_stay_as_short(pool):
    calls = [(randn(1, 1, h, w),) for h, w in ((71, 150), (70, 140), (20, 33), (300, 150), (75, 900))]
    guessed, *_, general = variants_on(lambda x: pool(x, (35, 70)), calls)
    assert (len(guessed.kernel.stages), len(general.kernel.stages)) == (1, 2)
