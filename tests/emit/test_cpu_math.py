"""The errors of the inline functions, and the half-precision conversions bit for bit."""

import math

import pytest
import torch
from support import compile_recorded

ULPS = {"exp": 2, "tanh": 0.502, "erf": 7.1, "expm1": 2.5, "sin": 3.5, "cos": 3.5}
ULPS |= dict.fromkeys(["log", "log2", "log10", "log1p"], 2)
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 3e38, -3e38, 200.0, -200.0]

pytestmark = pytest.mark.optimized


def fused(fn, *args):
    compiled, record = compile_recorded(fn, dynamic=False, options={"strict": True})
    result = compiled(*args)
    assert record.kernels
    return result


def assert_same_bits(got, expected):
    """Any NaN will do for a NaN."""
    assert torch.equal(got.isnan(), expected.isnan())
    got, expected = (torch.where(x.isnan(), 0, x).view(torch.uint8) for x in (got, expected))
    assert torch.equal(got, expected)


def floats(step):
    """Evenly spread over the bit patterns, so over every exponent and the subnormals."""
    return torch.arange(-(2**31), 2**31, step).int().view(torch.float32)


def error_samples(count):
    spread = floats(2**32 // count | 1), torch.linspace(-10, 10, count), torch.linspace(-105, 89, count)
    return torch.cat([torch.tensor(SPECIAL), *spread])


def assert_error_bound(name, x, got):
    exact = getattr(torch, name)(x.double())
    rounded = exact.float()
    is_limit = (torch.arange(len(x)) < len(SPECIAL)) & (rounded == rounded.sign())
    assert_same_bits(got[is_limit], rounded[is_limit])
    finite = rounded.isfinite()
    assert_same_bits(got[~finite], rounded[~finite])
    ulp = torch.nextafter(rounded.abs(), torch.tensor(math.inf)).double() - rounded.abs().double()
    errors = ((got.double() - exact).abs() / ulp)[finite]
    assert errors.max() <= ULPS[name], f"{errors.max():.2f} ulp at {x[finite][errors.argmax()]}"
    assert name not in ("tanh", "erf", "sin", "cos") or got[finite].abs().max() == 1


@pytest.mark.parametrize("name", ULPS)
def test_error_bound(name, cpu_target, long):
    function, x = getattr(torch, name), error_samples(5_000_000 if long else 200_000)
    assert_error_bound(name, x, fused(lambda x: function(x), x))


@pytest.mark.parametrize("name", ["exp", "log"])
def test_float64_error_bound(name, cpu_target):
    spread = torch.randint(-(2**63), 2**63 - 1, (20_000,)).view(torch.float64)
    near = [torch.linspace(*ends, 20_000, dtype=torch.float64) for ends in ((-750, 750), (0.4, 2.5))]
    x, function = torch.cat([torch.tensor(SPECIAL + [1.0], dtype=torch.float64), spread, *near]), getattr(torch, name)
    got, expected = fused(lambda x: function(x), x), function(x)
    is_plain = expected.isfinite() & (expected != 0)
    assert_same_bits(got[~is_plain], expected[~is_plain])
    assert (got.view(torch.int64) - expected.view(torch.int64))[is_plain].abs().max() <= 2


def test_powers_are_within_an_ulp_and_keep_their_special_cases(cpu_target):
    edges = torch.tensor(SPECIAL + [1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-42, 2**24 + 2, 2**24 - 1, 1.0000001])
    x, y = torch.cartesian_prod(edges, edges).t()
    x = torch.cat([x, floats(2**32 // 20_000 | 1)[:20_000], torch.randn(40_000)])
    y = torch.cat([y, torch.randn(20_000) * 2, torch.randn(20_000) * 30, torch.randint(-9, 9, (20_000,))])
    got, expected = fused(lambda x, y: x**y, x, y), (x.double() ** y.double()).float()
    is_plain = expected.isfinite() & (expected != 0)
    assert_same_bits(got[~is_plain], expected[~is_plain])
    assert (got.view(torch.int32) - expected.view(torch.int32))[is_plain].abs().max() <= 1


def test_whole_powers_are_exact(cpu_target):
    x, y = torch.cartesian_prod(torch.arange(-15.0, 16), torch.arange(7.0)).t()
    assert torch.equal(fused(lambda x, y: x**y, x, y), (x.long() ** y.long()).float())


def test_logarithms_of_powers_of_the_base_are_whole(cpu_target):
    twos, tens = torch.arange(-149.0, 128), torch.arange(-37.0, 39)
    powers = (2 ** twos.double()).float(), (10 ** tens.double()).float()
    got = fused(lambda x, y: (x.log2(), y.log10()), *powers)
    assert torch.equal(got[0], twos) and torch.equal(got[1], tens)


def test_an_unusual_argument_leaves_its_neighbours_bits_alone(cpu_target):
    def fn(x):
        return x.log(), x.log1p(), x.expm1(), x.sin()

    x = torch.linspace(0.01, 30, 4096)
    mixed = torch.where(torch.arange(4096) % 4 == 0, math.inf, x)
    for alone, beside in zip(fused(fn, x), fused(fn, mixed)):
        assert torch.equal(alone[1::4], beside[1::4])


def rounding_samples(dtype):
    """Every half, and on each side of every point at which rounding changes."""
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = halves[halves.isfinite()].double().sort().values
    beyond = 2 * finite[-1:] - finite[-2:-1]
    finite = torch.cat([-beyond, finite, beyond])
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    near = [torch.nextafter(ties, torch.tensor(end)) for end in (-math.inf, math.inf)]
    return halves, torch.cat([halves.float(), ties, *near, floats(65521)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions(dtype, cpu_target):
    halves, x = rounding_samples(dtype)

    def convert(halves, x, y):
        return halves.float(), x.to(dtype), y.to(dtype).float()

    for got, expected in zip(fused(convert, halves, x, -x), convert(halves, x, -x)):
        assert_same_bits(got, expected)


def test_small_integers_are_divided_exactly_without_dividing(cpu_target):
    def fn(x):
        return [x / divisor for divisor in (3, 127, 127.5, 255, 1000, 32767, 65535, 65521 / 4096, 0.1, -255, 65537)]

    x = torch.arange(-(2**15), 2**15).short()
    compiled, record = compile_recorded(fn, options={"strict": True})
    for got, expected in zip(compiled(x), fn(x), strict=True):
        assert_same_bits(got, expected)
    assert sum(code.source.text.count("small_quotient") for code in record.kernels) == 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_arithmetic_on_every_half_rounds_each_step(dtype, cpu_target):
    """NaNs of every payload come in both types, since a float32 one can round to a number."""
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    y = x[torch.randperm(len(x))]
    nans = (torch.arange(len(x), dtype=torch.int32) | torch.tensor([0x7F800000, 0x7FFF0000] * 2**15).int()).view(
        torch.float32
    )

    def fn(x, y, nans):
        exact = torch.where(x < y, -x, y.abs().floor()).clamp(max=0.5).float() * 3
        inexact = x.float().clamp(max=0.1).to(dtype).float() * 3
        return x * y + x, exact, inexact, (x * nans).to(dtype), torch.stack((x * y, x - y), -1)

    for got, expected in zip(fused(fn, x, y, nans), fn(x, y, nans)):
        assert_same_bits(got, expected)


def test_a_sigmoid_has_the_bits_of_its_formula(cpu_target):
    x = error_samples(200_000)
    compiled, record = compile_recorded(lambda x: (1 + x.exp(), x.sigmoid()), options={"strict": True})
    total, share = compiled(x)
    assert "one_plus_exp" in record.kernels[0].source.text
    assert_same_bits(total, 1 + fused(lambda x: x.exp(), x))
    assert_same_bits(share, 1 / (1 + fused(lambda x: (-x).exp(), x)))
