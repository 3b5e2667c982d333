"""An op whose kernel the user replaced runs the user's kernel, and nothing of that reaches the cache."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_with_eager, assert_values, compile_recorded

import torch_backend
from torch_backend._capture import capture
from torch_backend.errors import RestrideError

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="the kernels are the CPU's"),
    pytest.mark.filterwarnings("ignore:Warning only once for all operators"),
]


@contextlib.contextmanager
def replaced(name, kernel, key="CPU"):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, key)
        yield


@contextlib.contextmanager
def autocast_rule():
    with torch.library._scoped_library("aten", "IMPL") as library:
        torch.library.register_autocast("aten::erf", "cpu", torch.bfloat16, lib=library)
        yield


def test_the_rest_of_the_graph_is_still_fused():
    with replaced("erf", torch.tanh):
        record = agrees_with_eager(lambda x: (x * 3).erf().sin() + 1, torch.randn(9), fused=False)
    assert [op for op, _ in record.fallbacks] == ["aten.erf.default"] and len(record.kernels) == 2


@pytest.mark.parametrize(
    "name, kernel, fn",
    [
        ("mm", lambda a, b: (a[:, :, None] * b).amax(1), lambda x: (x @ x).relu()),
        ("tanh_backward", lambda grad, y: grad * 7, lambda x: x.tanh() * 2),
        ("amax", lambda x, *args: x.amin(*args) - 50, lambda x: x.amax(0, True) + x.logsumexp(0)),
    ],
)
def test_products_gradients_and_inner_ops(name, kernel, fn):
    with replaced(name, kernel):
        agrees_with_eager(fn, torch.randn(8, 8, requires_grad=True), fused=False)


@pytest.mark.parametrize(
    "name, key, kernel, fn",
    [
        ("erf_", "CPU", torch.tanh_, lambda x: (x * 2).erf_()),
        ("square", "CompositeImplicitAutograd", lambda x: x * 3, lambda x: x.square() + 1),
        ("upsample_nearest1d", "CPU", lambda x, *_: x.repeat(1, 1, 2), lambda x: F.interpolate(x[None, None], 18)),
        ("erf", "AutogradCPU", torch.tanh, lambda x: x.erf() + 1),
    ],
)
def test_an_op_that_tracing_rewrites_keeps_the_graph_in_eager(name, key, kernel, fn):
    x = torch.randn(9)
    with replaced(name, kernel, key), pytest.warns(UserWarning, match=f"aten.{name}.default has a kernel"):
        assert_values(compile_recorded(fn)[0](x), fn(x))


@pytest.mark.parametrize("change", [functools.partial(replaced, "erf", torch.tanh), autocast_rule])
@pytest.mark.parametrize("first", [False, True])
def test_a_change_after_compiling(change, first):
    def fn(x):
        return x.erf() * 2

    compiled, x = compile_recorded(fn)[0], torch.randn(9)
    for is_changed in (first, not first, first):
        with change() if is_changed else contextlib.nullcontext(), torch.autocast("cpu"):
            assert_values(compiled(x), fn(x))


def test_a_kernel_replaced_for_the_backward_pass_alone():
    compiled, x = compile_recorded(lambda x: x.tanh() * 2)[0], torch.zeros(9, requires_grad=True)
    for is_changed in (True, False, True):
        y = compiled(x).sum()
        with replaced("tanh_backward", lambda grad, y: grad * 7) if is_changed else contextlib.nullcontext():
            assert torch.autograd.grad(y, x)[0].tolist() == [14 if is_changed else 2] * 9


@contextlib.contextmanager
def flushing_denormals():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


ATTENTION = F.scaled_dot_product_attention
SHARP = functools.partial(ATTENTION, scale=9.0)
LAYER = torch.nn.MultiheadAttention(16, 2)


def attend(x):
    return LAYER(x, x, x, need_weights=False)[0] + LAYER(x, x, x)[0]


@pytest.mark.parametrize(
    "change, fn",
    [
        (lambda: mock.patch.object(F, "scaled_dot_product_attention", lambda *args: SHARP(*args)), attend),
        (lambda: mock.patch.object(F, "scaled_dot_product_attention", SHARP), attend),
        (lambda: mock.patch.object(F, "softmax", F.log_softmax), attend),
        (lambda: mock.patch.object(torch, "bmm", torch.no_grad()(lambda a, b: a @ b * 2)), attend),
        (lambda: mock.patch.object(torch.Tensor, "unflatten", lambda x, *a: torch.unflatten(x * 2, *a)), attend),
        (functools.partial(replaced, "erf", torch.tanh), lambda x: x.erf() * 2),
        (autocast_rule, torch.autocast("cpu")(lambda x: x.erf() * 2)),
        (flushing_denormals, lambda x: (x * (x + 1e-40).log()).sum()),
    ],
)
def test_the_cache_holds_nothing_that_a_changed_torch_made(change, fn):
    x, compiled = torch.rand(5, 2, 16).round(), []
    for context in (change, contextlib.nullcontext, change, contextlib.nullcontext):
        torch._dynamo.reset()
        with mock.patch.object(capture, "compile_graph", wraps=capture.compile_graph) as compile_graph:
            with context(), torch.no_grad():
                assert_values(torch.compile(fn, backend="restride")(x), fn(x))
        compiled.append(compile_graph.called)
    assert compiled[0] and not compiled[-1]


def test_the_cache_does_not_take_a_bound_method_for_torchs_own():
    class Attention:
        def __init__(self, scale):
            self.scale = scale

        def run(self, *args):
            return ATTENTION(*args, scale=self.scale)

    x = torch.rand(5, 2, 16)
    for scale in (9.0, 0.1):
        torch._dynamo.reset()
        with mock.patch.object(F, "scaled_dot_product_attention", Attention(scale).run), torch.no_grad():
            assert_values(torch.compile(attend, backend="restride")(x), attend(x))


def test_a_saved_model_runs_the_users_kernel(tmp_path):
    def fn(x):
        return x.erf() * 2

    torch_backend.save(fn, (x := torch.randn(9),), tmp_path / "model")
    loaded = torch_backend.load(tmp_path / "model")
    for context in (contextlib.nullcontext(), replaced("erf", torch.tanh), contextlib.nullcontext()):
        with context:
            assert_values(loaded(x), fn(x))
    with replaced("erf", torch.tanh), pytest.raises(RestrideError, match="aten.erf"):
        torch_backend.save(fn, (x,), tmp_path / "model")
