"""The forms and layouts of library calls."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_on_calls, agrees_with_eager, assert_values, compile_recorded, gradients
from torch import nn, randn

from torch_backend._ir.graph import EagerCall

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN"),
    pytest.mark.usefixtures("never_generate"),
]


def calls(record):
    return [step for graph in record.graphs for step in graph.fused.steps if isinstance(step, EagerCall)]


def network():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 5, padding=1, groups=16, bias=False), nn.BatchNorm2d(16, affine=False), nn.GELU()),
        *(nn.Conv2d(16, 8, 1), nn.Flatten(), nn.Linear(512, 4200)),
    )
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.add_(torch.rand_like(tensor))
    return model.eval()


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_last_carries_between_convolutions(dynamic):
    model = network().requires_grad_(False)
    record = agrees_on_calls(model, [(randn(2, 3, 20, 20),), (randn(5, 3, 20, 20),)], dynamic=dynamic)
    convolutions = [call for call in calls(record) if call.target is torch.convolution]
    assert convolutions and all(call.args[0].strides[1] == 1 for call in convolutions)


def test_outputs_and_fallbacks_keep_eagers_strides():
    def fn(x, w, b):
        y = F.conv2d(x, w, b, groups=8)
        return y, y[:, 2:], F.conv2d(y, w, groups=8).cummax(-1).values, F.conv2d(x, w, groups=8).view(2, -1)

    agrees_with_eager(fn, randn(2, 8, 13, 13), randn(8, 1, 5, 5), randn(8), fused=False)


def test_gradients_of_convolutions():
    def fn(x, depthwise, w, b):
        return F.conv2d(F.conv2d(x, depthwise, groups=8).relu(), w, b).tanh()

    agrees_with_eager(fn, *(randn(s, requires_grad=True) for s in ((2, 8, 9, 9), (8, 1, 3, 3), (4, 8, 1, 1), (4,))))


def test_a_bias_moves_only_into_a_kernel_that_follows():
    args = randn(6, 16), randn(8, 16), randn(8)
    assert [call.target for call in calls(agrees_with_eager(lambda *a: F.linear(*a).relu(), *args))] == [torch.mm]
    assert [call.target for call in calls(agrees_with_eager(lambda *a: F.linear(*a), *args))] == [torch.addmm]


def test_an_operand_that_bmm_would_copy_is_laid_out_by_a_kernel():
    record = agrees_with_eager(lambda a, b: torch.bmm((a * 2)[:, :, ::2], b.mT), randn(3, 5, 12), randn(3, 7, 6))
    (call,) = calls(record)
    assert (len(record.kernels), [arg.strides for arg in call.args]) == (1, [(30, 6, 1), (42, 1, 6)])


def test_large_products_in_every_layout():
    def fn(a, b, bias):
        return a @ b, a.t() @ a, F.linear(a, b.t(), bias), torch.addmm(a[:, :1], a, b), a[:, 1:] @ b[1:, 2:]

    record = agrees_with_eager(fn, randn(130, 200) / 8, randn(200, 190), randn(190))
    assert len(calls(record)) == 5


def test_a_product_over_no_rows_at_all():
    def fn(x, w, keep):
        rows = x[keep.nonzero()[:, 0]]
        return rows @ w, rows.t() @ rows

    compiled, _ = compile_recorded(fn, fullgraph=True)
    x, w = randn(300, 200) / 8, randn(200, 190)
    for keep in (torch.ones(300), torch.zeros(300)):
        torch.testing.assert_close(compiled(x, w, keep), fn(x, w, keep), rtol=1e-4, atol=1e-4)


def small_unet(x, first, second, mode="bilinear"):
    y = F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), first).relu()
    z = F.interpolate(F.max_pool2d(y, 2), scale_factor=2.0, mode=mode)
    return F.conv2d(torch.cat((y, z), 1), second).tanh().view(len(x), -1).square()


def unet_arguments(size=12):
    return tuple((randn(shape) / 3).requires_grad_() for shape in ((2, 3, size, 16), (9, 3, 3, 3), (5, 18, 3, 3)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_last_carries_over_to_the_backward(dynamic, long):
    mode = "nearest" if dynamic and not long else "bilinear"  # Whose gradient is slow to build for symbolic sizes.
    sizes = [unet_arguments(), unet_arguments(20)]
    record = agrees_on_calls(lambda *args: small_unet(*args, mode), sizes, dynamic=dynamic)
    assert all(call.args[0].strides[1] == 1 for call in calls(record))
    backward = record.graphs[-1]
    copies = [step for step in backward.fused.steps if not isinstance(step, EagerCall)]
    saved = {memory.buffer for memory in backward.fused.signature.unchecked}
    operands = [call.args[1].memory.buffer for call in calls(record) if "backward" in str(call.target)]
    assert copies and set(operands[-2:]) & saved, "a saved activation was copied to another layout"


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_hook_may_change_the_layout_of_saved_tensors(memory_format):
    def pack(x):
        return x.detach().contiguous(memory_format=memory_format if x.dim() == 4 else torch.contiguous_format)

    args = unet_arguments()
    compiled, record = compile_recorded(small_unet, options={"strict": True})
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        got = compiled(*args)
    assert_values(gradients(got, args), gradients(small_unet(*args), args))
    assert record.graphs[0].translation.orders


def test_another_compiler_can_run_the_backward_on_what_was_saved():
    args = unet_arguments()
    got = compile_recorded(small_unet, options={"strict": True})[0](*args)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        ours = gradients(got, args)
    assert_values(ours, gradients(small_unet(*args), args))


def test_an_operand_whose_values_the_backward_ignores_is_not_saved():
    def fn(x):
        return F.avg_pool2d(F.pad(x.sin().exp(), (1, 2, 1, 0), mode="replicate"), 2)

    x = randn(2, 3, 9, 9, requires_grad=True)
    forward, _ = agrees_with_eager(fn, x).graphs
    assert {output.memory.shape for output in forward.fused.outputs} == {(2, 3, 5, 6), x.shape}  # Nothing padded.


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_small_depthwise_convolution_fuses(memory_format, dynamic):
    settings = (3, 1, 1), ((2, 3), 2, (0, 2), 2)
    first, second = (nn.Conv2d(20, 20, *some, groups=20).requires_grad_(False) for some in settings)
    first.weight[3, 0, 0, 0] = torch.inf  # Which the padding must not turn into NaN.

    def fn(x):
        return first(x).sigmoid(), second(x)

    inputs = [(randn(2, 20, *plane).contiguous(memory_format=memory_format),) for plane in ((9, 23), (12, 7))]
    assert calls(agrees_on_calls(fn, inputs[: 1 + dynamic], dynamic=dynamic)) == []


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_causal_convolution_fuses_and_has_gradients(dtype):
    def fn(x, w, b):
        return F.silu(F.conv1d(x, w, b, padding=3, groups=12)[..., :-3])

    args = ((randn(shape) / 2).to(dtype).requires_grad_() for shape in ((2, 12, 37), (12, 1, 4), (12,)))
    # Whether the library gets the weight's gradient depends on the vector width.
    assert {str(call.target) for call in calls(agrees_with_eager(fn, *args))} <= {"aten.convolution_backward.default"}


def test_a_depthwise_convolution_with_several_filters_a_channel_stays_a_call():
    assert calls(agrees_with_eager(lambda x, w: F.conv2d(x, w, groups=4), randn(2, 4, 9, 9), randn(8, 1, 3, 3)))
