"""What is fused with what."""

import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import randn


def test_pad_to_extent_one_broadcasts():
    record = agrees_with_eager(lambda a, b: F.pad(a, (0, -4)) * b, randn(3, 5), randn(3, 7))
    assert (len(record.kernels), record.fallbacks) == (1, [])


def test_a_value_that_is_returned_and_used_is_one_more_output():
    def fn(x, y):
        total = x + y
        return total, F.layer_norm(total, (40,))

    (code,) = agrees_with_eager(fn, randn(50, 40), randn(50, 40)).kernels
    assert len(code.kernel.stores) == 2


def test_siblings_over_one_input_share_a_kernel():
    (code,) = agrees_with_eager(lambda x: (x.sin(), x * 2, x > 0), randn(30, 40)).kernels
    assert len(code.kernel.stores) == 3


def test_costly_work_is_not_repeated_under_a_broadcast():
    def fn(x, y):
        return x.exp().sin().tanh() + y

    assert (
        len(
            agrees_with_eager(
                fn, randn(64, 128), randn(8, 64, 128).transpose(0, 1).contiguous().transpose(0, 1)
            ).kernels
        )
        == 2
    )
    assert len(agrees_with_eager(lambda x, y: x * 2 + y, randn(64, 128), randn(8, 64, 128)).kernels) == 1


def test_a_norm_saves_its_statistics_from_the_same_kernel():
    leaves = [randn(shape, requires_grad=True) for shape in ((6, 9, 40), (40,), (40,))]
    forward, _ = agrees_with_eager(lambda x, w, b: F.layer_norm(x, (40,), w, b), *leaves).graphs
    assert len(forward.kernels) == 1


def test_a_softmax_fuses_through_layout_ops_on_both_sides():
    def fn(x):
        return F.pad(x.transpose(0, 1), (2, 1)).softmax(-1).roll(1, 0).flatten() * 2

    assert agrees_with_eager(fn, randn(5, 6, 37)).tactics == ["reduce"]


def test_reductions_over_different_axes_are_not_recomputed():
    record = agrees_with_eager(lambda x: x - x.amax(0) - x.sum(1, keepdim=True), randn(70, 90))
    assert record.tactics == ["reduce", "reduce"]


def test_neighbours_of_a_fallback_still_fuse():
    record = agrees_with_eager(lambda x: F.pad((x * 2).cummax(-1).values, (1, 1)) + 1, randn(4, 9), fused=False)
    assert len(record.kernels) == 2
    assert [op for op, _ in record.fallbacks] == ["aten.cummax.default"]


def test_equal_layers_share_one_kernel():
    def fn(x, w):
        for _ in range(4):
            x = torch.tanh(x @ w + 1)
        return x

    record = agrees_with_eager(fn, randn(2, 16), randn(16, 16))
    assert (len(record.kernels), len({code.source.name for code in record.kernels})) == (4, 1)


def test_a_float_computed_from_sizes_is_passed_by_value():
    calls = [(randn(4, n, requires_grad=True),) for n in (9, 14)]
    assert len(agrees_on_calls(lambda x: x.var(1), calls, dynamic=True).graphs) == 2
