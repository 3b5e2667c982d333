"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, whose steps are one loop in a kernel."""

import functools
import math
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from support import assert_values, compile_recorded, tensors_in
from torch import nn, randn
from torch.nn.utils.rnn import pack_sequence

import torch_backend
from torch_backend._capture import recurrent_layers
from torch_backend._ops.recurrent import plain_recurrence
from torch_backend._schedule.cpu.products import time_steps

pytestmark = [pytest.mark.usefixtures("only_on_the_cpu"), pytest.mark.filterwarnings("error:restride")]
FROZEN = {"freezing": True}


@pytest.fixture(autouse=True)
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def agrees(layer, calls, **settings):
    compiled, record = compile_recorded(layer, **settings)
    with torch.no_grad():
        for args in calls:
            got, expected = compiled(*args), layer(*args)
            assert_values(got, expected)
            assert [x.shape for x in tensors_in(got)] == [x.shape for x in tensors_in(expected)]
            assert got[0].is_contiguous() == expected[0].is_contiguous()
    assert not record.fallbacks
    return record


LAYERS = {
    "lstm": lambda: (nn.LSTM(6, 40, 2, batch_first=True, bidirectional=True), randn(3, 5, 6)),
    "projected": lambda: (nn.LSTM(6, 20, bias=False, proj_size=7), randn(4, 9, 6), (randn(1, 9, 7), randn(1, 9, 20))),
    "gru": lambda: (nn.GRU(6, 32, bidirectional=True), randn(5, 6), randn(32, 2).T),
    "tanh": lambda: (nn.RNN(1, 1), randn(3, 2, 1)),
    "relu": lambda: (nn.RNN(6, 70, nonlinearity="relu"), randn(2, 101, 6)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "options"), [*((name, None) for name in LAYERS), ("projected", FROZEN)])
def test_each_layer_is_one_loop(name, options):
    layer, *args = LAYERS[name]()
    record = agrees(layer, [args], options=options)
    assert record.tactics.count("recurrent") == layer.num_layers and not record.library_calls


def test_one_graph_serves_every_length_and_batch():
    calls = [[randn(steps, rows, 8)] for steps, rows in ((5, 3), (2, 7), (300, 2))]
    record = agrees(nn.GRU(8, 16, bidirectional=True), calls, dynamic=True, options=FROZEN)
    assert len(record.graphs) == 1 and "recurrent" in record.tactics


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_threads_share_the_units_of_a_few_rows(layer, monkeypatch):
    numbers = time_steps._numbers
    monkeypatch.setattr(time_steps, "_numbers", lambda layer, target: numbers(layer, replace(target, cores=4)))
    calls = [[randn(steps, 2, 8)] for steps in (5, 6, 2)]
    record = agrees(layer(8, 256, bidirectional=True), calls, dynamic=True, options=FROZEN)
    assert any("run_rounds" in code.source.text for code in record.kernels)


def test_a_single_step_needs_no_loop():
    record = agrees(nn.LSTM(8, 16, bidirectional=True), [[randn(1, 2, 8), (randn(2, 2, 16), randn(2, 2, 16))]])
    assert record.tactics and "recurrent" not in record.tactics


@pytest.mark.parametrize("layer", [nn.GRU, functools.partial(nn.RNN, nonlinearity="relu")])
def test_a_nan_stays_in_its_row_and_after_its_step(layer):
    x = randn(4, 3, 8)
    x[2, 1, 0] = math.nan
    agrees(layer(8, 16), [[x]])


def test_the_plain_form_runs_the_second_direction_backwards():
    layer, x = nn.GRU(3, 4, bidirectional=True), randn(5, 2, 3)
    input_weights, weights, input_biases, biases = zip(*layer.all_weights)
    inputs = [x @ weight.T + bias for weight, bias in zip(input_weights, input_biases)]
    assert_values(plain_recurrence("gru", inputs, torch.zeros(2, 2, 4), weights, biases, []).flatten(2), layer(x)[0])


def test_other_types_call_torchs_op_once():
    calls = [[randn(2, steps, 4).double()] for steps in (3, 9)]
    record = agrees(nn.LSTM(4, 8, 2, batch_first=True).double(), calls, dynamic=True)
    assert [op for op, _ in record.library_calls] == ["restride.recurrent_layers.default"]


def test_training_keeps_torchs_op_and_compiles_the_rest():
    layer, x = nn.LSTM(4, 8), randn(50, 2, 4)

    def loss(x):
        return layer(x.sin())[0].square().sum()

    compiled, record = compile_recorded(loss)
    assert_values(*(torch.autograd.grad(f(x), [*layer.parameters()]) for f in (compiled, loss)))
    assert record.kernels and all(len(graph.module.graph.nodes) < 20 for graph in record.graphs)


def test_training_in_one_graph_runs_in_eager():
    layer, x = nn.GRU(4, 8), randn(3, 2, 4)
    compiled, _ = compile_recorded(layer, fullgraph=True)
    with pytest.warns(UserWarning, match="recurrent layer"):
        assert_values(*(torch.autograd.grad(f(x)[0].sum(), [*layer.parameters()]) for f in (compiled, layer)))


def test_a_packed_sequence_is_left_to_torch():
    layer, packed = nn.GRU(4, 8), pack_sequence([randn(30, 4), randn(2, 4)])
    compiled, record = compile_recorded(layer)
    with torch.no_grad():
        assert_values(compiled(packed)[1], layer(packed)[1])
    assert all(len(graph.module.graph.nodes) < 20 for graph in record.graphs)


def test_other_backends_trace_as_before():
    ops = set()

    def compiler(module, _):
        ops.update(str(node.target) for node in module.graph.nodes)
        return module

    torch._dynamo.reset()
    with torch.no_grad():
        torch.compile(nn.RNN(2, 2), backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler))(
            randn(2, 2)
        )
    assert "aten.tanh.default" in ops and not any("restride" in op for op in ops)


@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:`torch.jit.script_method`")
def test_eager_export_and_inductor_get_what_torchs_own_kernels_give(monkeypatch):
    layer, x, op = nn.GRU(2, 3, batch_first=True), randn(2, 2, 2), torch.ops.aten.gru.input
    settings = {"num_layers": 1, "dropout": 0.0, "train": False, "bidirectional": False, "batch_first": True}

    def observed():
        codes = []
        torch._dynamo.reset()
        with patch("torch._inductor.compile_fx.compile_fx_forward", lambda g, *_, **__: codes.append(g.code) or g):
            torch.compile(layer, fullgraph=True)(x)
        assert codes
        for strict in (False, True):
            program = torch.export.export(layer, (x,), strict=strict)
            codes += [program.graph_module.code, program.run_decompositions().graph_module.code]
        by_name = op.decompose(x, torch.zeros(1, 2, 3), layer.all_weights[0], has_biases=True, **settings)
        return codes, layer(x)[0].tolist(), by_name[0].tolist()

    agrees(layer, [[x]])
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        with_ours = observed()
        for key, kernel in [*op.py_kernels.items()]:
            if getattr(kernel, "func", None) is recurrent_layers._traced:
                monkeypatch.setitem(op.py_kernels, key, kernel.args[1])
        monkeypatch.setattr(op, "_dispatch_cache", {})
        assert with_ours == observed()


def test_explain_names_the_setting_that_lets_a_layer_through():
    layer = nn.GRU(4, 8)
    with torch._dynamo.config.patch(allow_rnn=False), torch.no_grad():
        report = torch_backend.explain(lambda x: layer(x)[0], randn(3, 4))
    assert "torch._dynamo.config.allow_rnn" in str(report)
