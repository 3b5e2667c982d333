"""PyTorch's OpInfo samples for products, with their gradients. With --long, all of them in each generated type."""

import re

import pytest
import torch
from opinfo_support import calls_of, every_info, faults_in

pytestmark = [
    pytest.mark.filterwarnings("ignore", "error:restride"),
    pytest.mark.usefixtures("only_on_the_cpu", "always_generate"),
]

LAYERS = "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention"
NAMES = [*"mm addmm bmm baddbmm matmul einsum tensordot".split(), *(f"nn.functional.{n}" for n in LAYERS.split())]
DECLINED = re.compile("empty|aten.(mv|dot).default: there is no rule")
BATCH = 8


@pytest.mark.parametrize("name", NAMES)
def test_samples(name, long):
    (info,) = [info for info in every_info() if info.full_name == name]
    for dtype in (torch.float32, torch.bfloat16, torch.float16)[: 3 if long else 1]:
        calls = list(calls_of(info, dtype, gradients=True, count=None if long else 3))
        calls = [call for call in calls if not call.kwargs.get("dropout_p")]
        assert calls
        batches = (calls[start : start + BATCH] for start in range(0, len(calls), BATCH))
        assert [fault for batch in batches for fault in faults_in(batch, DECLINED)] == []
