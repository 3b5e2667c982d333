"""PyTorch's OpInfo samples, for every op in the rule table: values, dtypes, strides, gradients, and that it fused.

By default every second op gets one sample. With --long each gets all of them in every dtype, up to a limit, and a few
with symbolic sizes.
"""

import random
import re
import zlib

import pytest
import torch
from opinfo_support import (
    Call,
    calls_of,
    complex_dtypes_of,
    complex_infos,
    dtypes_of,
    faults_in,
    infos,
    name_of,
    outcomes,
)
from torch.utils._python_dispatch import TorchDispatchMode

from torch_backend._lower.table import RULES, aten, prims

pytestmark = pytest.mark.filterwarnings("ignore", "error:restride", "ignore:restride.*size is not known")

GROUPS = 20
BATCH = 16
MOST_CALLS = 500  # Max pooling has thousands, each a kernel of its own.
# The reasons for which a sample may run in eager. Its results are still compared.
DECLINED = re.compile(
    "empty|by a mask|does not fit|size is not known|pooling of \\S+ is not fused|to the half type|by frequency"
    "|aten.(digamma|_unique2).default: there is no rule"  # The gradients of lgamma and of index_fill's value.
    "|gain nothing from a kernel|embedding_renorm|only dense tensors"
    "|an integer range has a fractional start or step"
    "|aten.mul.Scalar: an argument is neither"  # A float computed from a symbolic size, in the gradient of var.
)
DECLINED_IN_COMPLEX = re.compile(
    f"{DECLINED.pattern}|imaginary part|only to the powers|aten.pow.*no rule|with another type|factor is complex"
)
# Ours, which have no OpInfo, and those that tracing puts in the place of the op that eager runs.
TESTED_ELSEWHERE = {"apply_scale", "rescale", "broadcast_shapes", "random_mask", "native_dropout_backward"}
TESTED_ELSEWHERE |= {"affine_grid_generator", "_embedding_bag_forward_only"}
TESTED_ELSEWHERE |= {"cudnn_grid_sampler", "cudnn_grid_sampler_backward", "quantize_rows"}
TRACED_ONLY = {
    *("interpolate", "interpolate_backward", "circular_pad", "circular_pad_backward", "narrow", "true_divide"),
    *("_native_batch_norm_legit_functional", "_fused_rms_norm", "_fused_rms_norm_backward", "reshape"),
}


def calls_without_opinfo():
    x, n, index, channel = torch.randn(2, 4, 3), torch.arange(-6, 6), torch.tensor([1, 0]), torch.rand(4) + 1
    listed = [
        (aten.__lshift__.Scalar, n, 2),
        (aten.__rshift__.Tensor, n, n + 6),
        (aten._native_batch_norm_legit_no_training.default, x, channel, None, channel - 1, channel * 2, 0.1, 1e-5),
        (aten._reshape_alias.default, x, [8, 3], [3, 1]),
        (aten._reshape_copy.default, x.mT, [3, 8]),
        (aten._unsafe_index.Tensor, x, [None, index]),
        (aten._unsafe_index_put.default, x, [index], x * 2),
        (aten._unsafe_view.default, x, [4, 6]),
        (aten.copy.default, x, n[:3]),
        (aten.detach_copy.default, x),
        (aten.lift_fresh_copy.default, x),
        (aten.native_channel_shuffle.default, x, 2),
        (aten.norm.ScalarOpt_dim, x, 3, [1]),
        (aten.select_copy.int, x, 1, -1),
        (aten.slice_copy.Tensor, x, 1, 1, 4, 2),
        (aten.split_copy.Tensor, x, 3, 1),
        (aten.unsafe_split_with_sizes.default, x, [1, 3], 1),
        (aten.zero.default, x),
        (prims.fma.default, x, x + 1, x * 3),
        (prims.convert_element_type.default, x, torch.float16),
    ]
    return [Call(str(op), op, tuple(args), {}) for op, *args in listed]


def assert_agree(calls, dynamic=False, declined=DECLINED):
    size = 1 if dynamic else BATCH  # Unrelated samples would share symbols.
    batches = (calls[start : start + size] for start in range(0, len(calls), size))
    faults = [fault for batch in batches for fault in faults_in(batch, declined, dynamic)]
    assert not faults, "\n".join(faults)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", list(infos()) if metafunc.config.getoption("long") else [])
    if "complex_name" in metafunc.fixturenames:
        metafunc.parametrize("complex_name", list(complex_infos()) if metafunc.config.getoption("long") else [])


def usual_dtype(info):
    return torch.float32 if torch.float32 in dtypes_of(info) else dtypes_of(info)[-1]


@pytest.mark.parametrize("group", range(0, GROUPS, 2))
def test_a_quick_share(group):
    calls = []
    for info in list(infos().values())[group::GROUPS]:
        lot, dtypes = zlib.crc32(info.full_name.encode()), dtypes_of(info)
        dtype = dtypes[lot // 4 % len(dtypes)] if lot % 4 == 0 else usual_dtype(info)
        calls += calls_of(info, dtype, gradients=lot % 4 == 1, count=1)
    assert_agree(calls)


def test_ops_without_an_opinfo():
    assert_agree(calls_without_opinfo())


def test_every_sample(name):
    info = infos()[name]
    calls = [call for dtype in dtypes_of(info) for call in calls_of(info, dtype, gradients=True)]
    assert_agree(calls if len(calls) <= MOST_CALLS else random.Random(name).sample(calls, MOST_CALLS))


def test_a_quick_share_in_complex():
    chosen = list(complex_infos().values())[::3]
    calls = [
        c for n, info in enumerate(chosen) for c in calls_of(info, complex_dtypes_of(info)[0], n % 3 == 0, count=1)
    ]
    assert_agree(calls, declined=DECLINED_IN_COMPLEX)


def test_complex_samples(complex_name):
    info = complex_infos()[complex_name]
    calls = [call for dtype in complex_dtypes_of(info) for call in calls_of(info, dtype, gradients=True, count=8)]
    assert_agree(calls, declined=DECLINED_IN_COMPLEX)
    assert_agree(calls[:1], dynamic=True, declined=DECLINED_IN_COMPLEX)


def test_symbolic_sizes(name):
    info = infos()[name]
    assert_agree(list(calls_of(info, usual_dtype(info), gradients=True, count=4)), dynamic=True)


def test_the_samples_reach_every_rule(long):
    if not long:
        pytest.skip("needs --long")
    reached = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.add(name_of(op))
            return op(*args, **(kwargs or {}))

    calls = [call for info in infos().values() for call in calls_of(info, usual_dtype(info), gradients=True)]
    direct = calls_without_opinfo()
    with Recorder():
        for call in calls:
            outcomes([call])
    reached |= {name_of(call.op) for call in direct}
    names = {name for name in map(name_of, RULES) if not name.startswith("_foreach_")}  # `test_lists.py` has those.
    assert names - reached - TESTED_ELSEWHERE - TRACED_ONLY == set()
