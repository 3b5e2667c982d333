"""The corners of pointwise ops that OpInfo's samples miss: special values, promotion, wrapping and errors."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_with_eager

from torch_backend._ir.view import View
from torch_backend._lower.formulas.elementwise import common_type

SPECIAL = torch.tensor([0.0, -0.0, 0.1, -0.5, 1, -1, 2.5, 3, -3, 7, -30, 100, math.inf, -math.inf, math.nan])


def assert_fused(fn, *args):
    report = agrees_with_eager(fn, *args)
    assert report.kernels and not report.fallbacks


def compiled(fn, **options):
    torch._dynamo.reset()
    return torch.compile(fn, backend="restride", **options)


def all_pairs(values):
    return [column.contiguous() for column in torch.cartesian_prod(values, values).unbind(1)]


def test_promotion_is_eagers():
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64
    operands = [True, 2, 2.5, *(torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in [(), (2,)])]
    for a in operands:
        for b in operands:
            views = (View(tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in (a, b))
            assert common_type(*views) == torch.result_type(a, b)


def test_functions_at_special_values():
    names = "abs sign signbit reciprocal rsqrt round frac sigmoid relu tanh erf exp log1p isnan isinf nan_to_num logit"

    def fn(x):
        powers = [x**exponent for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.5)]
        return [getattr(torch, name)(x) for name in names.split()], powers, x.clamp(-1, 2), x.clamp(math.nan, 2)

    assert_fused(fn, SPECIAL)


def test_activations_at_special_values():
    names = "silu mish elu selu celu softplus logsigmoid hardtanh hardsigmoid hardswish leaky_relu softshrink"
    assert_fused(lambda x: [F.gelu(x, approximate="tanh"), *(getattr(F, name)(x) for name in names.split())], SPECIAL)


def test_binary_functions_at_special_values():
    names = "floor_divide remainder fmod pow maximum fmin copysign xlogy logaddexp atan2 le ne logical_xor"
    assert_fused(lambda a, b: [getattr(torch, name)(a, b) for name in names.split()], *all_pairs(SPECIAL))


def test_the_sign_of_zero_is_kept():
    relu = torch.relu if DEVICE == "cpu" else torch.clone  # CUDA's maximum of -0.0 and 0.0 is 0.0.
    assert_fused(lambda x: [1 / y for y in (relu(x), -x, x + 0, x * 0, x // 5, x.ceil(), x.abs())], SPECIAL)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_at_their_limits(dtype):
    def fn(a, b):
        divisor = torch.where((b == 0) | (b == -1), 3, b)
        quotients = a // divisor, a % divisor, a.fmod(divisor), a.div(divisor, rounding_mode="trunc")
        return quotients, a // 4, a % 4, a // 7, a << b, a >> b, a >> 70, a**b, a**5, a * b, a.sub(b, alpha=3), a.abs()

    limits = torch.iinfo(dtype)
    values = torch.tensor([0, 1, -1, 2, -7, 7, 8, 31, 32, 63, 64, limits.min, limits.max]).to(dtype)
    assert_fused(fn, *all_pairs(values))


def test_booleans_do_arithmetic():
    def fn(a, b):
        return a + b, a * b, a < b, a / b, ~a, a ^ b, torch.maximum(a, b), a + 1, a * 0.5, a.sign(), a.add(b, alpha=0)

    assert_fused(fn, *all_pairs(torch.tensor([False, True])))


def test_numbers_meet_narrow_types_as_in_eager():
    def fn(half, byte, big):
        products = half * 1e5, half * big, big * half, half / 1e5
        return products, half + 1e5, half == 0.1, half * 300 / 300, byte > 300, byte + 300, byte > 99.5, byte * big

    half, byte = torch.tensor([1e-3, 0.1, -60000, 300]).half(), torch.tensor([0, 44, 100, 255]).byte()
    assert_fused(fn, half, byte, torch.tensor(1e5))


def test_symbolic_sizes_are_operands():
    def fn(x):
        n = x.shape[0]
        made = torch.arange(1, 2 * n, 2), torch.full((n,), n), torch.eye(n), torch.linspace(0, 1, n)
        return made, x / n, x.add(x, alpha=n), x.clamp(max=n), x.long() % n, x**n, x > n, x.masked_fill(x > 4, n)

    fused = compiled(fn, dynamic=True, options={"strict": True})
    for x in (torch.rand(5) * 9, torch.rand(8) * 9):
        torch.testing.assert_close(fused(x), fn(x))


@pytest.mark.parametrize("op", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(op):
    fn, a = compiled(lambda a, b: op(a, b), options={"strict": True}), torch.arange(1, 20)
    assert torch.equal(fn(a + 5, a), op(a + 5, a))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fn(a, a - 19)


def test_a_fill_that_overflows_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(lambda x: x.masked_fill(x > 0, -1e9))(torch.randn(5).half())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_integer_range_with_a_fractional_start_runs_in_eager(dtype):
    def fn(x):
        return x + torch.arange(-1.9, 6, 2, dtype=dtype, device=x.device)

    record = agrees_with_eager(fn, torch.randn(3, 1), fused=False)
    assert record.kernels
    assert ["fractional" in reason for _, reason in record.fallbacks] == [True]
