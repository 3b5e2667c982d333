"""The NEON target, run under qemu-user. That shows its results, and nothing about its speed."""

import dataclasses
import platform

import pytest
import torch
import torch.nn.functional as F
from aarch64_support import CLANG, GCC, Machine, cases_in, cases_of, require_cross_tools
from program_checks import narrow_translation
from random_programs import generate
from test_cpu_math import ULPS, assert_error_bound, assert_same_bits, error_samples, rounding_samples
from torch import randn

from torch_backend._ir.dtypes import NAMES
from torch_backend._target import cpu_target, cpu_target_names

NEON = dataclasses.replace(cpu_target("neon"), l1_bytes=64 << 10, l2_bytes=1 << 20, last_cache_bytes=32 << 20, cores=4)
SIZES = (torch.float64, torch.float32, torch.bfloat16, torch.uint8)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    require_cross_tools()
    return Machine(tmp_path_factory.mktemp("aarch64"))


def numbers(dtype, *shape):
    """Negative ones too, where the type has them, since plain `char` is unsigned on aarch64."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return (randn(shape) * 30).to(dtype) if dtype.is_floating_point else torch.randint(-128, 128, shape).to(dtype)


def kernels_of(fn, *args, target=NEON, symbolic=False):
    return cases_of(lambda *args: fn(*args), args, target, symbolic)


@pytest.mark.parametrize(
    "processor, capability, names",
    [
        ("aarch64", "DEFAULT", ("generic", "neon")),
        ("aarch64", "SVE256", ("generic", "neon")),
        ("arm64", "DEFAULT", ("generic", "neon")),
        ("x86_64", "AVX512", ("generic", "avx2", "avx512")),
        ("x86_64", "AVX2", ("generic", "avx2")),
        ("x86_64", "DEFAULT", ("generic",)),
        ("ppc64le", "VSX", ("generic",)),
    ],
)
def test_targets_follow_the_processor(monkeypatch, processor, capability, names):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpu_target_names.__wrapped__() == names


def moves(image, plane):
    return (
        image.permute(2, 0, 1).contiguous(),
        image.flip(1),
        plane.t().contiguous(),
        F.pad(plane.flip(1), (3, 2), "reflect"),
        F.interpolate(plane[None, None], size=(7, 53)),
    )


@pytest.mark.parametrize("symbolic", [False, True])
def test_layout_tactics(machine, long, symbolic):
    cases = []
    for dtype in NAMES if long else SIZES[1::2] if symbolic else SIZES:
        resizable = dtype.is_floating_point or dtype == torch.uint8
        fn = moves if resizable else lambda image, plane: moves(image, plane.float())[:2] + (plane.t().contiguous(),)
        cases += kernels_of(fn, numbers(dtype, 5, 37, 3), numbers(dtype, 19, 43), symbolic=symbolic)
    assert {"interleave", "transpose", "resample", "contiguous"} <= {case.code.schedule.tactic for case in cases}
    machine.check(cases, NEON, exact=True)


@pytest.mark.parametrize("symbolic", [False, True])
def test_reductions_broadcasts_and_gathers(machine, symbolic):
    def fn(x, holes, short, gate, rows):
        reductions = x.softmax(1), x.sum(0), x.cumsum(1), x.double().cumsum(1), holes.amax(1), holes.amin(1)
        return *reductions, short * gate, x.index_select(1, rows)

    holes = randn(9, 23).index_put_((torch.tensor([1, 4]), torch.tensor([0, 22])), torch.tensor(torch.nan))
    args = randn(11, 151), holes, randn(301, 9), randn(301, 1), torch.randint(151, (13,))
    cases = kernels_of(fn, *args, symbolic=symbolic)
    assert {"reduce", "broadcast"} <= {case.code.schedule.tactic for case in cases}
    machine.check(cases, NEON)


@pytest.mark.parametrize("symbolic", [False, True])
def test_products(machine, symbolic, always_generate):
    def fn(x, w, few, image, filters, taps, q):
        attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        convolved = [F.conv2d(image, filters, padding=1)]
        convolved += [] if symbolic else [F.conv2d(image, taps, stride=2, groups=32)]  # Its window must be static.
        return (x @ w.t()).relu(), few @ w.t(), *convolved, attended

    filters = randn(32, 32, 3, 3) / 17, randn(32, 1, 5, 5)
    args = randn(61, 70), randn(45, 70), randn(2, 70), randn(1, 32, 25, 27), *filters, randn(1, 2, 37, 12)
    cases = kernels_of(fn, *args, symbolic=symbolic)
    assert {"product", "attention"} <= {case.code.schedule.tactic for case in cases}
    assert symbolic or {"winograd", "depthwise"} <= {case.code.schedule.tactic for case in cases}
    machine.check(cases, NEON)


@pytest.mark.parametrize("features", [("neon", "dot"), ("neon",)], ids="+".join)
def test_narrow_products(machine, features):
    def fn(x, inner, last, filters):
        convolved = F.conv1d(x.t()[None], filters, padding=1)
        return F.linear(F.linear(x, inner), last), F.linear(F.linear(x[:1], inner), last), convolved

    target = dataclasses.replace(NEON, features=features)
    args = randn(13, 100), randn(70, 100) / 10, randn(33, 70) / 8, randn(35, 100, 3) / 17
    cases = cases_in(narrow_translation(fn, args, "int4", target), args, target)
    text = "".join(case.code.source.text for case in cases)
    assert all(word in text for word in ("rotate", "NIBBLES", "Groups"))
    assert ("add_neon_dots" in text) == ("dot" in features)
    machine.check(cases, target)


def test_tensors_that_outgrow_the_caches(machine):
    target = dataclasses.replace(NEON, last_cache_bytes=4096)
    cases = kernels_of(lambda x, y: (F.pad(x, (1, 2)), y.t().contiguous()), randn(5, 301), randn(83, 75), target=target)
    assert all("stream(" in case.code.source.text for case in cases)
    machine.check(cases, target, exact=True)


def test_casts_between_all_element_types(machine):
    def casts(x):
        return [(x.abs() if x.is_floating_point() and to == torch.uint8 else x).to(to) for to in NAMES if to != x.dtype]

    inputs = [numbers(dtype, 23).clamp(-127, 127) if dtype.is_floating_point else numbers(dtype, 23) for dtype in NAMES]
    machine.check([case for x in inputs for case in kernels_of(casts, x)], NEON, exact=True)


def test_arithmetic_is_exact(machine):
    def on_floats(x, y):
        return x * y + x, x / y, x.round(), x.floor(), x.ceil(), x.trunc(), x.maximum(y), x.minimum(y), x.sqrt()

    def on_integers(x, y):
        return x * y - x, x // (y | 1), x % (y | 1), x.maximum(y), x.abs(), x >> (y & 3), x / 255

    special = torch.tensor([0.5, 1.5, -2.5, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40])
    cases = []
    for dtype in (torch.float64, torch.float32, torch.float16):
        x = torch.cat([special.to(dtype), numbers(dtype, 19)])
        cases += kernels_of(on_floats, x, x.flip(0))
    for dtype in (torch.int64, torch.int32, torch.int8):
        cases += kernels_of(on_integers, numbers(dtype, 27), numbers(dtype, 27))
    machine.check(cases, NEON, exact=True)


def test_error_bounds_of_inline_math(machine, long):
    x = error_samples(1_000_000 if long else 20_000)
    cases = [kernels_of(lambda x, name=name: (getattr(x, name)(),), x)[0] for name in ULPS]
    for name, (case, buffers) in zip(ULPS, list(machine.run(cases, NEON))[::2], strict=True):
        assert_error_bound(name, x, stored(case, buffers))


def stored(case, buffers):
    (store,) = case.code.kernel.stores
    return buffers[case.code.kernel.buffers.index(store.buffer)]


def test_half_precision_conversions_to_the_bit(machine):
    cases = []
    for dtype in (torch.float16, torch.bfloat16):
        halves, x = rounding_samples(dtype)
        cases += kernels_of(lambda x: (x.float(),), halves) + kernels_of(lambda x, to=dtype: (x.to(to),), x)
    for case, buffers in machine.run(cases, NEON):
        assert_same_bits(stored(case, buffers), stored(case, case.expected))


def test_other_math_is_sleefs_where_torch_has_it_and_otherwise_libms(machine):
    inputs = [torch.rand(11, dtype=dtype) + 1 for dtype in (torch.float32, torch.float64)]
    cases = [kernels_of(lambda x: (x.atan(),), x)[0] for x in inputs]
    for x, (case, buffers) in zip(inputs, list(machine.run(cases, NEON, with_sleef=True))[::2], strict=True):
        assert torch.equal(stored(case, buffers), -x)
    machine.check(cases + kernels_of(lambda x: (x.sin(), x.pow(x), x.cosh()), inputs[0]), NEON)


@pytest.mark.parametrize(
    "target, compiler, kind, first, quick, full",
    [
        ("neon", GCC, "static", 0, 20, 400),
        ("neon", GCC, "symbolic", 1000, 4, 100),
        ("neon", GCC, "large", 2000, 2, 40),
        ("neon", CLANG, "static", 3000, 6, 150),
        ("generic", GCC, "static", 4000, 4, 100),
    ],
)
def test_random_programs(machine, long, target, compiler, kind, first, quick, full):
    require_cross_tools(compiler)
    target, seeds = NEON if target == "neon" else cpu_target(target), range(first, first + (full if long else quick))
    for start in range(0, len(seeds), 50):
        cases = []
        for program in (generate(seed, kind == "large") for seed in seeds[start : start + 50]):
            args = program.arguments(program.sizes)
            cases += cases_of(program.function, args, target, kind == "symbolic", program, most_terms=1 << 25)
        machine.check(cases, target, compiler)
