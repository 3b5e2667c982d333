import re
import runpy
import tempfile
import uuid
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded
from torch import nn

from torch_backend._ir.expr import cases
from torch_backend._ir.view import computed
from torch_backend._lower.table import RULES, aten
from torch_backend._observe.verify import verifier
from torch_backend.errors import VerificationError

VERIFY = {"verify": True}


@pytest.fixture(autouse=True)
def judged(monkeypatch, tmp_path):
    """The ops of each excerpt that was compared."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen, compare = [], verifier.compare

    def recording(excerpt, *args):
        seen.append([str(node.target) for node in excerpt.graph.nodes if node.op == "call_function"])
        return compare(excerpt, *args)

    monkeypatch.setattr(verifier, "compare", recording)
    return seen


def spoil(monkeypatch, op, change):
    """Make a rule wrong: `change(result, indices)` takes the place of each element of its result."""
    rule = RULES[op]

    def wrong(*args, **kwargs):
        right = rule(*args, **kwargs)
        return computed(right.shape, right.dtype, lambda i: change(right, i))

    monkeypatch.setitem(RULES, op, wrong)


def model(x, w):
    h = (x + 1).relu() @ w
    h = F.pad(h, (1, 1)).tanh()
    return (h @ h.t()).sigmoid()


def failure(fn, *args, **settings):
    with pytest.raises(VerificationError) as raised:
        result = compile_recorded(fn, options=VERIFY, **settings)[0](*args)
        result.sum().backward()
    return str(raised.value)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_first_wrong_kernel_is_named_and_reproduced(monkeypatch, capsys, dynamic, never_generate):
    with monkeypatch.context() as patch:
        spoil(patch, aten.tanh.default, lambda right, i: right[i] * 1.001)
        spoil(patch, aten.sigmoid.default, lambda right, i: right[i] + 1)
        message = failure(model, torch.randn(20, 30), torch.randn(30, 40), dynamic=dynamic)
        assert message.startswith("restride: the kernel constant_pad_nd+tanh")
        assert (
            f'File "{__file__}", line {model.__code__.co_firstlineno + 2}\n    h = F.pad(h, (1, 1)).tanh()' in message
        )
        assert "relu" not in message and "sigmoid" not in message and "float32[20, 42]" in message
        script = re.search("python (.*)", message)[1]
        assert 'extern "C"' in Path(script).with_name("kernel.cpp").read_text()
        with pytest.raises(AssertionError, match="not close"):
            runpy.run_path(script)
    torch._dynamo.reset()
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):  # As a change to our source would.
        runpy.run_path(script)
    assert "agrees" in capsys.readouterr().out


def test_a_wrong_backward_kernel(monkeypatch):
    spoil(monkeypatch, aten.tanh_backward.default, lambda right, i: -right[i])
    message = failure(model, torch.randn(20, 30, requires_grad=True), torch.randn(30, 40) / 30)
    assert "tanh_backward" in message and ".tanh()" in message


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16], ids=str)
def test_one_misplaced_element_in_an_update_in_place(monkeypatch, dtype):
    spoil(monkeypatch, aten.neg.default, lambda right, i: cases(i[0] - 99, right[[i[0] - 1]], right[i]))
    x = torch.arange(100) + 2**60 if dtype == torch.int64 else torch.arange(100).flip(0).to(dtype)
    assert "1 of 100 elements are wrong.\nThe worst is at [99]" in failure(lambda x: x.neg_(), x)


def test_a_nan_is_wrong(monkeypatch):
    spoil(monkeypatch, aten.neg.default, lambda right, i: right[i] * float("nan"))
    assert "nan, where eager has" in failure(torch.neg, torch.tensor(2.0))


def test_the_error_comes_even_if_no_script_can_be_written(monkeypatch, tmp_path):
    spoil(monkeypatch, aten.neg.default, lambda right, i: right[i] + 1)
    monkeypatch.setattr(verifier, "write_repro", lambda *_: (tmp_path / "missing" / "file").write_text(""))
    assert "No script could be written" in failure(torch.neg, torch.randn(8))


def test_mutation_dynamic_sizes_and_fallbacks(judged):
    def step(cache, new, position):
        cache[:, position] = new * 2
        new.add_(1)
        return (cache @ cache.t()).cummax(-1).values.cumsum(0)[cache[:, 0] > 0].exp()

    calls = [(torch.randn(n, 12) / 9, torch.randn(n) / 9, 3) for n in (5, 9)]
    agrees_on_calls(step, calls, dynamic=True, fused=False, options=VERIFY)
    ops = {op for ops in judged for op in ops}
    assert {"aten.select_scatter.default", "aten.add.Tensor", "aten.cumsum.default", "aten.exp.default"} <= ops
    assert "aten.cummax.default" not in ops


def test_training_with_dropout_is_as_without_verify(judged):
    layer = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())
    x, results = torch.randn(2, 10, 16), []
    for options in ({}, VERIFY):
        torch.manual_seed(1)
        y = compile_recorded(lambda x: layer(x), options=options)[0](x)
        results.append((y, torch.autograd.grad(y.square().sum(), list(layer.parameters())), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    ops = {op for ops in judged for op in ops}
    assert {"restride.random_mask.default", "aten.native_layer_norm_backward.default"} <= ops


def test_a_random_result_that_only_a_library_op_reads():
    fn = compile_recorded(lambda b, w: torch.addmm(b, torch.rand_like(w), w).relu(), options=VERIFY)[0]
    assert fn(torch.ones(16), torch.ones(16, 16)).min() > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_is_no_alarm(judged, dtype):
    def fn(x):
        centred = x + 300 - (x + 300).mean(1, keepdim=True)
        steps = (x.exp() * 1e5).floor() % 7, x.sin().log1p().expm1() > x.sin()
        return centred.sum(1), F.layer_norm(x + 300, [3000]), F.gelu(x - 5), *steps

    compile_recorded(fn, options=VERIFY)[0](torch.randn(16, 3000).to(dtype))
    assert {"aten.floor.default", "aten.sum.dim_IntList", "aten.gelu.default"} <= {op for ops in judged for op in ops}


def test_a_convolution_and_what_follows_it(judged):
    def fn(x, w, b):
        return F.max_pool2d(F.conv2d(x.flip(3), w, b).relu(), 2)

    agrees_with_eager(fn, torch.randn(2, 8, 12, 12), torch.randn(16, 8, 3, 3), torch.randn(16), options=VERIFY)
    assert {"aten.flip.default", "aten.relu.default"} <= {op for ops in judged for op in ops}


@pytest.mark.parametrize("freezing", [False, True])
def test_library_ops_in_other_forms(judged, freezing):
    """A bias moves to the next kernel, and a batch norm into the weights. No excerpt reaches past one library op."""
    norm = nn.BatchNorm2d(8)
    nn.init.normal_(norm.bias)
    layers = nn.Conv2d(8, 8, 3), norm, nn.SiLU(), nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Flatten(), nn.Linear(800, 32)
    network = nn.Sequential(*layers).eval()
    with torch.no_grad():
        compile_recorded(lambda x: network(x), options=VERIFY | {"freezing": freezing})[0](torch.randn(1, 8, 12, 12))
    assert {"aten.silu.default", "aten.tanh.default", "aten.addmm.default"} <= {op for ops in judged for op in ops}
    assert all(ops.count("aten.convolution.default") <= 1 for ops in judged)
