import runpy
from pathlib import Path

import pytest
import torch
from support import agrees_with_eager

from torch_backend import ops
from torch_backend.ops import apply_scale, multiplier_and_shift, rescale

KNOWN = [
    (17, -1010580540, 31, -8, -8),
    (1000, -1010580540, 31, -471, -471),
    (1, 2**30, 32, 0, 1),
    (-2, 2**30, 32, 0, -1),
    (5, 2**30, 32, 1, 2),
    (-(2**31), 1407374884, 47, -21475, -21475),
]


def compiled(fn, **options):
    torch._dynamo.reset()
    return torch.compile(fn, backend="restride", fullgraph=True, options={"strict": True}, **options)


def both_roundings(*operands):
    return apply_scale(*operands), apply_scale(*operands, rounding="double")


def in_python(value, multiplier, shift, double):
    def wrapped(x, bits):
        return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    nudge = (2**30 if value >= 0 else -(2**30)) if double and shift > 31 else 0
    return wrapped(wrapped(value * multiplier + 2 ** (shift - 1) + nudge, 64) >> shift, 32)


def test_the_public_names():
    assert ops.__all__ == ["apply_scale", "broadcast_shapes", "multiplier_and_shift", "rescale"]


def test_known_values():
    *operands, single, double = torch.tensor(KNOWN, dtype=torch.int32).unbind(1)
    for fn in (both_roundings, compiled(both_roundings)):
        torch.testing.assert_close(fn(*operands), (single, double), rtol=0, atol=0)
    for *ints, single, double in KNOWN:
        assert [result.item() for result in both_roundings(*ints)] == [single, double]


@pytest.mark.parametrize(("bits", "dtype"), [(32, torch.int32), (48, torch.int64)])
def test_every_shift_against_python_integers(bits, dtype):
    value = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (61, 37)) >> torch.randint(bits, (61, 37))
    operands = value.to(dtype), torch.randint(-(2**31), 2**31, (37,)).int(), torch.arange(2, 63).char()[:, None]
    triples = torch.stack(torch.broadcast_tensors(*operands), -1).view(-1, 3).tolist()
    expected = [[in_python(*triple, double) for triple in triples] for double in (False, True)]
    for fn in (both_roundings, compiled(both_roundings)):
        assert [result.flatten().tolist() for result in fn(*operands)] == expected


def test_any_operand_may_have_rank_zero_or_be_an_int():
    def fn(x, value, multiplier, shift):
        return (
            apply_scale(x, 2**30, 33),
            apply_scale(x, multiplier, shift),
            apply_scale(value, x, shift),
            apply_scale(17, x, 4),
            apply_scale(value, multiplier, shift) + x,
            apply_scale(17, -1010580540, 31),
        )

    scalars = torch.tensor([1000, -1010580540, 31], dtype=torch.int32).unbind()
    assert not agrees_with_eager(fn, torch.arange(-20, 20).int(), *scalars).fallbacks


def test_ints_may_change_between_calls():
    fn, x = compiled(lambda x, m, s: rescale(x, m, s, output_zero_point=s), dynamic=True), torch.arange(-99, 99).int()
    for m, s in [(2**30, 31), (-77777, 17), (3, 2)]:
        assert torch.equal(fn(x, m, s), rescale(x, m, s, output_zero_point=s))


def test_rescale_per_channel_clamps_to_each_type():
    x = torch.randint(-50_000, 50_000, (2, 3, 4, 5), dtype=torch.int32).contiguous(memory_format=torch.channels_last)
    scales = torch.tensor([2**-9, 0.75, 3.0]).view(3, 1, 1)
    dtypes = torch.int8, torch.uint8, torch.int16, torch.int32

    def fn(x, m, s):
        return [rescale(x, m, s, input_zero_point=7, output_zero_point=-3, dtype=dtype) for dtype in dtypes]

    args = x, *multiplier_and_shift(scales)
    exact = ((x - 7) * scales.double() + 0.5).floor() - 3
    for result, dtype in zip(fn(*args), dtypes):
        assert torch.equal(result, exact.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype))
    assert not agrees_with_eager(fn, *args).fallbacks


@pytest.mark.parametrize("bits", [16, 32])
def test_a_scale_becomes_the_nearest_multiplier(bits):
    for scale in (0.0, 1.0, 1 - 2**-40, 0.0037, -0.3, 1000.5, 1e-15, 1e-30):
        multiplier, shift = multiplier_and_shift(scale, bits)
        assert abs(multiplier) < 2 ** (bits - 1) and 2 <= shift <= 62
        assert abs(multiplier - scale * 2**shift) <= 0.5
        assert abs(multiplier) >= 2 ** (bits - 2) or shift == 62 or scale == 0


@pytest.mark.parametrize("scale", [2.0**29, float("inf"), float("nan")])
def test_an_impossible_scale_is_refused(scale):
    with pytest.raises(ValueError, match="must be below"):
        multiplier_and_shift(scale)


def test_a_bad_shift_is_named():
    x, fused = torch.arange(40).int(), compiled(lambda x, shift: apply_scale(x, 3, shift))
    for bad in (1, 63, -4):
        shift = torch.full((40,), 8).index_fill(0, torch.tensor(37), bad)
        for call in (fused, lambda x, shift: apply_scale(x, 3, shift), lambda x, shift: rescale(x, 3, int(shift[37]))):
            with pytest.raises(ValueError, match=f"between 2 and 62, but is {bad}"):
                call(x, shift)


def test_bad_arguments():
    with pytest.raises(ValueError, match="rounding"):
        apply_scale(1, 1, 2, "nearest")
    with pytest.raises(ValueError, match="dtype"):
        rescale(1, 1, 2, dtype=torch.float32)
    for operand in (0.5, True, torch.ones(3)):
        with pytest.raises(TypeError, match="integer"):
            apply_scale(1, operand, 2)


def test_opcheck():
    x, m, s = torch.arange(12).int().view(3, 4).t(), torch.tensor([5, -6, 7]).int(), torch.tensor(33).char()
    for op, args in [
        (torch.ops.restride.apply_scale, (x, m, s, "double")),
        (torch.ops.restride.rescale, (x, m, s, s, s, torch.int8, "single")),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_example_is_one_kernel():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "int8_requantization.py"))
    accumulator = torch.randint(-40_000, 40_000, (2, 20, 9, 18), dtype=torch.int32)
    scales = multiplier_and_shift(torch.rand(20, 1, 1) / 200)
    report = agrees_with_eager(example["requantize"], accumulator, *scales)
    assert (len(report.kernels), report.fallbacks) == (1, [])
