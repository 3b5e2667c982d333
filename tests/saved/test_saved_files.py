"""What a file holds, what loading it costs, and the copies of a loaded model."""

import copy
import dataclasses
import hashlib
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from shipping import MARKS, kernels_of, module, plays_alike, shipped, without_kernels
from support import assert_values
from torch import nn, randn
from torch.export import Dim

import torch_backend
from torch_backend._ir import executable, names, program
from torch_backend._ops import weights
from torch_backend._runtime import identity
from torch_backend._saved import compiled_variant, loaded_weights, model_file, returned_views, variant_cache
from torch_backend.errors import ModelFileError

pytestmark = [*MARKS, pytest.mark.usefixtures("inference", "only_on_the_cpu")]


def stored_bytes(path):
    return sum(x.file_size for x in zipfile.ZipFile(path).infolist() if x.filename.startswith("weights/"))


def rewritten(path, change):
    """With right checksums, as a tool that edits zips would leave it."""
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    manifest = json.loads(members.pop("restride.json"))
    change(manifest, members)
    with zipfile.ZipFile(path, "w") as new:
        for name, data in {"restride.json": json.dumps(manifest), **members}.items():
            new.writestr(name, data)


def layers():
    def forward(self, x):
        parts = (F.linear(x, part) for part in self.joined.chunk(2))
        return self.last(self.convolution(sum(parts).transpose(1, 2)).transpose(1, 2))

    return module(
        forward, joined=randn(192, 64) / 8, convolution=nn.Conv1d(96, 64, 3, padding=1), last=nn.Linear(64, 96)
    )


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_each_weight_is_stored_once_as_the_kernels_read_it(tmp_path, monkeypatch, precision):
    model, inputs, options = layers(), [randn(1, n, 64) for n in (20, 1)], {"precision": precision, "strict": True}
    torch_backend.save(model, inputs[0], tmp_path / "plain", targets=[], options=options)
    torch_backend.save(model, inputs[0], tmp_path / "model", ({1: Dim("n", min=1)},), options=options)
    assert stored_bytes(tmp_path / "model") < 1.1 * stored_bytes(tmp_path / "plain")
    with (
        mock.patch.object(weights, "pack_panels") as packs,
        mock.patch.object(loaded_weights, "unpack_panels") as unpacks,
    ):
        loaded = torch_backend.load(tmp_path / "model")
        results = [loaded(x) for x in inputs]
    assert not packs.called and not unpacks.called

    without_kernels(monkeypatch, tmp_path)
    in_eager, plain = (torch_backend.load(tmp_path / name) for name in ("model", "plain"))
    assert torch.equal(in_eager(inputs[0]), plain(inputs[0]))
    assert_values(results, [in_eager(x) for x in inputs], 1e-4 if precision == "float32" else 2e-2)


def test_a_tied_table_is_stored_once(tmp_path):
    model = module(lambda self, ids: F.linear(self.table(ids), self.table.weight), table=nn.Embedding(256, 32))
    loaded = shipped(tmp_path, model, torch.arange(40))
    plays_alike(lambda f: f(torch.arange(40)), loaded, model)
    assert stored_bytes(tmp_path / "model") == model.table.weight.nbytes


def test_an_edit_of_our_source_leaves_the_kernels_in_use(tmp_path, monkeypatch):
    model, x = nn.Linear(32, 32), randn(20, 32)
    torch_backend.save(model, x, tmp_path / "model")
    monkeypatch.setattr(variant_cache, "builder", lambda: "an edited restride")
    monkeypatch.setenv("CXX", "no-such-compiler")
    loaded = torch_backend.load(tmp_path / "model")
    assert kernels_of(lambda: assert_values(loaded(x), model(x)))


def test_the_kernel_interface_is_raised_when_what_a_build_pickles_changes():
    modules = executable, names, program, compiled_variant, returned_views, loaded_weights
    classes = {
        x for each in modules for x in vars(each).values() if isinstance(x, type) and dataclasses.is_dataclass(x)
    }
    fields = sorted((x.__module__, x.__name__, [field.name for field in dataclasses.fields(x)]) for x in classes)
    assert (identity._KERNEL_INTERFACE, hashlib.sha256(repr(fields).encode()).hexdigest()[:12]) == (2, "ab68a7548471")


