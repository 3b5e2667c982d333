"""Forward mode, batched gradients, gradients of gradients, and autocast."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_values, compile_recorded
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

from torch_backend._capture import fallback


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())


def padded_sine(x):
    return F.pad(x, (1, 1)).sin()


@pytest.mark.parametrize("grad", [False, True])
def test_a_dual_input_runs_that_call_in_eager(grad):
    compiled, record = compile_recorded(padded_sine)
    x, tangent = torch.randn(5, requires_grad=grad), torch.randn(5)
    compiled(x)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="forward-mode tangent") as caught:
        dual = forward_ad.make_dual(x, tangent)
        for _ in range(2):
            assert_values(forward_ad.unpack_dual(compiled(dual)), forward_ad.unpack_dual(padded_sine(dual)))
    assert sum("restride" in str(warning.message) for warning in caught) == 1 and record.kernels


def test_duals_made_inside_the_compiled_function():
    def fn(x, tangent):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(padded_sine(forward_ad.make_dual(x, tangent))))

    args = torch.randn(5), torch.randn(5)
    assert_values(compile_recorded(fn)[0](*args), fn(*args))


def test_a_dual_gradient():
    x, direction, tangent = torch.randn(5, requires_grad=True), torch.randn(7), torch.randn(7)

    def slope(fn):
        y = fn(x)
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, forward_ad.make_dual(direction, tangent))[0]))

    with pytest.warns(UserWarning, match="backward pass is given"):
        assert_values(slope(compile_recorded(padded_sine)[0]), slope(padded_sine))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        padded_sine,
        lambda x: x.permute(0, 2, 3, 1).sin(),
        lambda x: (x.sum(), x.tanh()[..., 1:]),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").cos(),
        lambda x: F.layer_norm(x @ x.mT, (3,)).softmax(-1),
        lambda x: F.max_pool2d(F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), torch.ones(2, 2, 3, 3)), 2).relu(),
        lambda x: torch.cat(x.chunk(2, -1)[::-1], -1).reshape(2, -1).sigmoid(),
    ],
)
def test_a_vectorized_jacobian(fn, dynamic):
    x = torch.randn(2, 2, 3, 4)
    with pytest.warns(UserWarning, match="batched gradients"):
        assert_values(jacobian(compile_recorded(fn, dynamic)[0], x, vectorize=True), jacobian(fn, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda fn, x: jacobian(fn, x, vectorize=True, strategy="forward-mode"),
        lambda fn, x: torch.func.jvp(fn, (x,), (x,)),
        lambda fn, x: torch.func.jacrev(fn)(x),
        lambda fn, x: torch.func.grad(lambda x: fn(x).sum())(x),
        lambda fn, x: torch.vmap(fn)(x.expand(3, 5)),
    ],
)
def test_transforms_around_a_compiled_function(transform):
    x = torch.randn(5)
    compiled, _ = compile_recorded(padded_sine)
    compiled(x)
    assert_values(transform(compiled, x), transform(padded_sine, x))


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("fn", [lambda x, w: (x @ (w * 2)).sum(), lambda x, w: ((x @ w).tanh() * 2).sum()])
def test_a_second_backward_is_refused_whichever_input_it_asks_for(fn, is_leaf):
    x, w = torch.randn(6, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    w = w if is_leaf else w * 2
    out = compile_recorded(fn)[0](x, w)
    (slope,) = torch.autograd.grad(out, x, create_graph=True)
    assert_values(slope, torch.autograd.grad(fn(x, w), x)[0])
    for wanted in (x, w):
        with pytest.raises(RuntimeError, match="create_graph=True cannot be differentiated again"):
            torch.autograd.grad(out + slope.square().sum(), wanted, retain_graph=True)
    with torch.compiler.set_stance("force_eager"):
        (slope,) = torch.autograd.grad(compile_recorded(fn)[0](x, w), x, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), w)[0].any()


def test_a_region_with_autocast_off_has_a_full_precision_backward():
    def fn(a, b):
        with torch.autocast("cpu", enabled=False):
            exact = a @ b
        return exact, a @ b

    a, b = torch.randn(16, 64, requires_grad=True), torch.randn(64, 16, requires_grad=True)
    with torch.autocast("cpu"):
        got, expected = compile_recorded(fn)[0](a, b), fn(a, b)
    direction = torch.randn(16, 16)
    assert_values(got, expected)
    assert_values(*(torch.autograd.grad(exact, (a, b), direction) for exact, _ in (got, expected)))


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, size=(3, 9), mode="bicubic", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.pad(x, (2, 1, -1, 3), mode="circular"),
    ],
)
def test_a_second_backward_inside_the_graph(resize):
    def fn(x):
        (slope,) = torch.autograd.grad(resize(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x = torch.randn(1, 2, 4, 5, requires_grad=True)
    compiled, record = compile_recorded(fn, options={"strict": True}, fullgraph=True)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_values(compiled(x), fn(x))
    assert record.kernels
