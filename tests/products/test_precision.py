"""`precision`: kernels agree with the plain forms of the narrow ops, and stay near float32."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from narrow_support import ERROR, MARKS, error, narrowed, products
from support import compile_recorded
from torch import nn, randn

from torch_backend._ir.loops import Microkernel
from torch_backend._ops.helper_calls import onednn_product
from torch_backend._symbolic.node import find
from torch_backend._target import can_run

pytestmark = MARKS


def plainly(record, weights, *inputs):
    """The rewritten graph in eager. Its arguments are known by their shapes."""
    module, given = record.graphs[-1].module, [*weights, *inputs]
    values = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    shapes = [[int(n) for n in x.shape] if isinstance(x, torch.Tensor) else None for x in values]
    return module(*(next(x for x in given if [*x.shape] == s) if s else int(v) for s, v in zip(shapes, values)))


class Each(nn.Module):
    """Layers side by side, so that they share one build. The last one only makes the others inner ones."""

    def __init__(self, *layers):
        super().__init__()
        self.layers, self.last = nn.ModuleList(layers), nn.Linear(1, 1, bias=False)

    def forward(self, *inputs):
        results = [layer(x) for layer, x in zip(self.layers, inputs)]
        return *results, self.last(sum(y.mean() for y in results)[None, None])


def check_side_by_side(layers_and_inputs, precision, dynamic=False):
    layers, inputs = zip(*layers_and_inputs)
    model = Each(*layers)
    compiled, record = narrowed(model, precision, dynamic)
    got = compiled(*inputs)[:-1]
    for ours, plain, exact in zip(got, plainly(record, model.parameters(), *inputs), model(*inputs)):
        assert (
            ours.stride() == exact.stride() and error(ours, plain) < 2e-6 and 0 < error(ours, exact) < ERROR[precision]
        )
    assert len(products(record)) == len(layers) and not record.fallbacks and not record.library_calls
    return record


@pytest.mark.parametrize("precision", ["int8", "int4", "bfloat16"])
def test_linear_layers(any_target, precision):
    sizes = [((1,), 256, 192), ((3, 7), 100, 33), ((70,), 2304, 96), ((2,), 65, 1000)]
    record = check_side_by_side([(nn.Linear(k, n), randn(*rows, k)) for rows, k, n in sizes], precision)
    nests = [code.schedule.traced.nest for code in record.kernels]
    routines = {str(each.parameters[0]) for each in find(Microkernel, *nests) if each.routine == "multiply"}
    assert ("isa::add_vnni_dots" in routines) == ("vnni" in any_target and precision != "bfloat16")
    assert ("isa::add_bfloat_dots" in routines) == ("bf16" in any_target and precision == "bfloat16")


def convolutions():
    return [
        (nn.Conv2d(64, 48, 1), randn(2, 64, 5, 9)),
        (nn.Conv2d(96, 32, 1, stride=2, padding=1), randn(1, 96, 9, 8).to(memory_format=torch.channels_last)),
        (nn.Conv2d(20, 35, 3, stride=2, padding=1), randn(2, 20, 11, 13)),
        (nn.Conv2d(64, 80, (3, 2), padding=(2, 0), dilation=(2, 1), groups=2), randn(1, 64, 7, 30)),
        (nn.Conv1d(300, 64, 9, padding=4), randn(1, 300, 41)),
        (nn.Conv3d(16, 33, 2, bias=False), randn(1, 16, 3, 4, 5)),
    ]


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_convolutions(any_target, precision):
    check_side_by_side(convolutions(), precision)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_symbolic_sizes(precision):
    model = Each(nn.Linear(128, 64), nn.Conv2d(32, 64, 3, padding=1))
    compiled, record = narrowed(model, precision, dynamic=True)
    for rows, side in ((5, 9), (131, 20), (2, 3)):
        inputs = randn(rows, 128), randn(2, 32, side, side + 1)
        assert all(error(*pair) < ERROR[precision] for pair in zip(compiled(*inputs)[:2], model(*inputs)))
    assert len(products(record)) == 2 * len(record.graphs)


def test_a_block_is_quantized_once_for_the_layers_that_read_it():
    q, k, gate, up, down = (nn.Linear(128, 128, bias=False) for _ in range(5))

    def fn(x):
        y = F.rms_norm(x, (128,))
        y = F.rms_norm(q(y) * k(y), (128,))
        return x + down(F.silu(gate(y)) * up(y))

    compiled, record = narrowed(fn, "int8")
    assert error(compiled(x := randn(2, 9, 128)), fn(x)) < ERROR["int8"]
    assert record.tactics == ["reduce", "product"] * 3


@pytest.mark.skipif(not can_run("avx512+vnni"), reason="it needs VNNI")
def test_large_layers_go_to_the_library_where_it_has_amx(monkeypatch):
    monkeypatch.setattr("torch_backend._lower.products.narrowed.library_speed", lambda dtype, target: 16)
    record = check_side_by_side([(nn.Linear(100, 33), randn(2, 40, 100)), (nn.Linear(64, 48), randn(9, 64))], "int8")
    calls = [step for step in record.graphs[0].fused.steps if getattr(step, "target", None) is onednn_product]
    assert len(calls) == 1


@contextlib.contextmanager
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not can_run("avx512+bf16"), reason="it needs bfloat16 dots")
@pytest.mark.parametrize("freezing", [False, True])
def test_bfloat16_dots_serve_autocast_and_medium_precision(freezing, always_generate):
    layer, x = nn.Linear(256, 192), randn(90, 256)
    exact = layer(x)
    for context in (torch.autocast("cpu"), medium_precision()):
        compiled, record = compile_recorded(lambda x: layer(x), options={"freezing": freezing})
        with context:
            assert 0 < error(compiled(x), exact) < ERROR["bfloat16"]
        assert any("add_bfloat_dots" in code.source.text for code in record.kernels)
