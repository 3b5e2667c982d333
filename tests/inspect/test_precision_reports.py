"""`explain`, `benchmark` and `verify` on narrow layers."""

import pytest
import torch
import torch.nn.functional as F
from narrow_support import ERROR, MARKS, narrowed
from torch import nn, randn

import torch_backend
from torch_backend._lower.products import narrowed as lowering
from torch_backend._lower.rules import quantizing
from torch_backend._observe.verify import verifier
from torch_backend._ops.narrow import narrow_product, quantize_rows
from torch_backend.errors import VerificationError

pytestmark = MARKS


def test_explain_says_what_was_narrowed_and_why_not():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 32))
    report = torch_backend.explain(model, randn(3, 8), options={"precision": "int4", "keep_float32": ["2"]})
    assert [(layer.module, layer.precision) for layer in report.layers] == [
        *(("0", "float32"), ("1", "int4"), ("2", "float32"), ("3", "int8"))
    ]
    for text in ("Narrowed: 2 of 4 layers.", "narrowed to int4: 1 layer", "too few inputs", "keep_float32 names it"):
        assert text in report.text()
    assert "last layer" in report._repr_html_()


def test_benchmark_gives_the_error_beside_the_speed():
    layer = nn.Linear(64, 256)

    def fn(x):
        return (y := layer(x)), y.argmax(1)

    result = torch_backend.benchmark(fn, randn(300, 64), backends=["restride"], options={"precision": "int8"}, rounds=1)
    assert ERROR["int8"] / 10 < result.measurements["restride"].difference < 0.1
    assert "In int8, restride's error is" in str(result)


class Block(nn.Module):
    """A norm shares a kernel with the quantizing, and so gives it other last bits than eager's."""

    def __init__(self):
        super().__init__()
        self.inner, self.last, self.conv = nn.Linear(256, 128), nn.Linear(128, 32), nn.Conv1d(128, 32, 3, padding=1)

    def forward(self, x):
        y = self.inner(F.layer_norm(x, (256,)) * 1000)
        return self.last(F.gelu(y)), self.conv(y.mT)


@pytest.mark.parametrize(
    "precision, dtype", [("int4", torch.float32), ("int8", torch.bfloat16), ("bfloat16", torch.float32)]
)
def test_verify_allows_codes_to_round_either_way(precision, dtype, monkeypatch):
    checked, usual = [], verifier.compare
    monkeypatch.setattr(verifier, "compare", lambda *args: checked.extend(args[0].graph.nodes) or usual(*args))
    x = randn(4, 400, 256, dtype=dtype)
    x[0, 0, 0] = torch.inf
    x[1, 0, :1].view(torch.uint8).fill_(255)  # A NaN with other bits than the usual one.
    narrowed(Block().to(dtype), precision, verify=True)[0](x)
    ops = [node.target for node in checked]
    assert ops.count(narrow_product) >= 3 and (quantize_rows in ops) == (precision != "bfloat16")


@pytest.mark.parametrize("fault", ["quantize_rows", "narrow_product"])
def test_verify_finds_a_wrong_narrow_kernel(fault, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if fault == "quantize_rows":
        monkeypatch.setattr(quantizing, "_ROUNDER", quantizing._ROUNDER + 1)
    else:
        monkeypatch.setattr(lowering, "UNSIGNED_ZERO", 127)
    with pytest.raises(VerificationError, match=f"the kernel \\S*{fault}"):
        narrowed(nn.Linear(64, 32), "int8", verify=True)[0](randn(20, 64))
