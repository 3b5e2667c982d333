"""`topk` and `sort`."""

import math

import pytest
import torch
from support import DEVICE, agrees_on_calls, agrees_with_eager

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="eager's order among ties is its CPU kernel's")


def with_ties(*shape, dtype=torch.float32, most=6):
    x = torch.randint(-most, most, shape).to(dtype)
    if dtype.is_floating_point:
        for value in (math.nan, -math.nan, math.inf, -math.inf, -0.0):
            x[torch.rand(shape) < 0.01] = value
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_sorting_is_stable_and_puts_nan_last(dtype):
    def fn(x):
        return (
            x.sort(stable=True),
            x.sort(0, descending=True),
            x.sort(stable=True, descending=True),
            x.sort(),
            x[:, :7].argsort(),
        )

    agrees_with_eager(fn, with_ties(19, 70, dtype=dtype), tolerance=0)


@pytest.mark.parametrize("length, k", [(16, 1), (16, 2), (100, 7), (301, 8), (256, 4), (5000, 50), (5000, 300)])
def test_topk_leaves_ties_where_eager_does(length, k):
    def fn(x):
        return x.topk(k), x.topk(k, largest=False), x.topk(k, sorted=False)

    rising = torch.arange(length).float().expand(1, -1)
    x = torch.cat([with_ties(6, length), with_ties(6, length, most=500), torch.randn(6, length), rising, -rising])
    agrees_with_eager(fn, x, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
def test_a_few_greatest_may_be_the_extremes_of_their_type(dtype):
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    x = torch.randperm(4 * 37).view(4, 37).to(dtype)
    x[0, 5], x[1, 36], x[2], x[3, 1:] = limits.max, limits.min, limits.min, limits.max
    agrees_with_eager(lambda x: (x.topk(3), x.topk(3, largest=False)), x, tolerance=0)


def test_routing_is_one_kernel_with_the_softmax_before_it():
    record = agrees_with_eager(lambda x: x.softmax(-1).topk(2), torch.randn(100, 16))
    assert record.tactics == ["reduce"]


def test_symbolic_rows_may_grow_long():
    calls = [(torch.randn(*shape, requires_grad=True), k) for shape, k in (((5, 9), 3), ((3, 2000), 20), ((4, 40), 40))]
    agrees_on_calls(lambda x, k: (x.topk(k), (x * 2).sort()), calls, dynamic=True)
