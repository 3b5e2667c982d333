import collections
import copy
import dataclasses
import os
import subprocess
import sys
import warnings
import zipfile

import format_1
import format_2
import pytest
import torch
import torch.nn.functional as F
from shipping import MARKS, kernels_of, without_kernels
from support import assert_values, layout, tensors_in
from torch import nn, randn
from torch.export import Dim

import torch_backend
from torch_backend._runtime import identity
from torch_backend._saved import archive, variant_cache
from torch_backend._target import cpu_target_names, family_of_targets
from torch_backend.errors import FallbackError, ModelFileError, RestrideError

pytestmark = MARKS


def small():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 32)).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "small"
    torch_backend.save(small(), (randn(2, 3, 8, 8),), path, dynamic_shapes=({0: Dim("batch", max=9)},))
    return path


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.fixture
def round_trip(tmp_path, no_compiler):
    """Saves with `strict`. Without a compiler, any input that the file has no kernels for would warn."""

    def trip(model, args, strict=True, **settings):
        torch_backend.save(model, args, tmp_path / "model", options={"strict": strict}, **settings)
        no_compiler()
        return torch_backend.load(tmp_path / "model")

    return trip


def agrees(loaded, model, *args, **kwargs):
    with torch.no_grad():
        got, expected = loaded(*args, **kwargs), model(*args, **kwargs)
    assert_values(got, expected)
    assert [*map(layout, tensors_in(got))] == [*map(layout, tensors_in(expected))]


def test_another_process_needs_no_compiler_tracing_or_source(saved, tmp_path):
    calls = [(x, small()(x).detach()) for x in (randn(n, 3, 8, 8) for n in (1, 2, 9))]
    torch.save(calls, tmp_path / "calls")
    code = """if True:
        import sys, torch, torch_backend, warnings
        warnings.filterwarnings("error", message="restride")
        model = torch_backend.load(sys.argv[1])
        results = [(model(x), y) for x, y in torch.load(sys.argv[2])]
        assert not {"torch._dynamo", "sympy", "torch_backend._compile"} & set(sys.modules)
        for got, expected in results:
            torch.testing.assert_close(got, expected)
    """
    environment = os.environ | {"PATH": "", "RESTRIDE_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", code, saved, tmp_path / "calls"], env=environment, check=True)


def test_format_1_opens():
    loaded, model = torch_backend.load(format_1.PATH), format_1.Model()
    assert not any(name.startswith("builds") for name in zipfile.ZipFile(format_1.PATH).namelist())
    for batch in (1, 3, 16):
        agrees(loaded, model, randn(batch, 3, 4, 5), scale=3)
    assert kernels_of(lambda: loaded(randn(2, 3, 4, 5), scale=3))


@pytest.mark.parametrize("in_eager", [False, True])
def test_format_2_opens(tmp_path, monkeypatch, in_eager):
    if in_eager:
        without_kernels(monkeypatch, tmp_path)
        monkeypatch.setattr(identity, "_KERNEL_INTERFACE", -2)  # The file has -1.
    loaded, model = torch_backend.load(format_2.PATH), format_2.Model()
    manifest = loaded._file.manifest
    assert manifest["format"] == 2 and manifest["packed"] and manifest["zeros"]
    assert variant_cache.best_target(manifest) is None
    for batch in (2, 3, 16):
        agrees(loaded, model, randn(batch, 18, 7, 10))
    agrees(loaded.fresh(), format_2.Model(), randn(2, 18, 7, 10))
    assert bool(kernels_of(lambda: loaded(randn(2, 18, 7, 10)))) != in_eager


def test_another_restride_builds_again_and_caches_that(saved, monkeypatch, no_compiler):
    monkeypatch.setattr(identity, "_KERNEL_INTERFACE", -1)
    monkeypatch.setattr(variant_cache, "link", lambda x, link=variant_cache.link, **k: links.append(x) or link(x, **k))
    links, x = [], randn(3, 3, 8, 8)
    agrees(torch_backend.load(saved), small(), x)
    assert len([*variant_cache.Cache().folder.glob("*.graph")]) == 1
    monkeypatch.setenv("PATH", "")
    agrees(torch_backend.load(saved), small(), x)
    assert len(links) == 2


