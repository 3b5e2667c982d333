"""`python -m torch_backend library`."""

import copy
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from c_library import BAD_ARGUMENT, BAD_FILE, BAD_INPUT, BAD_PROCESSOR, BAD_VALUE, Library, LibraryError
from shipping import MARKS, module
from support import assert_values
from torch import nn, randn
from torch.export import Dim

import torch_backend
from torch_backend.__main__ import main
from torch_backend._standalone.make_library import _name_from
from torch_backend._standalone.numbers import expression
from torch_backend._target import cpu_target_names, family_of_targets

pytestmark = [*MARKS, pytest.mark.usefixtures("inference", "only_on_the_cpu")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "shipping" / "classify.c"


def library_of(folder, model, args, shapes=None, outputs=1, flags=(), **settings):
    torch_backend.save(model, args, folder / "model", shapes, targets=[], **settings)
    return Library(folder, outputs, *flags)


def refuses(call, status, message):
    with pytest.raises(LibraryError) as caught:
        call()
    assert caught.value.args[0] == status and re.search(message, caught.value.args[1]), caught.value


def test_the_c_example_needs_neither_python_nor_torch(tmp_path):
    layers = (
        nn.Conv2d(3, 32, 3),
        nn.BatchNorm2d(32),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 50),
    )
    model, images = nn.Sequential(*layers).eval(), randn(6, 3, 1, 1) * 9 + randn(6, 3, 12, 10)
    torch_backend.save(model, images[:1], tmp_path / "classifier.restride")
    assert main(["library", str(tmp_path / "classifier.restride"), str(tmp_path)]) == 0
    flags = "-std=c99", "-Wall", "-Werror", f"-I{tmp_path}", f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path}"
    subprocess.run(["cc", EXAMPLE, *flags, "-lclassifier", "-o", tmp_path / "classify"], check=True)
    command = [tmp_path / "classify", tmp_path / "classifier.weights", "12", "10"]
    printed = subprocess.check_output(command, input=images.numpy().tobytes(), env={})
    assert [*map(int, printed.split())] == model(images).argmax(1).tolist() and len({*printed.split()}) > 1
    assert not re.search(
        "torch|python|stdc", subprocess.check_output(["ldd", "libclassifier.so"], cwd=tmp_path, text=True)
    )
    assert len(EXAMPLE.read_text().splitlines()) < 100


def test_sizes_targets_threads_and_errors(tmp_path, monkeypatch):
    def forward(self, ids, x, count):
        y = self.layer(self.table(ids) + x.abs().log1p().sum(0))
        return {"y*/": y.t() * count, "rows": ids.shape[0] // 2, "none": None, "x": x}

    model, rows = module(forward, table=nn.Embedding(50, 64), layer=nn.Linear(64, 96)), Dim("rows", min=1, max=900)
    example, shapes = (torch.arange(30), randn(2, 30, 64), 3), ({0: rows}, {1: rows}, None)
    library = library_of(tmp_path, model, example, shapes, 3, ("--targets", *family_of_targets()))
    assert "result['y* /']: float32[96, s" in (library.folder / "model.h").read_text()

    def check(loaded, size):
        ids, x = torch.randint(50, (size,)), randn(64, size, 2).permute(2, 1, 0)
        with torch.no_grad():
            expected = model(ids, x, 3)
        assert_values(loaded(ids, x), (expected["y*/"], torch.tensor(expected["rows"]), x))

    assert library.load().target == cpu_target_names()[-1]
    for threads, name in enumerate(cpu_target_names(), 1):
        monkeypatch.setenv("RESTRIDE_TARGET", name)
        loaded = library.load(threads)
        assert loaded.target == name
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, [loaded] * 8, (1, 2, 900, 17) * 2))

    ids, x = example[:2]
    refuses(lambda: loaded(ids + 40, x), BAD_VALUE, "index out of range in self: 5. in an embedding of 50 rows")
    refuses(lambda: loaded(ids[:0], x[:, :0]), BAD_INPUT, "dimension 0 of ids is 0, but .* for at least 1")
    refuses(lambda: loaded(ids, x[:, :7]), BAD_INPUT, "dimension 1 of x is 7, but the model was saved for 30")
    refuses(lambda: loaded(ids, x.double()), BAD_INPUT, "x must have the type float32")
    refuses(lambda: loaded(ids, x[0]), BAD_INPUT, "x has 2 dimensions")
    refuses(lambda: loaded(ids), BAD_ARGUMENT, "2 inputs and 3 outputs")
    refuses(lambda: library.load(weights="missing"), BAD_FILE, "No such file")
    whole = (library.folder / "model.weights").read_bytes()
    for data in (whole[:200], b"flip" + whole[4:]):
        (library.folder / "other").write_bytes(data)
        refuses(lambda: library.load(weights="other"), BAD_FILE, "truncated or damaged")
    monkeypatch.setenv("RESTRIDE_TARGET", "sse9")
    refuses(library.load, BAD_PROCESSOR, "sse9")


