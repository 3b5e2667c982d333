"""The gradient of a convolution's small weight is summed in bands of rows."""

import pytest
import torch.nn.functional as F
from support import agrees_with_eager
from torch import randn

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "always_generate")
CASES = {
    "padded": (lambda x, w: F.conv2d(x, w, padding=(1, 2), stride=(2, 1)), (2, 5, 23, 30), (7, 5, 3, 3)),
    "dilated": (lambda x, w: F.conv1d(x, w, dilation=2), (2, 5, 204), (7, 5, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=1), (2, 5, 12, 30), (5, 3, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=2, groups=19), (2, 19, 12, 9), (19, 1, 5, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_bands(describe_cpu, name):
    describe_cpu(l2_bytes=8192)
    fn, maps, weight = CASES[name]
    record = agrees_with_eager(fn, randn(maps), randn(weight, requires_grad=True))
    *_, (_, bands, *_) = (x.shape for x in record.graphs[-1].fused.memory.values() if len(x.shape) == len(weight) + 2)
    assert bands > 1 and not record.library_calls


def test_a_depthwise_weight_with_symbolic_sizes():
    x, weight = randn(2, 19, 40), randn(19, 1, 4, requires_grad=True)
    record = agrees_with_eager(lambda x, w: F.conv1d(x, w, padding=3, groups=19), x, weight, dynamic=True)
    assert not any("backward" in op for op, _ in record.library_calls)