def test_the_kernel_interface_is_raised_when_the_hosts_table_changes():
    """A process uses the first runtime that it loads, which may be a saved file's, for all later kernels."""
    header = (Path(__file__).parents[2] / "csrc/cpu/host.h").read_text()
    version, entries = re.search(r"VERSION = (\d+)", header)[1], re.findall(r"\(\*\w+\).*;", header)
    assert (identity._KERNEL_INTERFACE, version, len(entries)) == (2, "2", 8)


@pytest.mark.parametrize("is_another_torch", [False, True])
def test_load_refuses_a_graph_that_it_cannot_read(tmp_path, is_another_torch):
    def spoil(manifest, members):
        members["graphs/0.pt2"] = b"from a later torch"
        if is_another_torch:
            manifest["torch"] = "9.0"
            del manifest["graphs"][0]["crc32"]

    torch_backend.save(nn.ReLU(), randn(3), tmp_path / "model")
    rewritten(tmp_path / "model", spoil)
    with pytest.raises(ModelFileError, match="cannot read the graph" if is_another_torch else "damaged"):
        torch_backend.load(tmp_path / "model")


def test_kernels_that_call_nothing_of_torchs_serve_another_torch(tmp_path, monkeypatch):
    torch_backend.save(nn.GELU(), randn(3), tmp_path / "model")
    for each in (variant_cache, model_file):
        monkeypatch.setattr(each, "torch_build", lambda: "another")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert kernels_of(lambda: torch_backend.load(tmp_path / "model")(randn(3)))


def counter():
    def forward(self, x):
        self.total.add_(self.layer(x))
        self.steps = self.steps + 1
        return self.total * 1, self.steps * 1

    return module(forward, layer=nn.Linear(512, 512), total=torch.zeros(64, 512), steps=torch.ones(()))


def test_copies_have_their_own_state_and_the_same_weights(tmp_path):
    model, x = counter(), randn(64, 512)
    loaded, unused = shipped(tmp_path, model, x), copy.deepcopy(model)
    assert stored_bytes(tmp_path / "model") < 1.05 * model.layer.weight.nbytes  # Zeros take no room.
    plays_alike(lambda f: [f(x), f(x)], loaded, model)
    fork, fresh = loaded.fork(), loaded.fresh()
    plays_alike(lambda f: [f(-x), f(x)], fork, copy.deepcopy(model))
    plays_alike(lambda f: f(x), fresh, unused)
    plays_alike(lambda f: f(x), loaded, model)
    assert fresh._file is fork._file is loaded._file


def test_threads_on_one_state_take_turns(tmp_path):
    model, x = counter(), randn(64, 512)
    loaded = shipped(tmp_path, model, x)
    with ThreadPoolExecutor(4) as pool:
        results = sorted(pool.map(loaded, [x] * 40), key=lambda result: result[1])
    assert_values(results, [model(x) for _ in results], 1e-3)


def test_explain_and_benchmark_take_a_loaded_model_and_leave_its_state(tmp_path):
    model, x = counter(), randn(64, 512)
    loaded = shipped(tmp_path, model, x)
    report = torch_backend.explain(loaded, x, timed=True)
    assert "product" in [kernel.tactic for kernel in report.kernels] and not report.fallbacks
    assert all(kernel.timing for kernel in report.kernels)
    comparison = torch_backend.benchmark(loaded, x, backends=["aot_eager", "restride"], rounds=1)
    assert [*comparison.measurements] == ["eager", "aot_eager", "restride"]
    assert kernels_of(comparison.measurements["restride"].run) and not kernels_of(comparison.measurements["eager"].run)
    plays_alike(lambda f: f(x), loaded, model)
    with pytest.raises(ValueError, match="options that it was saved with"):
        torch_backend.explain(loaded, x, options={"precision": "int8"})
