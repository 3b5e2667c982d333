import dataclasses
import gc
import os
import uuid

# OpenMP reads it as torch loads. Threads that spin would take the cores of the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from rotation import left_for_long
from support import DEVICE
from torch.compiler._cache import CacheArtifactManager

from torch_backend import _target
from torch_backend._lower.products.choice import CHOICE
from torch_backend._runtime import build
from torch_backend._target import CpuTarget, can_run, cpu_target_names, target_for

TARGETS_WITH_FEATURES = ("avx512+vnni+bf16", "avx512", "avx2+avx_vnni", "avx2", "neon+dot", "neon", "generic")
DYNAMIC_SETTINGS = ("assume_static_by_default", "automatic_dynamic_shapes")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the whole of the sampled, rotated and randomized tests")


def pytest_configure():
    """For what fixtures of a wider scope than `fresh_state` compile."""
    torch.compiler.config.cache_key_tag = uuid.uuid4().hex


@pytest.hookimpl(trylast=True)  # After -k and -m, so that what they choose is what rotates.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        left = left_for_long(items)
        config.hook.pytest_deselected(items=[item for item in items if item in left])
        items[:] = [item for item in items if item not in left]


def pytest_collection_finish():
    """Or the garbage collector would spend a tenth of the time going through what torch has imported."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    CacheArtifactManager.clear()  # It holds on to every graph that was stored.
    # On torch 2.11, threads that call one function at once can leave its `dynamic` setting on for the process.
    shapes = {name: getattr(torch._dynamo.config, name) for name in DYNAMIC_SETTINGS}
    with (
        torch._dynamo.config.patch(shapes),
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),  # Tests patch the compiler, which no key sees.
    ):
        yield


@pytest.fixture(autouse=True)
def cheap_builds(request, monkeypatch, long):
    """One file to a graph, since the other cores are busy, and -O1, which takes half the time of -O2."""
    if not request.node.get_closest_marker("usual_build"):
        monkeypatch.setattr(build, "usable_cores", lambda: 1)
        if not (long or request.node.get_closest_marker("optimized")):
            monkeypatch.setattr(build, "_CPU_FLAGS", (*build._CPU_FLAGS, "-O1"))


@pytest.fixture(params=cpu_target_names()[::-1])
def cpu_target(request, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", request.param)
    return request.param


@pytest.fixture(params=[name for name in TARGETS_WITH_FEATURES if can_run(name)])
def any_target(request, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", request.param)
    return request.param


@pytest.fixture
def only_on_the_cpu():
    if not isinstance(target_for(torch.device(DEVICE)), CpuTarget):
        pytest.skip("these are the CPU's tactics")


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def describe_cpu(monkeypatch):
    """A function that changes fields of the CPU's description."""

    def describe(**fields):
        usual = _target.cpu_target
        monkeypatch.setattr(_target, "cpu_target", lambda name: dataclasses.replace(usual(name), **fields))

    return describe


@pytest.fixture
def always_generate(monkeypatch):
    monkeypatch.setitem(vars(CHOICE), "call", 10**15)


@pytest.fixture
def never_generate(monkeypatch):
    monkeypatch.setitem(vars(CHOICE), "call", -(10**15))


@pytest.fixture
def tiny_cache(describe_cpu):
    """Small tensors then take the paths of those that outgrow the caches."""
    describe_cpu(last_cache_bytes=4096)