def test_state_and_changed_inputs(tmp_path):
    def forward(self, x):
        self.total.add_(x.mul_(2))
        self.last, self.before = x + self.before, self.last
        return self.total + self.last

    model = module(forward, total=torch.zeros(3, 40), last=randn(3, 40), before=randn(3, 40))
    first, unused = library_of(tmp_path, model, randn(3, 40)).load(), copy.deepcopy(model)

    def agree(loaded, eager):
        for _ in range(3):
            ours = randn(40, 3).t()
            theirs = ours.clone()
            assert_values((loaded(ours), ours), (eager(theirs), theirs))

    agree(first, model)
    fork, fresh = first.fork(), first.fresh()
    agree(fork, copy.deepcopy(model))
    agree(first, model)
    del first, fork
    agree(fresh, unused)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fresh, torch.ones(200, 3, 40)))
    for x in torch.ones(200, 3, 40):
        unused(x)
    agree(fresh, unused)


def test_a_narrow_model_with_a_long_cache(tmp_path):
    def forward(self, x):
        places = self.length + torch.arange(x.shape[0])
        self.cache.index_copy_(2, places, self.layer(x)[None, None])
        self.length.add_(x.shape[0])
        return F.scaled_dot_product_attention(
            x[None, None], self.cache, self.cache, torch.arange(600) <= places[:, None]
        )

    model = module(forward, layer=nn.Linear(64, 64), cache=torch.zeros(1, 1, 600, 64), length=torch.tensor(0))
    shapes = ({0: Dim("new", min=1, max=100)},)
    native = library_of(tmp_path, model, randn(20, 64), shapes, options={"precision": "int8"}).load()
    loaded = torch_backend.load(tmp_path / "model")
    for x in (randn(n, 64) for n in (30, 1, 1, 5)):
        assert_values(native(x), loaded(x))


def test_sizes_from_floats_ints_and_data(tmp_path):
    def fn(x, count, length):
        torch._check((n := length.item()) >= 0)
        return F.interpolate(x, scale_factor=1.3) * count, torch.arange(n) * 2

    shapes = {2: Dim("width", min=4, max=99)}, Dim.DYNAMIC, None
    loaded = library_of(tmp_path, fn, (randn(1, 2, 10), 5, torch.tensor(4)), shapes, 2).load()
    for args in ((randn(1, 2, 7), 3, torch.tensor(0)), (randn(1, 2, 50), 9, torch.tensor(11))):
        assert_values(loaded(*args), fn(*args))
    refuses(lambda: loaded(randn(1, 2, 7), 3, torch.tensor(-1)), BAD_VALUE, ">= 0")


def test_a_model_that_needs_torch_is_refused_with_the_ops_named(tmp_path, capsys):
    torch_backend.save(lambda x: torch.linalg.matrix_exp(x).nonzero(), randn(3, 3), tmp_path / "model", targets=[])
    assert main(["library", str(tmp_path / "model"), str(tmp_path / "lib")]) == 1
    assert "needs torch for aten.linalg_matrix_exp.default, aten.nonzero.default" in capsys.readouterr().err
    assert not [*tmp_path.glob("lib/*")]
    assert main(["library", str(tmp_path / "model"), str(tmp_path / "lib"), "--name", "a;b"]) == 1
    assert "cannot start the library's C names" in capsys.readouterr().err


def test_a_size_of_one_has_its_own_errors(tmp_path):
    rows = {0: Dim("rows", min=1)}
    loaded = library_of(tmp_path, lambda x, y: x.add_(y) * 2, (randn(3), randn(3)), (rows, rows)).load()
    for x in (randn(1), randn(4)):
        refuses(lambda x=x: loaded(x, x), BAD_INPUT, "the model changes x, which overlaps y")


def test_any_file_name_gives_a_name_for_c():
    stems = "my net (v2)", "3d-unet", "模型", "m"
    assert [*map(_name_from, stems)] == ["my_net_v2", "model_3d_unet", "model", "model_m"]


def test_pythons_division_stays_pythons():
    assert expression("max(2, s0 % 3) // 2") == "python::floordiv(python::max(2ll, python::mod(v_s0, 3ll)), 2ll)"
