"""Graphs with PT2E's ops or torchao's tensors are found in the cache, unless their meaning may have changed."""

from unittest import mock

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from support import DEVICE
from torch import nn

from torch_backend._capture import capture
from torch_backend._capture.warm import subclasses

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the programs are the CPU's")


def compiles(fn):
    """Whether it was compiled, rather than read."""
    torch._dynamo.reset()
    x = torch.randn(3, 64)
    with torch.no_grad(), mock.patch.object(capture, "compile_graph", wraps=capture.compile_graph) as spy:
        torch.testing.assert_close(torch.compile(fn, backend="restride", options={"freezing": True})(x), fn(x))
    return spy.called


def quantized(**settings):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32))
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig(**settings))
    return model


def test_pt2e_ops():
    def fn(x):
        return torch.ops.quantized_decomposed.quantize_per_tensor.default(x, 0.1, 3, -128, 127, torch.int8)

    assert compiles(fn) and not compiles(fn)
    with torch.library._scoped_library("quantized_decomposed", "IMPL") as library:
        library.impl("quantize_per_tensor", lambda x, *_: x.to(torch.int8), "CPU")
        assert compiles(fn) and compiles(fn)


def test_torchaos_tensors(monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    assert compiles(quantized()) and not compiles(quantized())
    assert compiles(quantized(act_mapping_type=ao.MappingType.ASYMMETRIC))
    monkeypatch.setattr(subclasses, "_digest", lambda folder: "of another version")
    assert compiles(quantized())


def test_a_replaced_function_of_torchaos(monkeypatch):
    model = quantized()
    compiles(model)
    intmm = pytest.importorskip("torchao.kernel.intmm")
    usual = intmm._int_scaled_matmul_cpu
    monkeypatch.setattr(intmm, "_int_scaled_matmul_cpu", lambda *args: 2 * usual(*args))
    assert compiles(model)
