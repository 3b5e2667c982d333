"""`save` with `precision`: the file holds narrow weights, and every way of running it gives the same."""

import json
import math
import zipfile

import pytest
import torch
import torch.nn.functional as F
from narrow_support import ERROR, error, is_exact
from shipping import MARKS, module, shipped, without_kernels
from torch import nn, randn
from torch.export import Dim

import torch_backend
from torch_backend._runtime import identity
from torch_backend._saved import variant_cache
from torch_backend._target import can_run, family_of_targets

pytestmark = [*MARKS, pytest.mark.usefixtures("only_on_the_cpu", "inference")]


def manifest_of(folder):
    return json.loads(zipfile.ZipFile(folder / "model").read("restride.json"))


def large_weights(folder):
    """The types of those with a thousand elements, by name."""
    weights = [x for x in manifest_of(folder)["weights"] if not x["name"].endswith(".prepared")]
    return {x["name"]: x["dtype"] for x in weights if math.prod(x["shape"]) >= 1000}


def runs_in_eager(loaded, x):
    """A kernel's name in the profile ends with its tactic."""
    with torch.profiler.profile() as profile:
        loaded(x)
    return any(event.name == "restride::narrow_product" for event in profile.events())


def classifier():
    convolution = nn.Conv2d(16, 32, (3, 5), padding="same"), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*convolution, nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 32)).eval()


@pytest.mark.parametrize(
    "precision, types", [("int4", ["int8", "uint8", "int8"]), ("bfloat16", ["bfloat16", "bfloat16", "bfloat16"])]
)
def test_a_file_holds_each_narrow_weight_once(precision, types, tmp_path, monkeypatch):
    model, inputs = classifier(), [randn(n, 16, 2, 2) for n in ((3, 1, 0) if precision == "int4" else (3,))]
    shapes = ({0: Dim("batch", max=9)},) if len(inputs) > 1 else None
    loaded = shipped(tmp_path, model, inputs[0], shapes, options={"precision": precision, "strict": True})
    assert large_weights(tmp_path) == {f"{n}.weight.narrow": dtype for n, dtype in zip((0, 4, 6), types)}
    stored = sum(x.file_size for x in zipfile.ZipFile(tmp_path / "model").infolist() if "weights/" in x.filename)
    assert stored < sum(x.nbytes for x in model.parameters()) * (0.3 if precision == "int4" else 0.55)
    assert manifest_of(tmp_path)["format"] == 2
    assert all("restride.narrow_product.default" in graph["ops"] for graph in manifest_of(tmp_path)["graphs"])

    results = [loaded(x) for x in inputs]
    assert [y.shape for y in results] == [model(x).shape for x in inputs]
    assert 1e-4 < error(results[0], model(inputs[0])) < ERROR[precision] and not runs_in_eager(loaded, inputs[0])

    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "rebuilt"))
    monkeypatch.setattr(identity, "_KERNEL_INTERFACE", -1)
    rebuilt = torch_backend.load(tmp_path / "model")
    assert error(rebuilt(inputs[0]), results[0]) < 1e-3 and not runs_in_eager(rebuilt, inputs[0])
    without_kernels(monkeypatch, tmp_path)
    in_eager = torch_backend.load(tmp_path / "model")
    torch.testing.assert_close([in_eager(x) for x in inputs], results, atol=2e-3, rtol=0)
    assert runs_in_eager(in_eager, inputs[0])


def test_weights_stay_in_float32_if_they_are_named_changed_or_read_by_other_ops(tmp_path):
    def forward(self, tokens):
        x = self.table(tokens)
        edited = self.plain * 2
        edited[0].add_(x[0, :32])
        exact = self.kept(x), x @ self.changed, x @ self.assigned, x @ edited
        self.changed.neg_()
        self.assigned = self.assigned * 2
        before = self.twin(x)
        return exact, (F.linear(x, self.table.weight), before, self.shared(x.mul_(-3)))

    linears = {name: nn.Linear(64, 32) for name in ("kept", "shared", "twin")}
    linears["twin"].weight = linears["shared"].weight
    buffers = {name: randn(64, 32) for name in ("plain", "changed", "assigned")}
    model, tokens = module(forward, table=nn.Embedding(48, 64), **linears, **buffers), torch.tensor([3, 1, 4])
    loaded = shipped(tmp_path, model, tokens, options={"precision": "int8", "keep_float32": ["kept"]})
    types = large_weights(tmp_path)
    assert [*types.values()].count("int8") == 2
    assert {name for name in types if types[name] == "float32"} == {"table.weight", "kept.weight", *buffers}
    for _ in range(2):
        (exact, narrow), expected = loaded(tokens), model(tokens)
        assert all(map(is_exact, exact, expected[0]))
        assert all(1e-4 < error(*pair) < ERROR["int8"] for pair in zip(narrow, expected[1]))


def test_it_says_when_it_leaves_layers_alone(tmp_path):
    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layer(x)

    nested = module(forward, layer=nn.Linear(64, 32))
    for model, text in ((nested, "inside autocast"), (nn.Linear(64, 2), "no layer to narrow")):
        with pytest.warns(UserWarning, match=text):
            torch_backend.save(model, randn(3, 64), tmp_path / "model", targets=[], options={"precision": "int8"})


@pytest.mark.skipif("avx512" not in family_of_targets(), reason="these are extensions of x86")
def test_an_instruction_set_brings_the_extensions_that_its_kernels_use(tmp_path, monkeypatch):
    model, x = nn.Linear(64, 32), randn(20, 64)
    torch_backend.save(model, x, tmp_path / "model", targets=["avx512", "generic"], options={"precision": "int8"})
    manifest = manifest_of(tmp_path)
    assert manifest["targets"] == ["avx512", "generic", "avx512+vnni"]
    for name in filter(can_run, manifest["targets"]):
        monkeypatch.setenv("RESTRIDE_TARGET", name)
        assert variant_cache.best_target(manifest) == name
        assert 1e-4 < error(torch_backend.load(tmp_path / "model")(x), model(x)) < ERROR["int8"]
