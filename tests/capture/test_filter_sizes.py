"""Under `dynamic=True`, a function's first graph takes its filters' sizes as constants."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, compile_recorded
from torch import randn

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def blur(x, weight):
    return F.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=x.shape[1]).relu()


def test_one_graph_serves_all_maps_with_a_staged_kernel():
    calls = [(randn(batch, 16, side, side + 1), randn(16, 1, 5, 5)) for batch, side in ((2, 40), (3, 21), (4, 50))]
    record = agrees_on_calls(blur, calls, dynamic=True)
    assert len(record.graphs) == 1 and "depthwise" in record.tactics and not record.library_calls


def test_filters_that_change_cost_one_more_graph():
    calls = [(randn(2, c, 40, 41), randn(c, 1, k, k)) for c, k in ((16, 5), (12, 7), (20, 9), (24, 3))]
    assert len(agrees_on_calls(blur, calls, dynamic=True).graphs) == 2


def test_a_size_that_is_marked_dynamic_stays_so():
    compiled, record = compile_recorded(lambda x, weight: F.conv2d(x, weight), dynamic=True)
    for outputs in (6, 7):
        x, weight = randn(2, 4, 9, 10), randn(outputs, 4, 3, 3)
        torch._dynamo.mark_dynamic(weight, 0)
        torch.testing.assert_close(compiled(x, weight), F.conv2d(x, weight))
    assert len(record.graphs) == 1


def test_a_marked_size_stays_dynamic_if_its_tensor_is_not_read():
    def fn(x, like):
        return F.conv2d(x, x.new_ones(like.shape[0], 4, 3, 3)).relu()

    compiled, record = compile_recorded(fn, dynamic=True)
    for outputs in (6, 7):
        x, like = randn(2, 4, 9, 10), randn(outputs)
        torch._dynamo.mark_dynamic(like, 0)
        torch.testing.assert_close(compiled(x, like), fn(x, like))
    assert len(record.graphs) == 1
    assert record.kernels
