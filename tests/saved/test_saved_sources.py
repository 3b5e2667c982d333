"""`save` takes whatever torch.export takes, and a program that it has made."""

import collections
import copy
import dataclasses
import io
import types

import pytest
import torch
import torch.nn.functional as F
from shipping import MARKS, graphs_in, kernels_of, module, plays_alike, shipped, without_kernels
from support import assert_values
from torch import nn, randn
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import torch_backend
from torch_backend.errors import RestrideError

pytestmark = [*MARKS, pytest.mark.usefixtures("inference")]
STRICT = {"strict": True}


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


def llama(hf):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)).eval()


def tokens(count):
    return torch.randint(64, (1, count))


@pytest.mark.parametrize("form", ["as exported", "functional", "from a file"])
def test_an_exported_program(tmp_path, form):
    def forward(self, x, *, scale):
        self.total.add_(x.sum(0))
        return {"y": self.layer(x) * scale + self.total}

    model, x = module(forward, layer=nn.Linear(4, 4), total=torch.zeros(4)), randn(3, 4)
    rows = Dim("rows", min=1, max=9)
    program = torch.export.export(model, (x,), {"scale": -x}, dynamic_shapes={"x": {0: rows}, "scale": {0: rows}})
    if form == "functional":
        program = program.run_decompositions()
    elif form == "from a file":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    torch_backend.save(program, tmp_path / "model", options=STRICT)
    loaded = torch_backend.load(tmp_path / "model")
    plays_alike(lambda f: [f(randn(n, 4), scale=randn(n, 4)) for n in (1, 9, 2)], loaded, model)
    assert kernels_of(lambda: loaded(x, scale=x))
    with pytest.raises(RestrideError, match="at most 9"):
        loaded(randn(10, 4), scale=randn(10, 4))


def test_an_exported_program_takes_its_keywords_only_by_name(tmp_path):
    model, (x, a, b) = module(lambda self, x, a, b: x * a - b), randn(3, 4)
    program = torch.export.export(model, (x,), {"b": b, "a": a})
    with pytest.raises(RestrideError, match="the example does not fit the ExportedProgram"):
        torch_backend.save(program, x, tmp_path / "model")
    torch_backend.save(program, tmp_path / "model")
    loaded = torch_backend.load(tmp_path / "model")
    assert_values(loaded(x, a=a, b=b), model(x, a, b))
    with pytest.raises(RestrideError, match="too many arguments"):
        loaded(x, a, b)


def test_an_exported_program_keeps_its_guards(tmp_path):
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 else -x)
    program = torch.export.export(model, (randn(5),), dynamic_shapes=({0: Dim.AUTO},))
    torch_backend.save(program, randn(7), tmp_path / "model")
    loaded = torch_backend.load(tmp_path / "model")
    plays_alike(lambda f: [f(randn(n)) for n in (1, 3)], loaded, model)
    with pytest.raises(RestrideError, match="do not fit"):
        loaded(randn(4))


@pytest.mark.parametrize("config", ["Int8DynamicActivationInt8WeightConfig", "IntxWeightOnlyConfig"])
def test_torchaos_weights_leave_no_trace_of_torchao(tmp_path, config):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32))
    quantization.quantize_(model, getattr(quantization, config)())
    loaded = shipped(tmp_path, model, randn(20, 64), ({0: Dim("rows", min=1)},), options=STRICT)
    for x in (randn(1, 64), randn(7, 64)):
        assert_values(loaded(x), model(x), 2e-3)
    assert b"torchao" not in (tmp_path / "model").read_bytes()


class Scaled(torch.Tensor):
    """A subclass that works below autograd, so that export records the ops on it as they are."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, strides=codes.stride(), dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, _, args, kwargs=None):
        if op.is_view:
            return Scaled(op(args[0].codes, *args[1:]), args[0].scale)
        return op(*tree_map_only(Scaled, lambda x: x.codes * x.scale, args), **(kwargs or {}))


def test_any_traceable_subclass(tmp_path):
    weight = Scaled(torch.randint(-9, 9, (8, 16), dtype=torch.int8), torch.tensor(0.25))
    model = module(lambda self, x: F.linear(x, self.weight[2:]), weight=weight)
    loaded = shipped(tmp_path, model, randn(3, 16), options=STRICT)
    plays_alike(lambda f: f(randn(3, 16)), loaded, model)


class Batch(collections.UserDict):
    """As a tokenizer's output is."""

    def doubled(self):
        return self["x"] * 2


def test_any_mapping(tmp_path):
    def forward(self, batch, others):
        batch["seen"] = batch.doubled() + others[0]["y"]
        return Batch(mean=batch["seen"].mean())

    model, size = module(forward), {0: Dim("n", min=2)}
    example = Batch(x=randn(3)), [types.MappingProxyType({"y": randn(3)})]
    loaded = shipped(tmp_path, model, example, ({"x": size}, [{"y": size}]), options=STRICT)
    assert [*example[0]] == ["x"] and not model._forward_pre_hooks

    def play(f):
        batch = Batch(x=randn(5))
        return f(batch, [{"y": randn(5)}])["mean"], dict(batch)

    plays_alike(play, loaded, model)


