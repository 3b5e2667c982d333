"""What the tests of saved models share."""

import json
import zipfile

import pytest
import torch
from support import DEVICE, assert_values, sharing, tensors_in
from torch import nn

import torch_backend
from torch_backend._runtime import identity
from torch_backend._saved import variant_cache

MARKS = [
    pytest.mark.skipif(DEVICE != "cpu", reason="saved models run on the CPU"),
    pytest.mark.filterwarnings("error:restride"),
]


def module(forward, **members):
    """Tensors become buffers."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if isinstance(member, torch.Tensor):
            model.register_buffer(name, member)
        else:
            setattr(model, name, member)
    return model.eval()


def shipped(folder, model, args, shapes=None, **settings):
    torch_backend.save(model, args, folder / "model", shapes, **settings)
    return torch_backend.load(folder / "model")


def without_kernels(monkeypatch, folder):
    """Models that are loaded from now on run their graphs in eager."""
    monkeypatch.setattr(identity, "_KERNEL_INTERFACE", -1)
    monkeypatch.setattr(variant_cache, "warn", lambda message: None)
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")


def graphs_in(path):
    return json.loads(zipfile.ZipFile(path).read("restride.json"))["graphs"]


def kernels_of(call):
    with torch.profiler.profile() as profile:
        call()
    return sum(event.name.startswith("restride::") for event in profile.events())


def plays_alike(play, loaded, model):
    """`play` takes either, and returns tensors. Their values and their sharing of memory must agree."""
    outcomes = []
    for each in (loaded, model):
        torch.manual_seed(1)
        with torch.no_grad():
            outcomes.append(play(each))
    assert_values(*outcomes)
    assert sharing(tensors_in(outcomes[0])) == sharing(tensors_in(outcomes[1]))
