"""`explain` of a method such as `generate`, and of a module that was compiled in place."""

import pytest
import torch
from torch import nn

from torch_backend import explain

pytestmark = pytest.mark.usefixtures("inference")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(x).relu()


class Translator(nn.Module):
    """As in transformers, `generate` calls the encoder by itself."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Block(), Block()

    def forward(self, state):
        return self.decoder(state) + state

    def generate(self, x):
        state = self.encoder(x)
        for _ in range(3):
            state = self(state)
        return state

    def score(self, x):
        return self.forward(x)


def x():
    return torch.randn(4, 64)


def test_a_method_of_the_wrapper_bypasses_it():
    compiled = torch.compile(Translator(), backend="restride")
    report = explain(compiled.generate, x())
    assert not report.kernels and "captured no graph" in str(report)
    assert "generate bypasses the compiled forward" in str(report) and "model.compile(" in str(report)


def test_a_method_of_a_plain_module_is_compiled_whole():
    report = explain(Translator().generate, x())
    (note,) = report.notes
    assert len(report.graphs) == 1 and "torch.compile(model).generate would bypass" in note


def compile_in_place(module):
    module.compile(backend="restride")


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="restride")


@pytest.mark.parametrize("compile_part", [compile_in_place, compile_forward])
def test_a_part_that_is_left_in_eager_is_named(compile_part):
    model = Translator()
    compile_part(model)
    report = explain(model.generate, x())
    assert len(report.graphs) == 1 and "No graph reads the weights of encoder." in str(report)
    compile_part(model.encoder)
    report = explain(model.generate, x())
    assert (len(report.graphs), report.notes) == (2, [])


def test_a_wrapped_child_is_a_compiled_part():
    model = Translator()
    model.encoder = torch.compile(model.encoder, backend="restride")
    assert "No graph reads the weights of decoder." in str(explain(model.generate, x()))


def test_a_direct_call_of_forward_is_named():
    model = Translator()
    compile_in_place(model)
    report = explain(model.score, x())
    assert not report.kernels and "score bypasses what was compiled" in report.notes[0]
    report = explain(model.forward, x())
    assert report.kernels and "model.forward bypasses model.compile()" in report.notes[0]
    assert not explain(Translator().forward, x()).notes


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo compiles it")
def test_torchs_own_module_compiled_in_place_is_named():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    compile_in_place(model)
    report = explain(model, x())
    assert not report.kernels and "torch's own Sequential.forward" in report.notes[0]
    assert explain(torch.compile(model, backend="restride"), x()).kernels


@pytest.mark.parametrize("method", ["__call__", "generate"])
def test_a_module_compiled_in_place_brings_its_settings(method):
    model = Translator()
    model.compile(backend="restride", dynamic=True, options={"precision": "int8"})
    report = explain(getattr(model, method), x())
    assert [layer.precision for layer in report.layers] == ["int8"]
    assert report.kernels[-1].outputs != ["float32[4, 64]"]
    assert explain(getattr(model, method), x(), dynamic=False).kernels[-1].outputs == ["float32[4, 64]"]


def test_explaining_again_and_again_leaves_the_users_limit():
    model, given = Translator(), x()
    expected = model.generate(given)
    compile_in_place(model)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        model.generate(given)
        assert all(explain(model.generate, given).kernels for _ in range(3))
        torch.testing.assert_close(model.generate(given[:3]), expected[:3])
