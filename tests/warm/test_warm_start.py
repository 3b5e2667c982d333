import functools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import DEVICE
from torch.nn.functional import interpolate
from warm_programs import CHANGED, SAME, padded

from torch_backend._capture import capture
from torch_backend._capture.warm.torch_functions import torch_functions
from torch_backend.errors import Rejected

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the programs are the CPU's")
HERE = Path(__file__).parent


def python(folder, *words, **variables):
    """A process whose caches, ours and torch's, are in `folder`."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (HERE.parents[1], HERE.parent, HERE))),
        "RESTRIDE_CACHE_DIR": str(folder / "ours"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "torch"),
    }
    done = subprocess.run([sys.executable, *words], env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_two_processes(tmp_path):
    first, second = (json.loads(python(tmp_path, HERE / "warm_programs.py", run).stdout) for run in ("first", "second"))
    assert not (failed := [text for text in (*first.values(), *second.values()) if isinstance(text, str)]), failed[0]
    for name in SAME:
        assert first[name]["compiled"] and second[name]["read"], (name, second[name])
        assert second[name]["compiled"] == second[name]["traced"] == 0, (name, second[name])
    for name in CHANGED:
        assert second[name]["compiled"] and second[name]["read"] == (name == "backward_only_later"), name
    assert second["backward_only_later"]["traced"] == 0


def script(folder, text):
    start = """
        import sys, warnings, torch, torch.nn.functional as F
        warnings.filterwarnings("error", message="restride")
        second, folder = sys.argv[1] == "second", sys.argv[2]
        def fn(x):
            return F.pad(x.sin(), (1, 2)) * 3
        def check(compiled):
            x = torch.randn(5, 7, requires_grad=True)
            torch.testing.assert_close(compiled(x), fn(x))
            torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, fn)))
            assert ("torch_backend._compile" in sys.modules) != second
    """
    (path := folder / "program.py").write_text(textwrap.dedent(start) + textwrap.dedent(text))
    return path


def test_cache_artifacts_carry_a_graph_to_a_machine_with_no_compiler(tmp_path):
    path = script(
        tmp_path,
        """
        if second:
            assert torch.compiler.load_cache_artifacts(open(folder + "/artifacts", "rb").read())
        check(torch.compile(fn, backend="restride"))
        open(folder + "/artifacts", "wb").write(torch.compiler.save_cache_artifacts()[0])
        """,
    )
    python(tmp_path / "here", path, "first", tmp_path)
    python(tmp_path / "there", path, "second", tmp_path, PATH="")


def test_aot_compile(tmp_path):
    path = script(
        tmp_path,
        """
        torch._dynamo.config.enable_aot_compile = True
        if second:
            compiled = torch.compiler.load_compiled_function(open(folder + "/fn", "rb"))
        else:
            example = (torch.randn(5, 7, requires_grad=True),), {}
            compiled = torch.compile(fn, backend="restride", fullgraph=True).aot_compile(example)
            compiled.save_compiled_function(folder + "/fn")
        check(compiled)
        """,
    )
    python(tmp_path / "here", path, "first", tmp_path)
    python(tmp_path / "there", path, "second", tmp_path, PATH="")


def test_caching_precompile(tmp_path):
    path = script(
        tmp_path,
        """
        torch._dynamo.config.caching_precompile = True
        compiled = torch.compile(fn, backend="restride")
        with torch.compiler.set_stance("fail_on_recompile" if second else "default"):
            check(compiled)
        torch.compiler.save_cache_artifacts()  # Torch writes its entries only then.
        """,
    )
    python(tmp_path, path, "first", tmp_path)
    python(tmp_path, path, "second", tmp_path, PATH="")


def compiles(rows=5, **settings):
    torch._dynamo.reset()
    x = torch.randn(rows, 7)
    with mock.patch.object(capture, "compile_graph", wraps=capture.compile_graph) as compile_graph:
        torch.testing.assert_close(torch.compile(padded, backend="restride", **settings)(x), padded(x))
    return compile_graph.called


def test_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    assert compiles() and not compiles()
    (key,) = tmp_path.glob("*.graph")
    (entry := tmp_path / key.read_text()).write_bytes(entry.read_bytes()[:-9])
    assert compiles() and not compiles()


@pytest.mark.parametrize("name", ["compile", "load", "save"])
def test_a_wrapper_around_what_no_op_calls_keeps_the_cache(name, tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    assert compiles()
    usual = getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda *args, **kwargs: usual(*args, **kwargs))
    assert not compiles()


def test_a_function_under_one_of_torchs_contexts_is_not_torchs_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    layer, x, linear = torch.nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16), torch.nn.functional.linear
    for enabled, dtype in [(False, torch.float32), (True, torch.bfloat16)]:
        torch._dynamo.reset()
        monkeypatch.setattr(torch.nn.functional, "linear", torch.autocast("cpu", enabled=enabled)(linear))
        with torch.no_grad():
            assert torch.compile(lambda x: layer(x, x, x)[0], backend="restride")(x).dtype == dtype


def test_the_settings_of_one_of_torchs_wrappers_are_in_the_key(monkeypatch):
    def origins(**settings):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "relu", torch.vmap(torch.relu, **settings))
            return list(torch_functions())

    assert origins(in_dims=0) == origins(in_dims=0) != origins(in_dims=1)


def test_a_functions_defaults_are_in_the_key(monkeypatch):
    usual = list(torch_functions())
    monkeypatch.setattr(torch.nn.functional.normalize, "__defaults__", (1.0, 1, 1e-12, None))
    assert list(torch_functions()) != usual


def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


STAND_INS = {
    "scripted": lambda: torch.jit.script(twice),
    "traced": lambda: torch.jit.trace(twice, torch.ones(2)),
    "custom op": lambda: torch.library.custom_op("warm_start::twice", twice, mutates_args=()),
    "partial method": lambda: functools.partialmethod(torch.Tensor.mul, 2),
    "class": lambda: type("Twice", (), {"__new__": lambda _, x: x * 2}),
    "bound method": lambda: torch.tensor(2.0).mul,
    "module": torch.nn.PReLU,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", STAND_INS.values(), ids=STAND_INS)
def test_an_object_in_a_functions_place_has_no_key(make, monkeypatch):
    monkeypatch.setattr(torch, "relu", make())
    with pytest.raises(Rejected, match="torch.relu is not torch's own"):
        list(torch_functions())


def test_a_jagged_tensor_made_in_the_graph(tmp_path, monkeypatch):
    def fn(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values * 2, offsets).sin().values()

    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    for offsets in ([0, 1, 3], [0, 2, 3]):
        torch._dynamo.reset()
        args = torch.randn(3, 4), torch.tensor(offsets)
        torch.testing.assert_close(torch.compile(fn, backend="restride")(*args), fn(*args))


def test_a_graph_that_met_toy_sizes_is_compiled_again_for_real_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", os.path.basename(os.environ.get("CXX", "g++")))  # It is in the key, and found by PATH.
    assert [compiles(rows, dynamic=True) for rows in (5, 16, 4000, 3000, 4)] == [True, False, True, False, False]
    monkeypatch.setenv("PATH", "")  # With no compiler, kernels for other sizes are better than eager.
    assert not compiles(200, dynamic=True)


def test_a_graph_whose_fast_variant_would_not_serve_is_compiled_again(tmp_path, monkeypatch):
    def compiles_for(side):
        torch._dynamo.reset()
        resize = torch.compile(lambda x, like: interpolate(x, like.shape), backend="restride", dynamic=True)
        with mock.patch.object(capture, "compile_graph", wraps=capture.compile_graph) as compile_graph:
            resize(torch.randn(1, 2, 20, 21), torch.randn(side, side + 2))
        return compile_graph.called

    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    assert [compiles_for(side) for side in (40, 40, 50, 51)] == [True, False, True, False]


def test_what_needs_the_stages_skips_the_cache():
    assert compiles() and not compiles()
    assert compiles(options={"verify": True}) and compiles(options={"verify": True})
    with torch.compiler.config.patch(force_disable_caches=True):
        assert compiles()


def test_cuda_kernels_are_stored_too(monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", "cuda-emulator")
    assert compiles() and not compiles()