@dataclasses.dataclass
class Running:
    total: torch.Tensor
    weights: list


torch.export.register_dataclass(Running, serialized_type_name="tests.Running")


def test_an_object_of_a_registered_class_changes_in_place(tmp_path):
    def forward(self, x, state):
        state.total = state.total + x * state.weights[0]
        return state

    def play(f):
        state = Running(torch.zeros(3), weights := [randn(3)])
        assert f(randn(3), state) is state and f(randn(3), state) is state and state.weights is weights
        return state.total

    model = module(forward)
    plays_alike(play, shipped(tmp_path, model, (randn(3), Running(randn(3), [randn(3)]))), model)


def test_a_growing_cache_from_empty_through_a_prompt_to_single_tokens(tmp_path, hf, monkeypatch):
    pytest.importorskip("transformers.integrations.executorch").register_dynamic_cache_export_support()

    def forward(self, ids, cache):
        """A decoder's use of its cache, and no more, since there are six graphs to trace."""
        places = torch.arange(ids.shape[1]) + cache.get_seq_length()
        x = self.table(ids[None]) + self.table(places)
        keys, values = cache.update(x, -x, 0)
        return F.scaled_dot_product_attention(x, keys, values, torch.arange(keys.shape[2]) <= places[:, None]), cache

    model, cache, past = module(forward, table=nn.Embedding(64, 8)), hf.DynamicCache(), [[{2: Dim.AUTO}]] * 2
    model(tokens(4), cache)
    loaded = shipped(tmp_path, model, (tokens(3), cache), ({1: Dim("new", min=1, max=64)}, past), options=STRICT)
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")

    def play(f, new=hf.DynamicCache):
        results = []
        for counts in ((5, 1, 1, 3), (1, 1)):
            cache = new()
            results += [f(tokens(count), cache)[0] for count in counts]
        return results

    plays_alike(play, loaded, model)
    plays_alike(lambda f: play(f, dict if f is loaded else hf.DynamicCache), loaded, model)


def test_a_llama_grows_its_cache_and_returns_it(tmp_path, hf, monkeypatch):
    pytest.importorskip("transformers.integrations.executorch").register_dynamic_cache_export_support()
    model, cache, ids = llama(hf), hf.DynamicCache(), tokens(1)
    model(tokens(4), cache=cache)
    without_kernels(monkeypatch, tmp_path)
    loaded = shipped(tmp_path, model, ids, example_kwargs={"cache": cache}, targets=[], options=STRICT)

    def play(f):
        logits, grown = f(ids, cache=(given := copy.deepcopy(cache))).values()
        assert grown is given and grown.get_seq_length() == 5
        return logits, grown.layers[0].keys

    plays_alike(play, loaded, model)


def test_transformers_static_cache_wrapper(tmp_path, hf):
    executorch, inner = pytest.importorskip("transformers.integrations.executorch"), llama(hf)
    inner.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static")
    model, new = executorch.TorchExportableModuleWithStaticCache(inner, 1, 600), Dim("new", min=1, max=64)
    kwargs = {"input_ids": tokens(3), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: new}, "cache_position": {0: new}}
    loaded = shipped(tmp_path, model, (), shapes, example_kwargs=kwargs, options=STRICT)
    spans = (0, 5), (5, 6), (6, 7), (0, 2)
    plays_alike(
        lambda f: [f(input_ids=tokens(b - a), cache_position=torch.arange(a, b)) for a, b in spans], loaded, model
    )


@pytest.mark.parametrize("parts", [lambda x: (x[0], x[1]), lambda x: (x[:, 0], x[:, 1]), lambda x: (x[0], x[:, 1])])
def test_buffers_that_share_memory(tmp_path, parts):
    def forward(self, x):
        self.first.add_(x)
        self.second.mul_(2)
        return self.first - self.second

    model = module(forward, **dict(zip(("first", "second"), parts(randn(4, 4)))))
    loaded = shipped(tmp_path, model, randn(4))
    plays_alike(lambda f: [f(randn(4)) for _ in range(3)], loaded, model)
    assert kernels_of(lambda: loaded(randn(4)))


def test_a_weight_that_nothing_reads_is_left_out(tmp_path):
    shipped(tmp_path, module(lambda self, x: x * self.used, used=randn(3), unused=randn(1000)), randn(3))
    assert len(graphs_in(tmp_path / "model")[0]["weights"]) == 1


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, None, r"(?s)test_saved_sources.py.*torch.where or torch.cond"),
        (lambda x: x.view(2, 2), ({0: Dim("n")},), r"(?s)specialized it to be a constant.*Dim.AUTO"),
        (lambda x: x.numpy(), None, r"(?s)numpy.*use torch.compile"),
        (lambda x: types.SimpleNamespace(x=x), None, "cannot return a SimpleNamespace.*register_pytree_node"),
    ],
)
def test_a_refusal_names_its_cause_and_what_to_do(tmp_path, function, shapes, message):
    with pytest.raises(RestrideError, match=message):
        torch_backend.save(function, randn(4), tmp_path / "model", shapes)
    assert not [*tmp_path.iterdir()]
