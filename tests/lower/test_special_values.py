"""NaN, infinities and overflow give what eager gives, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, TOLERANCE, agrees_on_calls, agrees_with_eager, assert_values, compile_recorded, duplicate

ACTIVATIONS = [
    *(F.relu6, F.hardtanh, F.elu, F.selu, F.celu, F.hardswish, F.hardsigmoid, F.softplus, F.logsigmoid, F.gelu),
    *(F.hardshrink, F.softshrink, F.silu, F.mish, F.leaky_relu, torch.logit),
    lambda x: x.logit(1e-3),
    lambda x: x.hardshrink(lambd=2),
    lambda x: F.elu(x * 1, inplace=True),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.gelu(x.view(-1, 128)[:, :64].repeat(1, 2).t()).t().flatten(),
]
only_with_the_cpus_kernels = pytest.mark.skipif(DEVICE != "cpu", reason="this is how eager's CPU kernels overflow")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_activations_and_their_gradients(dtype):
    huge = torch.finfo(dtype).max * 0.9
    values = [0, -0.0, math.nan, math.inf, -math.inf, huge, -huge, 0.25, 0.5, 1, -1, 3, -3, 7, 40, -40]
    pairs = torch.cartesian_prod(*(torch.tensor(each, dtype=dtype) for each in (values, [1, 0, math.nan, -2])))
    x, grad = duplicate([column.repeat(2) for column in pairs.unbind(1)])

    def activations(xs):
        return [activation(x) for activation, x in zip(ACTIVATIONS, xs)]

    def results(fn):
        xs = [x.clone().requires_grad_() for _ in ACTIVATIONS]
        ys = fn(xs)
        return ys, torch.autograd.grad(ys, xs, [grad] * len(ys))

    compiled, record = compile_recorded(activations, options={"strict": True})
    assert_values(results(compiled), results(activations), max(TOLERANCE[dtype], 1e-7))  # Eager's 1 / 6 is a float32.
    assert record.kernels and not record.fallbacks


@pytest.mark.parametrize(
    ("shapes", "dynamic"), [([(4,), (24,), (7, 11)], False), ([(4,), (64,)], True)], ids=["static", "dynamic"]
)
def test_gradients_at_nan_in_short_tensors_and_remainders(shapes, dynamic):
    """Eager's scalar loop takes those, and treats a NaN otherwise than its vector loop."""
    activations = [F.relu6, F.elu, F.hardswish, F.hardshrink, F.softshrink, lambda x: x.logit(1e-3)]

    def fn(xs):
        return [activation(x) for activation, x in zip(activations, xs)]

    calls = [([torch.full(shape, math.nan, requires_grad=True) for _ in activations],) for shape in shapes]
    agrees_on_calls(fn, calls, dynamic=dynamic)


@only_with_the_cpus_kernels
def test_the_product_in_addcmul_does_not_overflow():
    x = torch.full((64,), 3e38)
    agrees_with_eager(lambda x, y: torch.addcmul(x, x, y), x, torch.full((64,), -1.5))


def overflowing(length, dtype):
    """Rows whose variance overflows. Eager makes some of them NaN, and the others 0."""
    scales = torch.tensor([0.5, 1, 2, 4, 1e5, 1e10], dtype=torch.float64).repeat(4)[:, None]
    return (torch.randn(24, length) * scales * length**0.5 * torch.finfo(dtype).max ** 0.5).to(dtype).requires_grad_()


@only_with_the_cpus_kernels
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_norms_whose_squares_overflow(dtype, dynamic):
    def fn(x):
        return F.layer_norm(x, x.shape[1:]), F.group_norm(x.view(len(x), 2, -1), 1), F.rms_norm(x, x.shape[1:])

    calls = [(overflowing(length, dtype),) for length in (64, 24, 6, 100)]
    spoiled = fn(*calls[0])[0].isnan().all(1)
    assert spoiled.any() and not spoiled.all()
    agrees_on_calls(fn, calls if dynamic else calls[:2], dynamic=dynamic)


@only_with_the_cpus_kernels
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_norms_of_images_whose_squares_overflow(memory_format):
    def fn(x):
        return F.group_norm(x, 2), F.batch_norm(x, None, None, training=True), F.instance_norm(x)

    x = overflowing(256, torch.float32).detach().view(24, 4, 8, 8)
    agrees_with_eager(fn, x.contiguous(memory_format=memory_format).requires_grad_())


@only_with_the_cpus_kernels
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_group_norm_of_large_maps_overflows_where_eagers_does(memory_format):
    x = overflowing(4096, torch.float32).detach().view(24, 4, 32, 32).contiguous(memory_format=memory_format)
    x[0, 0, -1, -1], x[1, 0, 0, 0], x[2, 3, -1, 0] = math.inf, math.inf, math.nan
    agrees_with_eager(lambda x: F.group_norm(x, 2), x)


def test_a_group_norm_is_accurate_where_the_start_of_a_map_is_unlike_the_rest():
    x = torch.randn(2, 4, 64, 64) + 1000
    x[:, :, :8] += 300
    compiled, record = compile_recorded(lambda x: F.group_norm(x, 2), options={"strict": True})
    torch.testing.assert_close(compiled(x).double(), F.group_norm(x.double(), 2), rtol=0, atol=1e-5)
    assert record.kernels