def test_with_no_kernels_and_no_compiler_it_runs_in_eager_with_one_warning(saved, monkeypatch, no_compiler):
    monkeypatch.setattr(identity, "_KERNEL_INTERFACE", -1)
    no_compiler()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        loaded = torch_backend.load(saved)
        for batch in (1, 2, 3):
            agrees(loaded, small(), randn(batch, 3, 8, 8))
    (message,) = [str(each.message) for each in seen if "restride:" in str(each.message)]
    assert "running in eager" in message and "no-such-compiler" in message


def test_one_file_serves_several_instruction_sets(round_trip, tmp_path, monkeypatch):
    model, x = nn.Linear(20, 48), randn(30, 20)
    round_trip(model, x, targets=family_of_targets())
    for name in cpu_target_names():
        monkeypatch.setenv("RESTRIDE_TARGET", name)
        with archive.reading(tmp_path / "model") as reader:
            assert variant_cache.best_target(reader.manifest) == name
        agrees(torch_backend.load(tmp_path / "model"), model, x)
    with pytest.raises(ValueError, match="cannot build for the target 'sse9'"):
        round_trip(model, x, targets=["sse9"])


def test_sizes_of_one_take_the_models_own_branch(round_trip):
    def fn(x, y):
        return (x.cumsum(1) if x.shape[1] > 1 else -x).squeeze(0), y[1::2] * 2

    rows, columns = Dim("rows"), Dim("columns")
    loaded = round_trip(fn, (randn(3, 4), randn(7)), dynamic_shapes=({0: rows, 1: columns}, {0: 2 * rows + 1}))
    for shape in ((1, 1), (1, 5), (6, 1), (2, 2)):
        agrees(loaded, fn, randn(shape), randn(2 * shape[0] + 1))
    with pytest.raises(RestrideError, match=r"dimension 0 of y is 6, but .* for 7 \(dimension 0 of x is 3\)"):
        loaded(randn(3, 4), randn(6))


def test_layout_ops_stay_whole_and_fuse(round_trip):
    def fn(x):
        y = F.interpolate(F.pad(x, (1, 2, 0, 1), mode="circular"), scale_factor=1.5, mode="bilinear")
        return F.group_norm(F.interpolate(y, size=(7, 9)).roll(2, 3), 2).half()

    x = randn(2, 4, 6, 5).contiguous(memory_format=torch.channels_last)
    loaded = round_trip(fn, x)
    agrees(loaded, fn, x)
    assert_values(loaded(x.contiguous()), fn(x))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    missing: None
    value: torch.Tensor


torch.export.register_dataclass(Result, serialized_type_name="tests.Result")


def test_nested_arguments_and_results(round_trip):
    def fn(parts, count, flag=False, *, named):
        y = parts["a"][0] * count + parts["b"] - named.second
        return Result(None, y), Pair(y.max(0), 7), [None, {"k\n'": named.first[:1]}]

    x, named = randn(3), Pair(randn(3), randn(3))
    shapes = {"parts": {"a": [{0: (n := Dim("n"))}], "b": {0: n}}, "count": Dim.DYNAMIC, "named": Pair(None, {0: n})}
    loaded = round_trip(fn, ({"a": [x], "b": x}, 5), example_kwargs={"named": named}, dynamic_shapes=shapes)
    for size in (1, 4):
        parts, named = {"b": randn(size), "a": [randn(size)]}, Pair(randn(3), randn(size))
        (result, pair, rest), expected = loaded(named=named, count=9, parts=parts), fn(parts, 9, named=named)
        assert result.missing is None and result[1] is result["value"] and pair.second == 7
        got = result.value, pair.first.indices, rest
        assert_values(got, (expected[0].value, expected[1].first.indices, expected[2]))
    with pytest.raises(RestrideError, match=r"the arguments are \(parts\['a'\]\[0\], count"):
        loaded({"a": [x]}, 5, named=named)


