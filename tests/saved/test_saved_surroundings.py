"""A loaded model means the same whatever the state of the process that builds and runs it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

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
from torch_backend._saved import repertoire
from torch_backend.errors import RestrideError

pytestmark = MARKS


@pytest.fixture(autouse=True)
def no_cached_graphs(monkeypatch, tmp_path):
    """Each test traces for itself, and still finds the kernels that another built."""
    make_key = repertoire.make_key
    monkeypatch.setattr(repertoire, "make_key", lambda *parts: make_key(*parts, str(tmp_path)))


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


def test_tracers_see_the_models_ops(tmp_path):
    model, x, y = nn.Sequential(nn.Linear(8, 8), nn.GELU()), randn(4, 8), randn(4, 8)
    loaded = shipped(tmp_path, model, x)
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
        packed = torch.utils._pytree.tree_leaves(loaded._weights._kept)
        assert packed or way == "eager"
        memory = [weakref.ref(x.untyped_storage()) for x in (*loaded._weights.tensors, *packed, model.weight)]
        del loaded, packed, model
        assert [ref() is None for ref in memory] == [True] * len(memory)
    finally:
        gc.enable()
