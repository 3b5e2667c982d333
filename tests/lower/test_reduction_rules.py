"""The corners of reductions, norms and losses: NaN, ties, empty rows, accuracy, and the state that they update."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_with_eager
from torch import nn

ROWS = torch.tensor(
    [[1, 5, 5, -2, -2], [0, math.nan, 9, math.nan, 1], [-math.inf] * 5, [1, math.inf, 2, -math.inf, 0], [0.0] * 5]
)


def assert_fused(fn, *args):
    report = agrees_with_eager(fn, *args)
    assert report.kernels and not report.fallbacks
    return report


def compiled(fn, **options):
    torch._dynamo.reset()
    return torch.compile(fn, backend="restride", options={"strict": True}, **options)


@pytest.mark.parametrize("dim", [0, 1])
def test_ties_infinities_and_nan(dim):
    def fn(x):
        extremes = *x.max(dim), *x.min(dim), x.argmax(), x.nansum(dim), x.norm(math.inf, dim), x.any(dim), x.all(dim)
        return extremes, x.softmax(dim), x.log_softmax(dim), x.logsumexp(dim), torch._safe_softmax(x, dim)

    assert_fused(fn, ROWS if dim else ROWS.t().contiguous())


def test_empty_rows_and_rank_zero():
    def fn(empty, scalar):
        identities = empty.sum(1), empty.prod(1), empty.mean(1), empty.all(1), empty.logsumexp(1), empty.norm(2, 1)
        return identities, empty.softmax(1), scalar.sum(0), scalar.argmax(-1), scalar.softmax(0), scalar.cumsum(0)

    assert_fused(fn, torch.empty(3, 0), torch.tensor(2.5))


def test_narrow_types_accumulate_widely():
    def fn(half, byte):
        return half.sum(), (half * 100).mean(), half.var(), byte.sum(), byte.sum(dtype=torch.uint8), (byte > 9).sum()

    assert_fused(fn, torch.rand(5000).half(), torch.randint(256, (5000,), dtype=torch.uint8))


def test_a_row_of_one_large_value_normalizes_to_zero():
    x = (torch.rand(9, 1) * 1e7).repeat(1, 700)
    results = compiled(lambda x: (F.layer_norm(x, (700,)), F.group_norm(x[:, None], 1), x.std(1)))(x)
    assert [result.abs().max().item() for result in results] == pytest.approx([0, 0, 0], abs=1e-3)


def test_long_rows_are_accurate():
    def fn(x):
        return x.sum(), x.var(), x.cumsum(0)[-1]

    x = torch.rand(1 << 20) + 1000
    torch.testing.assert_close(compiled(fn)(x), fn(x.double()), rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x * w).softmax(-1),
        lambda x, w: F.layer_norm(x + 1, (40,), w, w).relu(),
        lambda x, w: F.rms_norm(x, (40,), w),
        lambda x, w: F.pad(x, (1, 1)).argmax(-1),
    ],
    ids=["softmax", "layer_norm", "rms_norm", "argmax"],
)
def test_the_passes_over_a_row_are_one_kernel(fn):
    assert len(assert_fused(fn, torch.randn(6, 9, 40), torch.randn(40)).kernels) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_norms_train_as_in_eager(dynamic):
    theirs = nn.Sequential(nn.BatchNorm2d(6), nn.GELU(), nn.GroupNorm(2, 6), nn.SiLU(), nn.LayerNorm(7), nn.RMSNorm(7))
    for parameter in theirs.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    ours = copy.deepcopy(theirs)
    fused = compiled(lambda x: ours(x), dynamic=dynamic)
    for training in (True, True, False):
        x, tangent = torch.randn(4, 6, 5, 7, requires_grad=True), torch.randn(4, 6, 5, 7)
        results = []
        for model, call in ((ours, fused), (theirs, theirs)):
            model.train(training)
            y = call(x)
            results.append((y, torch.autograd.grad(y, [x, *model.parameters()], tangent), list(model.buffers())))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_cross_entropy_checks_its_targets():
    fn, x = compiled(lambda x, target: F.cross_entropy(x, target)), torch.randn(4, 10, requires_grad=True)
    target = torch.tensor([9, -100, 0, 3])
    got, expected = fn(x, target), F.cross_entropy(x, target)
    torch.testing.assert_close((got, torch.autograd.grad(got, x)), (expected, torch.autograd.grad(expected, x)))
    with pytest.raises(IndexError, match="Target 10 is out of bounds"):
        fn(x, torch.tensor([9, -100, 10, 3]))


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(32), nn.GroupNorm(2, 6), nn.BatchNorm1d(6)], ids=lambda m: type(m).__name__
)
def test_half_values_with_float32_parameters_keep_float32_statistics(norm):
    x, tangent = (torch.randn(4, 6, 32) + 50).bfloat16().requires_grad_(), torch.randn(4, 6, 32).bfloat16()
    ours = torch.autograd.grad(compiled(lambda x: norm(x))(x), [x, norm.weight], tangent)
    exact = torch.autograd.grad(norm(x.float()), [x, norm.weight], tangent.float())
    torch.testing.assert_close(ours[0], exact[0], rtol=2e-2, atol=2e-2)
    torch.testing.assert_close(ours[1], exact[1], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_spread_of_tiny_and_huge_values(dtype):
    def fn(x, scale):
        spreads = x.std(-1), x.std(), *torch.std_mean(x, 0)
        return [y / scale for y in spreads], x.var(-1).isinf(), torch.var_mean(x, 0, correction=0)[0] == 0

    for scale in (1e-30, 1e-22, 4e18, 1e25, 1e37):
        assert_fused(fn, (torch.randn(6, 50) * scale).to(dtype), torch.tensor(scale))


def test_a_variance_that_overflows_is_infinite():
    assert_fused(lambda x: (x.var(-1), x.std()), torch.randn(4, 50, dtype=torch.float64) * 1e200)


@pytest.mark.parametrize("scale", [1e-25, 1e18, 1e30])
def test_norms_of_tiny_and_huge_values(scale):
    def fn(x, mean, variance):
        by_row = F.layer_norm(x, [40]), F.rms_norm(x, [40]), F.group_norm(x, 2), F.normalize(x, dim=-1)
        by_channel = F.batch_norm(x, mean, variance, training=True), F.instance_norm(x)
        return by_row, by_channel, x.norm(dim=0) / scale, x.norm(3, dim=-1) / scale

    assert_fused(fn, torch.randn(3, 4, 40) * scale, torch.zeros(4), torch.ones(4))


@pytest.mark.skipif(DEVICE != "cpu", reason="this is where eager's CPU kernel overflows")
def test_a_group_norm_of_large_maps_with_one_huge_value():
    """The first two places are among those that the rough mean samples."""
    cases = [(value, place) for value in (1e30, -3e38, float("inf")) for place in (0, 1, 1008, 1009)]
    x = torch.randn(len(cases), 2, 40, 40)
    for sample, (value, place) in zip(x, cases, strict=True):
        sample.view(-1)[place] = value
    record = agrees_with_eager(lambda x: torch.native_group_norm(x, None, None, len(cases), 2, 1600, 1, 1e-5), x)
    assert record.kernels


@pytest.mark.skipif(DEVICE != "cpu", reason="this is the rounding of eager's CPU kernels")
def test_a_gradient_that_cancels_is_rounded_as_in_eager():
    x = (torch.rand(1, 1024) * 2 - 1).bfloat16().requires_grad_()
    agrees_with_eager(lambda x: F.normalize(x, p=0.5, dim=0), x, tolerance=0)


@pytest.mark.parametrize("dtype, overflowing", [(torch.float16, 12), (torch.bfloat16, 90), (torch.float32, 90)])
def test_soft_margin_loss_overflows_where_eager_does(dtype, overflowing):
    def fn(x, target):
        return [F.soft_margin_loss(x, target, reduction=reduction) for reduction in ("none", "mean", "sum")]

    x = torch.tensor([0.5, -3, 5.25, -overflowing, overflowing], dtype=dtype, requires_grad=True)
    target = torch.tensor([1, 1, -2, 1, 1], dtype=dtype)
    assert fn(x, target)[0].isinf().tolist() == [False, False, False, True, False]
    assert_fused(fn, x, target)


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.smooth_l1_loss])
def test_one_loss_that_overflows_float16_makes_the_mean_infinite(loss):
    x, target = torch.randn(2, 1 << 20).half()
    x[7], target[7] = 40_000, -40_000
    assert loss(x, target).isinf()
    assert_fused(loss, x, target)
