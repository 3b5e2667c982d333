"""A loaded model means the same whatever the state of the process that builds and runs it."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import format_1_early
import pytest
import torch
import torch.nn.functional as F
from shipping import MARKS, kernels_of, module, shipped, without_kernels
from support import assert_values
from torch import nn, randn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import torch_backend
from torch_backend._saved import variant_cache
from torch_backend.errors import RestrideError

pytestmark = MARKS


@pytest.fixture(autouse=True)
def no_cached_graphs(monkeypatch, tmp_path):
    """Each test traces for itself, and still finds the kernels that another built."""
    make_key = variant_cache.make_key
    monkeypatch.setattr(variant_cache, "make_key", lambda *parts: make_key(*parts, str(tmp_path)))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def takes_the_default_dtype(n):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        inner = torch.arange(4) / 3
    made = torch.full((2,), 0.1), torch.linspace(0, 1, 7), torch.eye(2), torch.hann_window(5), torch.arange(0, 1, 0.3)
    promoted = n / 7, n * 0.1, n.sqrt(), 1.1**-n, n**0.3, n.clamp(max=2.1), torch.special.i0e(n), n.logsumexp(0)
    chosen = torch.where(n > 2, 0.1, 0.2), torch.where(n > 2, n, 0.2), torch.where(n > 2, 0.1, n), (n > 2) * 0.1
    others = n > 16777216.5, n.div(0.7, rounding_mode="floor"), n * 0.1j, torch.fft.rfft(n), torch.atan2(n, n + 1)
    return inner, made, promoted, chosen, others, torch.cond(n.sum() > 0, lambda: n / 3, lambda: n / 9, ())


@pytest.mark.parametrize("way", ["saved", "rebuilt", "eager"])
@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.float64)], ids=["64", "32"])
def test_the_default_dtype_is_the_savers(tmp_path, monkeypatch, way, dtypes):
    n = torch.tensor([1, 2, 5, 16777217])
    with default_dtype(dtypes[0]):
        loaded = shipped(tmp_path, takes_the_default_dtype, n, targets=None if way == "saved" else [])
        expected = takes_the_default_dtype(n)
    if way == "eager":
        without_kernels(monkeypatch, tmp_path)
    with default_dtype(dtypes[1]):
        assert_values(loaded(n), expected, 1e-12 if dtypes[0] == torch.float64 else 1e-5)
        assert torch.get_default_dtype() == dtypes[1]


@pytest.mark.parametrize(
    "state",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        torch.inference_mode,
        torch.enable_grad,
        lambda: FlopCounterMode(display=False),
    ],
    ids=["autocast", "device", "inference", "grad", "dispatch_mode"],
)
def test_modes_around_loading_and_the_first_call_change_nothing(tmp_path, state):
    def forward(self, x):
        y = F.linear(x, self.w * 2) + torch.arange(32) + self.total.add_(1)
        return torch.linalg.matrix_exp(y[:2, :2] / 50), y

    model, x = module(forward, w=randn(32, 32), total=torch.zeros(())), randn(32, 16).t()
    torch_backend.save(model, x.contiguous(), tmp_path / "model", targets=[])
    with state():
        loaded = torch_backend.load(tmp_path / "model")
        first = loaded(x)
    assert_values((first, loaded(x)), (model(x), model(x)))
    assert kernels_of(lambda: loaded(x))


def test_a_default_device_around_saving_changes_nothing(tmp_path):
    model, x = nn.Linear(8, 8), randn(4, 8)
    with torch.device("meta"):
        loaded = shipped(tmp_path, model, x, ({0: torch.export.Dim("n")},))
    assert_values(loaded(x), model(x).detach())


def test_a_call_like_the_last_skips_the_checks_and_no_other_call_does(tmp_path):
    model = module(lambda self, x, y: (x - y) * self.scale, scale=randn(4))
    x, y = randn(4, 4), randn(4, 4)
    loaded = shipped(tmp_path, model, (x, y))

    def after_a_plain_call(call):
        loaded(x, y)
        return call(loaded)

    loaded(x, y)
    with mock.patch.object(loaded, "_call", side_effect=AssertionError):
        assert_values(loaded(y, x), model(y, x))
    for call in (lambda f: f(x.t(), y), lambda f: f(x._neg_view(), y), lambda f: f(y=x, x=y), lambda f: f(x, x)):
        assert_values([after_a_plain_call(call), call(loaded)], [call(model)] * 2)
    for args in ((x[:3], y), (x.double(), y), (x.to("meta"), y), (x.clone().requires_grad_(), y), (x,), (x, None)):
        with pytest.raises(RestrideError):
            after_a_plain_call(lambda f: f(*args))  # noqa: B023
    with forward_ad.dual_level(), pytest.raises(RestrideError, match="gradients"):
        after_a_plain_call(lambda f: f(forward_ad.make_dual(x, y), y))
    traced = after_a_plain_call(lambda f: make_fx(lambda x, y: f(x, y))(x, y))
    assert_values(traced(y, x), model(y, x))
    assert after_a_plain_call(lambda f: kernels_of(lambda: f(x, y))) == 1


def test_tracers_see_the_models_ops(tmp_path):
    model, x, y = nn.Sequential(nn.Linear(8, 64), nn.GELU()), randn(4, 8), randn(4, 8)
    loaded = shipped(tmp_path, model, x)  # Its weight is packed, and tracing is the first to need it whole.
    compiled = torch.compile(lambda x: loaded(x + 0) * 1, backend="restride")
    compiled(x)
    for traced in (make_fx(lambda x: loaded(x))(x), compiled):
        assert_values(traced(y), model(y).detach())
    with forward_ad.dual_level(), pytest.raises(RestrideError, match="gives no gradients"):
        loaded(forward_ad.make_dual(x, y))


def test_first_calls_come_from_several_threads_beside_compiled_functions(tmp_path):
    x, models = randn(9, 33), [nn.Sequential(nn.Linear(33, 40 + n), *[nn.GELU()] * 20) for n in range(3)]
    loaded = [shipped(tmp_path, model, x, targets=[]) for model in models]
    warm, cold = (torch.compile(fn, backend="restride") for fn in (lambda x: x.sin() + 1, lambda x: x.cos() * 2))
    warm(x)
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(fn, x) for fn in (*loaded, *loaded, cold)]
        while wait(calls, timeout=0.01).not_done:
            assert_values(warm(x), x.sin() + 1)
    assert_values([call.result() for call in calls], [*(model(x).detach() for model in models * 2), x.cos() * 2])
    assert all(kernels_of(lambda fn=fn: fn(x)) for fn in loaded)


@pytest.mark.parametrize("way", ["saved", "rebuilt", "eager"])
def test_a_dropped_model_is_freed_without_the_collector(tmp_path, monkeypatch, always_generate, way):
    model = nn.Linear(256, 256)
    gc.disable()
    try:
        loaded = shipped(tmp_path, model, randn(16, 256), targets=None if way == "saved" else [])
        if way == "eager":
            without_kernels(monkeypatch, tmp_path)
        loaded(randn(16, 256))
        with pytest.raises(RestrideError):
            loaded(randn(3))
        packed = torch.utils._pytree.tree_leaves(loaded._file.weights._kept)
        assert packed or way == "eager"
        memory = [
            weakref.ref(x.untyped_storage()) for x in (*loaded._file.weights.blocks.values(), *packed, model.weight)
        ]
        del loaded, packed, model
        assert [ref() is None for ref in memory] == [True] * len(memory)
    finally:
        gc.enable()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch may not read the archive")
@pytest.mark.parametrize("way", ["rebuilt", "eager"])
def test_a_file_without_the_optional_fields_is_as_safe(tmp_path, monkeypatch, always_generate, way):
    if way == "eager":
        without_kernels(monkeypatch, tmp_path)
    with default_dtype(torch.float64):
        model, x, parts = format_1_early.Model(), randn(8, 16), {"a": randn(2), "b": randn(2)}

    def play(fn):
        first, second = fn(x, parts), fn(x, parts)
        fn(x[:1], parts).mul_(3)
        return first, second, fn(x, parts), fn(second[2].expand(2, 16), parts)

    loaded = torch_backend.load(format_1_early.PATH)
    with default_dtype(torch.float64):
        expected = play(model)
    assert_values(play(loaded), expected, 1e-11)
    with pytest.raises(RestrideError, match="dimension 0 of x is 0, and the file has no graph"):
        loaded(x[:0], parts)
    with pytest.raises(RestrideError, match="the order is"):
        loaded(x, dict(reversed(parts.items())))
