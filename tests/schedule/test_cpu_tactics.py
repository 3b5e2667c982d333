"""Each CPU tactic, on every vector width, with extents that are multiples of nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_on_calls, agrees_with_eager
from torch import randn

from torch_backend._target import CpuTarget, target_for

TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.uint8, torch.bool)


@pytest.fixture(autouse=True)
def only_on_the_cpu():
    if not isinstance(target_for(torch.device(DEVICE)), CpuTarget):
        pytest.skip("these are the CPU's tactics")


def of_each_type(*shape):
    return [(torch.rand(shape) * (100 if dtype != torch.bool else 2)).floor().to(dtype) for dtype in TYPES]


def has_masks(record):
    return any("gather(" in code.source.text or "active(" in code.source.text for code in record.kernels)


def test_transposes_of_every_element_size(cpu_target):
    record = agrees_with_eager(lambda *xs: [x.transpose(1, 2).contiguous() for x in xs], *of_each_type(2, 83, 275))
    assert set(record.tactics) == {"transpose"}
    assert not has_masks(record)


def test_a_transpose_under_a_pad_is_cut_into_tiled_regions(cpu_target):
    def fn(x, y):
        return y + F.pad(x.t(), (3, 2, 1, 0), value=-1.0)

    record = agrees_with_eager(fn, randn(70, 45), randn(46, 75))
    assert (record.tactics, has_masks(record)) == (["transpose"], False)


def test_short_axes_are_unzipped_and_zipped(cpu_target):
    def fn(*images):
        planar = [x.permute(2, 0, 1).contiguous() for x in images]
        return planar, [x.flip(1) for x in images], [torch.stack((x[..., 2], x[..., 0]), -1) for x in images]

    record = agrees_with_eager(fn, *of_each_type(3, 37, 3)[:6])
    assert set(record.tactics) == {"interleave"}
    assert not has_masks(record)


@pytest.mark.parametrize("dynamic", [False, True])
def test_pads_leave_no_masks(cpu_target, dynamic):
    def fn(x):
        return [F.pad(x, (3, 2, 1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")]

    record = agrees_on_calls(fn, [(randn(2, 19, 41),), (randn(3, 17, 70),)], dynamic=dynamic)
    assert not has_masks(record)


def test_a_reshape_across_a_pad_becomes_a_loop_over_quotients():
    def fn(x):
        q, k = x.shape
        return F.pad(x, (1, 0)).view(k + 1, q)[1:].view(q, k)[:, :q] * 2

    record = agrees_on_calls(fn, [(randn(20, 39),), (randn(33, 65),)], dynamic=True)
    assert (len(record.kernels), has_masks(record)) == (1, False)


def test_resizes_read_through_windows(cpu_target):
    def fn(*xs):
        return [F.interpolate(x, size=(7, width)) for x in xs for width in (9, 53, 171)]

    narrow, wide = of_each_type(1, 2, 5, 6), of_each_type(1, 2, 5, 150)
    record = agrees_with_eager(fn, narrow[1], narrow[5], wide[0], wide[1], wide[3], wide[5])
    assert set(record.tactics) == {"resample"}


def test_reductions_along_and_across_rows(cpu_target):
    def fn(x):
        return x.softmax(0), x.log_softmax(1), x.cumsum(0), x.cumsum(1)

    reasons = {code.schedule.reason for code in agrees_with_eager(fn, randn(75, 131)).kernels}
    assert len(reasons) == 2


@pytest.mark.parametrize("shape, dim", [((3, 1 << 20), 1), ((1 << 16, 40), 0)])
def test_long_sums_are_as_accurate_as_eagers(shape, dim):
    agrees_with_eager(lambda x: x.sum(dim), torch.full(shape, 0.1), tolerance=1e-6)


def test_a_short_symbolic_axis_has_a_variant_and_a_general_form():
    calls = [(randn(9, 50, channels), randn(channels)) for channels in (3, 5, 40)]
    (code,) = agrees_on_calls(lambda x, mean: x - mean, calls, dynamic=True).kernels
    assert [(nest.tactic, list(nest.requires.values())) for nest in code.schedule.nests] == [
        ("interleave", [3]),
        ("broadcast", []),
    ]
