"""What `docs/precision.md` promises of narrow layers, whatever their kernels."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from narrow_support import ERROR, MARKS, error, is_exact, narrowed, products
from support import assert_values, compile_recorded
from torch import nn, randn

from torch_backend._capture import capture, fallback
from torch_backend._capture.fused_layers import UNFUSED

pytestmark = MARKS


class Three(nn.Module):
    """Under int4, only `inner` has four bits."""

    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(128, 64), nn.Linear(64, 32)
        self.conv = nn.Conv2d(16, 32, 3, stride=2, padding=1)

    def forward(self, x, image):
        y = self.inner(x)
        return y, self.last(y), self.conv(image)


@pytest.mark.parametrize("precision", ["int8", "int4", "bfloat16"])
def test_a_value_affects_only_the_outputs_that_read_it(precision):
    model, x, image = Three(), randn(9, 128), randn(2, 16, 7, 7)
    compiled, record = narrowed(model, precision)
    usual = compiled(x, image)
    assert len(products(record)) == 3
    for value in (torch.nan, torch.inf, -torch.inf, 1e30):
        others, pixels = x.clone(), image.clone()
        others[2, 77] = pixels[0, 5, 3, 2] = pixels[1, 0, 0, 0] = value
        for got, exact, before, clean in zip(compiled(others, pixels), model(others, pixels), usual, model(x, image)):
            reads_it = exact != clean
            assert torch.equal(got.isfinite(), exact.isfinite()), value
            assert reads_it.any() and torch.equal(got[~reads_it], before[~reads_it]), value

    scales = torch.tensor([0, 1e-30, 1e-8, 1, 1, 1, 1e4, 1e15, 1e30])[:, None]
    model.inner.bias.zero_()
    got, exact = compiled(x * scales, image)[0], model.inner(x * scales)
    assert not got[0].any()
    assert all(error(*rows) < 1.5 * ERROR[precision] for rows in zip(got[1:] / scales[1:], exact[1:] / scales[1:]))

    model.inner.weight[5, 9] = model.conv.weight[7, 0, 1, 1] = torch.nan
    for got, exact in zip(compiled(x, image), model(x, image)):
        assert torch.equal(got.isfinite(), exact.isfinite())


def test_an_outlying_channel_does_not_drown_the_others():
    """Its own weights are zero, so all the result comes from the small channels."""
    layer, x = nn.Linear(256, 64, bias=False), randn(16, 256)
    x[:, 3], layer.weight[:, 3] = 100, 0
    scales = x.abs().amax(1, keepdim=True) / 127
    without_rotation = layer((x / scales).round() * scales)
    assert error(narrowed(layer, "int8")[0](x), layer(x)) < error(without_rotation, layer(x)) / 2.5


def test_changed_weights_are_quantized_again():
    layer, x = nn.Linear(128, 64), randn(4, 128)
    compiled, record = narrowed(layer, "int8")
    changes = (
        lambda: None,
        lambda: layer.weight.neg_(),
        lambda: layer.load_state_dict(nn.Linear(128, 64).state_dict()),
        lambda: layer.weight.data.normal_(),
        lambda: setattr(layer, "weight", nn.Parameter(randn(64, 128))),
    )
    for change in changes:
        change()
        assert 1e-4 < error(compiled(x), layer(x)) < ERROR["int8"]
    assert len(record.graphs) == 1


def test_a_tied_output_layer_is_narrowed_and_its_embedding_is_not():
    table, inner, tokens = nn.Embedding(96, 64), nn.Linear(64, 64), torch.randint(96, (1, 5))

    def fn(tokens):
        x = table(tokens)
        return x, F.linear(inner(x), table.weight)

    compiled, record = narrowed(fn, "int4")
    (rows, scores), expected = compiled(tokens), fn(tokens)
    assert torch.equal(rows, expected[0]) and error(scores, expected[1]) < ERROR["int4"]
    assert [node.args[2].meta["val"].dtype for node in products(record)] == [torch.uint8, torch.int8]


@pytest.mark.parametrize("dtype, autocast", [(torch.float16, False), (torch.bfloat16, False), (torch.float32, True)])
def test_half_precision_keeps_its_types(dtype, autocast):
    model, inputs = Three().to(dtype), (randn(9, 128, dtype=dtype), randn(2, 16, 7, 7, dtype=dtype))
    compiled, record = narrowed(model, "int8")
    with torch.autocast("cpu", enabled=autocast):
        for got, exact in zip(compiled(*inputs), model(*inputs)):
            assert got.dtype == exact.dtype != torch.float32 and error(got, exact) < ERROR["int8"]
    assert len(products(record)) == 3


@pytest.mark.parametrize("precision", ["int4", "bfloat16"])
def test_empty_inputs(precision):
    model, inputs = Three(), (randn(3, 0, 128), randn(0, 16, 7, 7))
    torch.testing.assert_close(narrowed(model, precision)[0](*inputs), model(*inputs))


def test_only_products_with_one_settled_weight_are_narrowed():
    model = nn.Linear(64, 64)
    model.register_buffer("state", randn(64, 64))

    def fn(x, y):
        model.state.neg_()
        each_row_repeated = model.weight[:, None].expand(64, 64, 64)
        return x @ y[0], x @ model.state, torch.bmm(y, each_row_repeated), model.weight @ model.weight

    compiled, record = narrowed(fn, "int8")
    x, y = randn(4, 64), randn(64, 64, 64)
    got = compiled(x, y)
    model.state.neg_()
    assert all(map(is_exact, got, fn(x, y))) and not products(record)


def test_the_layers_inside_torchs_fused_encoder_are_narrowed():
    layer, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), randn(2, 5, 64)

    def fn(x):
        return layer(x), layer.self_attn(x, x, x, need_weights=False)

    compiled, record = narrowed(fn, "int8")
    (encoded, (attended, weights)), expected = compiled(x), fn(x)
    assert error(encoded, expected[0]) < ERROR["int8"] and error(attended, expected[1][0]) < 2 * ERROR["int8"]
    assert weights is None and len(products(record)) >= 5


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_forms_of_torchs_fused_ops_agree_with_them(settings, monkeypatch):
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings).eval(), randn(3, 5, 8)
    for weight in layer.parameters():
        weight.normal_()
    causal, padding = torch.ones(5, 5, dtype=torch.bool).triu(1), torch.arange(5) >= torch.tensor([[5], [2], [0]])

    def results():
        for mask, hidden in itertools.product((None, causal), (None, padding)):
            yield layer(x, mask, hidden)
            for need_weights, average in itertools.product((False, True), repeat=2):
                yield layer.self_attn(x, x, x, hidden, need_weights, mask, average)
        yield torch._native_multi_head_attention(x, -x, x * 2, 8, 2, *layer.self_attn.parameters())

    expected = [*results()]
    for op, form in UNFUSED.items():
        monkeypatch.setattr(torch, op.__name__, form)
    assert_values([*results()], expected)


def test_the_default_is_exact():
    layer, x = nn.Linear(128, 64), randn(4, 128)
    compiled, record = compile_recorded(layer, options={"freezing": True})
    assert is_exact(compiled(x), layer(x)) and not products(record)


@pytest.fixture
def compiles(monkeypatch):
    """The arguments of each compilation that the cache did not spare."""
    calls, usual = [], capture.compile_graph
    monkeypatch.setattr(capture, "compile_graph", lambda *args: calls.append(args) or usual(*args))
    return calls


def as_in_a_new_process(fn, **options):
    torch._dynamo.reset()
    fallback._warned.clear()
    return torch.compile(fn, backend="restride", options=options)


def test_the_warm_cache_tells_precisions_apart(compiles):
    layer, x = nn.Linear(128, 64), randn(4, 128)
    cold, exact, warm = (as_in_a_new_process(layer, precision=name)(x) for name in ("int8", "float32", "int8"))
    assert len(compiles) == 2 and torch.equal(cold, warm) and is_exact(exact, layer(x)) and not is_exact(warm, exact)


@pytest.mark.parametrize("cause", ["gradients", "only the CPU"])
def test_where_it_cannot_apply_each_process_says_so_once(cause, compiles, monkeypatch):
    if cause != "gradients":
        monkeypatch.setenv("RESTRIDE_TARGET", "cuda-emulator")
    layer, inputs = nn.Linear(128, 64, bias=False), (randn(4, 128), randn(128))
    for _ in range(2):
        compiled = as_in_a_new_process(layer, precision="int8")
        with warnings.catch_warnings(record=True) as seen, torch.set_grad_enabled(cause == "gradients"):
            warnings.simplefilter("always")
            results = [compiled(x) for x in inputs]
        (message,) = [str(each.message) for each in seen if "restride" in str(each.message)]
        assert "'precision' is not applied" in message and cause in message
        assert all(map(is_exact, results, map(layer, inputs))) and len(compiles) == len(inputs)
