import dataclasses
import uuid

import pytest
import torch
from support import DEVICE

from torch_backend import _target
from torch_backend._lower.products.choice import CHOICE
from torch_backend._target import CpuTarget, can_run, cpu_target_names, target_for


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the whole of the sampled and randomized tests")


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):  # Tests patch the compiler, which no key sees.
        yield


@pytest.fixture(params=["neon", "generic"] if "neon" in cpu_target_names() else ["avx512", "avx2", "generic"])
def cpu_target(request, monkeypatch):
    if request.param not in cpu_target_names():
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv("RESTRIDE_TARGET", request.param)
    return request.param


@pytest.fixture(params=["avx512+vnni+bf16", "avx512", "avx2+avx_vnni", "avx2", "neon+dot", "neon", "generic"])
def any_target(request, monkeypatch):
    if not can_run(request.param):
        pytest.skip(f"this CPU cannot run {request.param}")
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