def test_state_tied_weights_and_changed_inputs(round_trip, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.norm = nn.Linear(300, 300), nn.Linear(300, 300), nn.BatchNorm1d(300)
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.second(self.norm(self.first(x.mul_(2)))) + self.norm.running_mean

    model = Model()
    before = copy.deepcopy(model.state_dict())
    loaded = round_trip(model, randn(4, 300))
    assert_values(dict(model.state_dict()), dict(before))
    assert os.path.getsize(tmp_path / "model") < 1.9 * model.first.weight.nbytes
    for ours in (randn(4, 300), randn(300, 4).t()):
        theirs = ours.clone()
        assert_values((loaded(ours), ours), (model(theirs).detach(), theirs), 1e-3)
        assert ours._version


def test_control_flow_autocast_and_sizes_that_depend_on_data(round_trip):
    def fn(x):
        with torch.autocast("cpu"):
            y = x @ x
        return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * 2, (y,)), x[x > 0] * 2

    loaded = round_trip(fn, randn(4, 4), strict=False)
    for x in (randn(4, 4).abs(), randn(4, 4) - 1):
        agrees(loaded, fn, x)


def test_custom_ops_are_called_by_name(round_trip, tmp_path, monkeypatch):
    with torch.library._scoped_library("saved", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        with pytest.raises(FallbackError, match="saved.twice"):
            round_trip(lambda x: torch.ops.saved.twice(x) + 1, randn(3))
        loaded = round_trip(lambda x: torch.ops.saved.twice(x) + 1, randn(3), strict=False)
        assert loaded(torch.ones(3)).tolist() == [3] * 3
    with pytest.raises(RestrideError, match="calls the custom op saved.twice.default"):
        torch_backend.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((randn(10, 3, 8, 8),), "dimension 0 of input is 10, but the model was saved for at most 9"),
        ((randn(2, 3, 8, 9),), "dimension 3 of input is 9, but the model was saved for 8"),
        ((randn(3, 8, 8),), "4 dimensions"),
        ((randn(2, 3, 8, 8).double(),), "has the dtype torch.float64"),
        ((randn(2, 3, 8, 8, device="meta"),), "is on meta"),
        ((randn(2, 3, 8, 8).to_sparse(),), "dense"),
        ((randn(2, 3, 8, 8).requires_grad_(),), "gives no gradients"),
        ((randn(2, 3, 8, 8).numpy(),), "cannot take a ndarray"),
        ((3,), "input is 3, but the model was saved for a tensor"),
        ((), r"saved for \(input\)"),
        ((randn(2, 3, 8, 8), 1), "too many arguments"),
    ],
)
def test_other_inputs_are_refused(saved, args, message):
    with pytest.raises(RestrideError, match=message):
        torch_backend.load(saved)(*args)


def test_other_files_are_refused(saved, tmp_path, monkeypatch):
    whole, path = saved.read_bytes(), tmp_path / "file"
    at = whole.index(small()[-1].weight.detach().numpy().tobytes())
    torch.save(small().state_dict(), path)
    for data, message in [
        *((data, "is not a model from") for data in (path.read_bytes(), b"", b"text")),
        *((whole[:length], "truncated or damaged") for length in (100, len(whole) // 2, -1)),
        (whole[:at] + b"flip" + whole[at + 4 :], "truncated or damaged"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ModelFileError, match=message):
            torch_backend.load(path)
    with path.open("wb") as file:
        archive.write(file, {"format": archive.FORMAT + 1}, {})
    with pytest.raises(ModelFileError, match="newer"):
        torch_backend.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    (path := tmp_path / "model").write_text("old")

    def write(file, *_):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(archive, "write", write)
    with pytest.raises(OSError, match="disk full"):
        torch_backend.save(nn.ReLU(), randn(3), path, targets=[])
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


def test_an_expanded_weight_is_packed(round_trip):
    model, x = nn.Conv2d(3, 16, 3).eval(), randn(2, 3, 20, 20)
    model.weight = nn.Parameter(randn(16, 1, 3, 3).expand(-1, 3, -1, -1))
    agrees(round_trip(model, (x,)), model, x)
