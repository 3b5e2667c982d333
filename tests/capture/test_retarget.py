"""What reaches AOTAutograd after the swap, and the ops that it swaps in. Nothing here builds a kernel."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from torch_backend._capture.retarget import retarget
from torch_backend._ops import whole


def traced(fn, *calls, dynamic=False):
    """The graphs that AOTAutograd makes of `fn`, having checked them against eager."""
    graphs = []

    def record(gm, inputs):
        graphs.append(gm.graph)
        return make_boxed_func(gm)

    def backend(gm, inputs):
        before = [module.code for module in gm.modules()]
        swapped = retarget(gm)
        assert [module.code for module in gm.modules()] == before
        return aot_autograd(fw_compiler=record)(swapped, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)
    for x in calls:
        result, expected = compiled(x), fn(x)
        torch.testing.assert_close(result, expected)
        if x.requires_grad:
            tangent = torch.randn_like(expected)
            torch.testing.assert_close(*(torch.autograd.grad(y, x, tangent) for y in (result, expected)))
    return graphs


def ops(graph):
    return [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]


def image(*shape, memory_format=torch.contiguous_format):
    return torch.randn(shape).contiguous(memory_format=memory_format).requires_grad_()


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "fn",
    [
        nn.Upsample(scale_factor=1.3, mode="bilinear"),
        nn.UpsamplingNearest2d(size=5),
        lambda x: F.interpolate(x, (np.int64(3), np.int64(5))),
        lambda x: F.upsample_bilinear(x, scale_factor=2),
        lambda x: F.interpolate(x, None, 0.7, "bicubic", recompute_scale_factor=True, antialias=True),
    ],
)
def test_a_resize_stays_whole_for_all_sizes(fn):
    graphs = traced(fn, image(2, 3, 6, 7), image(4, 2, 9, 12), dynamic=True)
    assert list(map(ops, graphs)) == [[whole.interpolate], [whole.interpolate_backward]]


def test_a_circular_pad_stays_whole_inside_a_module():
    forward, backward = traced(nn.Conv2d(3, 2, 3, padding=1, padding_mode="circular"), image(2, 3, 6, 7))
    assert ops(forward) == [whole.circular_pad, torch.ops.aten.convolution.default]
    assert whole.circular_pad_backward in ops(backward)


def test_checkpointed_regions_are_swapped_too():
    def fn(x):
        return checkpoint(lambda y: F.interpolate(y, scale_factor=2.0).sin(), x, use_reentrant=False)

    assert whole.interpolate in ops(traced(fn, image(1, 2, 3, 4))[0])


def test_transforms_and_subclasses_are_left_alone():
    def resize(x):
        return F.interpolate(x, scale_factor=2.0).square().sum()

    x = torch.randn(1, 2, 3, 4)
    assert whole.interpolate not in ops(traced(torch.func.grad(resize), x)[0])
    assert whole.interpolate not in ops(traced(resize, TwoTensor(x, x.clone()))[0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.roll(1, 2),
        lambda x: torch.roll(x, (1, 6), dims=(3, 2)),
        lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
        lambda x: F.pad(x, (1, 2, 0, 1), "circular"),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.group_norm(x, 2),
        lambda x: F.max_pool1d(x[:, :, 0], 2),
        lambda x: F.interpolate(x, (3, 3), mode="bilinear"),
    ],
)
def test_traced_strides_are_eagers(fn):
    x = image(2, 4, 6, 8, memory_format=torch.channels_last).detach()
    (graph,) = traced(fn, x)
    assert graph.output_node().args[0][0].meta["val"].stride() == fn(x).stride()


def test_the_gradient_of_a_pad_keeps_channels_last():
    x = image(2, 4, 6, 8, memory_format=torch.channels_last)
    _, backward = traced(lambda x: F.pad(x, (1, 2, 0, 1), "replicate"), x)
    assert backward.output_node().args[0][0].meta["val"].stride() == x.stride()


@pytest.mark.parametrize(
    ("mode", "rank"),
    [("linear", 1), ("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("nearest-exact", 3), ("trilinear", 3)],
)
def test_the_resize_ops_report_the_strides_that_they_return(mode, rank):
    x = torch.randn(2, *[3] * rank, 4).movedim(-1, 1)
    for op in (whole.interpolate, whole.interpolate_backward):
        real, fake = (op(y, [5] * rank, None, mode, False, False, False, False) for y in (x, x.to("meta")))
        assert (real.shape, real.stride()) == (fake.shape, fake.stride())


def test_the_ops_pass_opcheck():
    x = image(2, 3, 5, 6)
    torch.library.opcheck(whole.interpolate, (x, [10, 9], [2.0, 1.5], "bilinear", False, False, False, False))
    torch.library.opcheck(whole.circular_pad, (x, [2, -1, 1, 3]))


def test_a_replacement_ignores_a_patch_that_the_program_does_not_call(monkeypatch):
    group_norm = F.group_norm
    monkeypatch.setattr(torch, "roll", lambda x, *args: x * 0)
    monkeypatch.setattr(F, "group_norm", lambda x, *args: x * 0)
    traced(lambda x: group_norm(x.roll(1, 2), 2), image(2, 4, 3, 5))
