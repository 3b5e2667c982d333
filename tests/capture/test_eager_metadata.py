"""Calls whose dtype or strides tracing gets wrong, and calls that tracing takes although eager refuses them."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_on_calls, agrees_with_eager, compile_recorded, duplicate
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from torch_backend._lower.refusals import check_dtypes

pytestmark = pytest.mark.filterwarnings("error:restride")


def broadcast_ops(a, b):
    ops = [torch.copysign, torch.floor_divide, torch.ldexp, torch.logaddexp, torch.logical_and, torch.logical_xor]
    ops += [torch.heaviside, torch.xlogy, torch.special.xlog1py, lambda a, b: a.div(b, rounding_mode="floor")]
    return [(op(a, b), op(b, a)) for op in ops]


def test_broadcast_results_have_eagers_strides():
    agrees_with_eager(broadcast_ops, torch.randn(5, 1, 6), torch.randn(6, 4).t())


def test_one_compile_has_them_for_all_sizes():
    calls = [(torch.randn(n, 1, k), torch.randn(k, m).t()) for n, m, k in [(5, 4, 6), (2, 9, 3), (7, 3, 2)]]
    record = agrees_on_calls(lambda a, b: (a.copysign(b), b // a, a.xlogy(b)), calls, dynamic=True)
    assert len(record.graphs) == 1


def test_a_view_of_such_a_result_aliases_as_in_eager():
    def fn(a, b):
        return [(y, y.reshape(-1), y.contiguous()) for y in (a.copysign(b), b.copysign(a))]

    agrees_with_eager(fn, torch.randn(5, 1, 6), torch.randn(6, 4).t())


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_of_a_transposed_input(training):
    def fn(x, mean, variance, weight):
        return F.batch_norm(x.mT, mean, variance, weight, training=training), F.instance_norm(x.mT)

    x, weight = torch.randn(4, 7, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    agrees_with_eager(fn, x, torch.randn(5), torch.rand(5) + 1, weight)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("types", [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)])
def test_losses_of_mixed_types(types, reduction):
    def fn(x, y):
        losses = F.huber_loss, F.soft_margin_loss, F.smooth_l1_loss, F.mse_loss, F.binary_cross_entropy_with_logits
        return [loss(x, y, reduction=reduction) * 2 for loss in losses]

    agrees_with_eager(
        fn,
        torch.randn(20).to(types[0]),
        torch.rand(20).to(types[1]),
        tolerance=0.03 if torch.bfloat16 in types else 1e-5,
    )


def test_a_bias_that_linear_adds_in_place_keeps_the_products_type():
    x, weight = torch.randn(3, 2, 5), torch.randn(4, 5)
    agrees_with_eager(lambda *args: F.linear(*args) * 2, x, weight, torch.randn(2, 4, dtype=torch.float64))


def test_other_backends_trace_as_before():
    def traced_strides():
        with FakeTensorMode():
            return torch.copysign(torch.empty(5, 1, 6), torch.empty(6, 4).t()).stride()

    before = traced_strides()
    agrees_with_eager(torch.copysign, torch.randn(5, 1, 6), torch.randn(6, 4).t())
    assert traced_strides() == before


def test_asking_eager_draws_no_random_numbers():
    x, state = torch.randn(3, 5).half().t(), torch.get_rng_state()
    agrees_with_eager(lambda x: F.softplus(x).copysign(x[0]), x)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_not_there_is_not_asked():
    with FakeTensorMode():
        graph = make_fx(lambda x: x.abs())(torch.empty(4, dtype=torch.half, device="cuda")).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default)
    assert check_dtypes(node) is None and not torch.cuda.is_initialized()


def f32(*shape):
    return torch.rand(shape)


def f64(*shape):
    return torch.rand(shape, dtype=torch.float64)


def ints(*shape):
    return torch.randint(3, shape)


REFUSED = {
    "wide bias, one row": (torch.addmm, f32(5, 200), f32(1, 200), f32(200, 200)),
    "wide bias": (torch.addmm, f32(4, 3), f32(4, 5), f32(5, 1)),
    "bias of rank 3": (torch.addmm, f32(1, 4, 3), f32(4, 5), f32(5, 3)),
    "wide batched bias": (torch.baddbmm, f32(2, 4, 3), f32(2, 1, 5), f32(2, 5, 3)),
    "mixed bias": (torch.addmm, f64(3), f32(4, 5), f32(5, 3)),
    "mixed product, one row": (torch.mm, f32(1, 200), f32(200, 200).half()),
    "mixed batches": (torch.bmm, f32(2, 4, 5), f64(2, 5, 3)),
    "wide bias of linear": (F.linear, f32(2, 1, 5), f32(3, 5), f32(2, 4, 3)),
    "mixed bias of a convolution": (F.conv2d, f32(1, 2, 5, 5), f32(3, 2, 3, 3), f64(3)),
    "short bias of a convolution": (F.conv2d, f32(1, 2, 5, 5), f32(3, 2, 3, 3), f32(1)),
    "long bias of a stencil": (lambda *a: F.conv2d(*a, groups=2), f32(1, 2, 5, 5), f32(2, 1, 3, 3), f32(3)),
    "negative padding": (lambda *a: F.conv2d(*a, padding=-1, groups=2), f32(1, 2, 7, 7), f32(2, 1, 3, 3)),
    "heaviside": (torch.heaviside, f32(4), f64(4)),
    "binary_cross_entropy": (F.binary_cross_entropy, f32(4), f64(4)),
    "nll_loss": (F.nll_loss, f32(4, 3), ints(4), f64(3)),
    "index_copy": (lambda x, i, y: x.index_copy(0, i, y), f32(4), ints(2), f64(2)),
    "index_put": (lambda x, i, y: x.index_put((i,), y), f32(4), ints(2), f64(2)),
    "abs": (torch.abs, f32(4) > 0.5),
    "argmax": (torch.argmax, f32(4) > 0.5),
    "hypot": (torch.hypot, ints(4), ints(4)),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 7), ints(1, 2, 30, 30)),
    "unfold": (lambda x: F.unfold(x, 5, padding=2), ints(1, 2, 30, 30)),
    "reflection": (lambda x: F.pad(x, (4, 4), "reflect"), f32(2, 9) > 0.5),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="these are what the CPU refuses")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_raises(name, dynamic):
    op, *args = REFUSED[name]
    with pytest.raises(RuntimeError) as eager:
        op(*args)
    compiled, _ = compile_recorded(lambda *args: op(*args) + 1, dynamic)
    expected = f"{re.escape(str(eager.value)[:20])}|fake tensors"
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match=expected):
        warnings.filterwarnings("ignore", ".*cannot trace it")  # The graph then goes to eager, which raises.
        compiled(*duplicate(args))
