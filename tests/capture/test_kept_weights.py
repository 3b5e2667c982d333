"""`keep_float32` holds however Dynamo comes upon the named modules."""

import pytest
import torch
import torch.nn.functional as F
from narrow_support import MARKS, is_exact
from torch import nn, randn

from torch_backend._capture import capture

pytestmark = MARKS


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.fc, self.breaks = nn.Linear(64, 32), breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return self.fc(x)


class Model(nn.Module):
    """Its results tell which layers were exact."""

    def __init__(self, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(breaks) for _ in range(3))
        self.tail = nn.Sequential(nn.Identity(), nn.Linear(64, 32))
        self.heads = nn.ModuleDict({"never-called": nn.Linear(64, 32)})

    def forward(self, x):
        results, head = {}, self.heads["never-called"]
        for n, block in enumerate(self.blocks):
            results[f"blocks.{n}"] = block(x)
        return results | {"tail": self.tail(x), "head": F.linear(x, head.weight.contiguous(), head.bias)}


def settings(*names):
    return {"backend": "restride", "options": {"precision": "int8", "keep_float32": names}}


def exact_results(compiled, model):
    got = compiled(x := randn(3, 64))
    with torch.compiler.set_stance("force_eager"):
        return [name for name, expected in model(x).items() if is_exact(got[name], expected)]


def call(model, x):
    return model(x)


def in_place(model, **settings):
    model.compile(**settings)
    return model


def with_compiled_blocks(model, **settings):
    model.blocks = nn.ModuleList(torch.compile(block, **settings) for block in model.blocks)
    return torch.compile(model, **settings)


WAYS = {
    "module": torch.compile,
    "in place": in_place,
    "forward": lambda model, **settings: torch.compile(model.forward, **settings),
    "closure": lambda model, **settings: torch.compile(lambda x: model(x), **settings),
    "wrapped blocks": with_compiled_blocks,
}


@pytest.mark.parametrize("way", WAYS)
def test_names_are_those_of_named_modules(way):
    model = Model()
    compiled = WAYS[way](model, **settings("blocks.1.fc", "tail.1", "heads.never-called"))
    assert exact_results(compiled, model) == ["blocks.1", "tail", "head"]


def test_a_name_may_start_at_an_inner_module():
    model = Model()
    assert exact_results(torch.compile(model, **settings("fc")), model) == ["blocks.0", "blocks.1", "blocks.2"]


@pytest.mark.parametrize("name", ["blocks.0", "blocks.1"])
def test_blocks_that_share_code_after_a_graph_break_are_told_apart(name, monkeypatch):
    """The two forms of a block have one graph and one set of options, so the warm key must tell them apart too."""
    graphs, usual = [], capture.compile_graph
    monkeypatch.setattr(capture, "compile_graph", lambda *args: graphs.append(args) or usual(*args))
    counts = []
    for _ in range(2):  # The second model is made after all the compiling.
        model = Model(breaks=True)
        exact = exact_results(torch.compile(model, **settings(name)), model)
        assert [each for each in exact if "blocks" in each] == [name]
        counts.append(len(graphs))
    assert counts[0] == counts[1]


def test_a_function_that_is_compiled_ahead_of_time_keeps_them(tmp_path):
    model = Model()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(call, fullgraph=True, **settings("tail")).aot_compile(((model, randn(3, 64)), {}))
        compiled.save_compiled_function(tmp_path / "call")
        with open(tmp_path / "call", "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    assert exact_results(lambda x: loaded(model, x), model) == ["tail"]


def test_a_name_that_no_module_has_is_an_error():
    with pytest.raises(Exception, match="'keep_float32' names 'blocks.7.fc', but no module"):
        torch.compile(Model(), **settings("blocks.7.fc"))(randn(3, 64))
