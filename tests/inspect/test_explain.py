import sys
import xml.etree.ElementTree as ElementTree

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

from torch_backend import explain


def mixed(x, w):
    y = F.pad(x, (1, 1)).t() + 1
    z = (y @ w).cummax(-1).values
    return z.relu()


def mixed_args():
    return torch.randn(40, 30), torch.randn(40, 20)


def texts(lines):
    return [line.text for line in lines]


def test_kernels_fallbacks_and_library_ops_have_their_lines(never_generate):
    report = explain(mixed, *mixed_args())
    first, last = report.kernels
    assert (first.ops, last.ops) == (["constant_pad_nd", "t", "add"], ["relu"])
    assert texts(first.lines) == ["y = F.pad(x, (1, 1)).t() + 1"]
    assert (first.lines[0].file, first.lines[0].number) == (__file__, mixed.__code__.co_firstlineno + 1)
    assert first.tactic and first.reason in first.source and 'extern "C"' in first.source
    (fallback,) = report.fallbacks
    assert (fallback.op, texts(fallback.lines)) == ("aten.cummax.default", ["z = (y @ w).cummax(-1).values"])
    assert "no rule" in fallback.reason and fallback.advice
    assert [op.op for op in report.library_ops] == ["aten.mm.default"]
    text = str(report)
    assert text.startswith("2 kernels, 1 library op, 1 fallback, 0 graph breaks.")
    assert all(part in text for part in (first.reason, fallback.reason, fallback.advice, "return z.relu()"))
    assert 'extern "C"' not in text and 'extern "C"' in report.text(code=True)


def test_bytes_against_eager():
    (kernel,) = explain(lambda x, b: (x.t() + b).relu(), torch.randn(40, 30), torch.randn(40)).kernels
    x, b = 40 * 30 * 4, 40 * 4
    assert (kernel.bytes, kernel.eager_bytes) == (2 * x + b, 4 * x + b)


def test_an_op_in_several_kernels_counts_once():
    kernels = explain(lambda *xs: torch.cat(xs), *(torch.randn(100) for _ in range(40))).kernels
    assert len(kernels) > 1 and sum(kernel.eager_bytes for kernel in kernels) == 2 * 40 * 100 * 4
    assert f"({len(kernels) - 1} times)" in str(
        explain(lambda *xs: torch.cat(xs), *(torch.randn(100) for _ in range(40)))
    )


def branching(x):
    x = x.relu()
    if x[0, 0] >= 0:
        return x * 2
    return x


def looping(x):
    for _ in range(2):
        if x[0, 0] > 0:
            x = x + 1
    return x


def test_graph_breaks():
    report = explain(lambda x: branching(x + 1), torch.randn(8, 8))
    (cut,) = report.graph_breaks
    assert texts(cut.lines) == ["if x[0, 0] >= 0:"] and "branch" in cut.reason and "torch.where" in cut.advice
    assert [kernel.ops[0] for kernel in report.kernels] == ["add", "relu", "select", "mul"]


def test_a_frame_that_dynamo_gives_up_is_reported():
    report = explain(looping, torch.ones(8, 8))
    assert [texts(cut.lines) for cut in report.graph_breaks] == [["if x[0, 0] > 0:"]]
    assert "captured no graph" in str(report)


def test_a_whole_graph_in_eager_is_a_fallback():
    x = torch.randn(10)
    (fallback,) = explain(lambda a, b: a.add_(1) + b, x[:6], x[4:]).fallbacks
    assert fallback.op == "the whole graph" and "shares memory" in fallback.reason


@pytest.mark.parametrize("timed", [False, True])
def test_training_has_the_effects_of_one_forward_call(timed):
    model, twin = (nn.Sequential(nn.BatchNorm1d(8, momentum=0.5), nn.SiLU()) for _ in range(2))
    leaf = torch.randn(16, 8, requires_grad=True)
    x = leaf.exp()
    report = explain(model, x, timed=timed)
    twin(x)
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    assert all((kernel.timing is not None) == timed for kernel in report.kernels)
    assert ("copy's speed" in str(report)) == timed
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(tensor.grad is None for tensor in (leaf, *model.parameters()))
    x.sum().backward()


def test_the_backward_pass_has_the_lines_of_the_forward():
    def fn(x):
        return F.silu(x)

    _, backward = explain(fn, torch.randn(64, requires_grad=True)).kernels
    assert (backward.phase, backward.ops, texts(backward.lines)) == (
        "backward",
        ["silu_backward"],
        ["return F.silu(x)"],
    )


def test_timing_updates_an_input_once():
    x = torch.zeros(64)
    (kernel,) = explain(lambda x: x.add_(1), x, timed=True).kernels
    assert kernel.timing.seconds > 0 and x.tolist() == [1] * 64


def test_the_users_compilations_are_left_alone():
    def fn(x):
        return branching(x + 1)

    counter = CompileCounter()
    compiled = torch.compile(fn, backend=counter)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        reports = [explain(fn, torch.randn(size, 8)) for size in (4, 8, 8)]
        compiled(torch.randn(8, 8))
        frames = counter.frame_count
        reports.append(explain(compiled, torch.randn(8, 8)))
        compiled(torch.randn(8, 8))
        assert counter.frame_count == frames == 3
    assert [[kernel.outputs[0] for kernel in report.kernels][-1] for report in reports[1:]] == ["float32[8, 8]"] * 3
    assert str(reports[1]) == str(reports[2]) == str(reports[3])
    compiled(torch.randn(4, 8))  # A new shape, whatever explain saw.
    assert counter.frame_count == 2 * frames


@pytest.mark.parametrize("original", [nn.ReLU(), lambda x: x.relu()], ids=["module", "function"])
def test_a_compiled_function_brings_its_settings(original):
    compiled = torch.compile(original, backend="restride", dynamic=True, options={"strict": True})
    (kernel,) = explain(compiled, torch.randn(64)).kernels
    assert kernel.ops == ["relu"] and kernel.outputs != ["float32[64]"]
    assert explain(compiled, torch.randn(64), dynamic=False).kernels[0].outputs == ["float32[64]"]


def test_a_part_that_is_compiled_by_itself_is_reported():
    inner = torch.compile(branching, backend="eager")
    assert len(explain(lambda x: inner(x + 1), torch.randn(8, 8)).kernels) == 4


def test_keywords_reach_the_function_and_strict_does_not_raise():
    report = explain(lambda x, *, fn: x.cummax(-1).values * fn, torch.randn(64), fn=2, options={"strict": True})
    assert (len(report.kernels), len(report.fallbacks)) == (1, 1)


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a function or a module, not Tensor"):
        explain(torch.randn(3))
    with pytest.raises(ValueError, match="unknown option 'fast'"):
        explain(mixed, *mixed_args(), options={"fast": True})
    with pytest.raises(TypeError, match="missing 1 required"):
        explain(mixed, torch.randn(3))


def test_the_picture_joins_the_steps(tmp_path, never_generate):
    picture = explain(mixed, *mixed_args()).svg(tmp_path / "graph.svg")
    assert (tmp_path / "graph.svg").read_text() == picture
    groups = [
        (group.get("class"), *"".join(group.itertext()).strip().splitlines())
        for group in ElementTree.XML(picture).iter()
        if group.get("class") in ("node", "edge")
    ]
    labels = {name: next(filter(None, rest)).partition(":")[0] for kind, name, *rest in groups if kind == "node"}
    edges = {tuple(labels[end] for end in name.split("->")) for kind, name, *_ in groups if kind == "edge"}
    chain = ["input", "kernel 1", "aten.mm.default", "fallback", "kernel 2", "output"]
    assert edges == {*zip(chain, chain[1:]), ("input", "aten.mm.default")}


def test_names_from_user_code_are_escaped(tmp_path, capsys):
    file = tmp_path / "<i>&amp;\\N.py"
    file.write_text("def fn(x):\n    return x.relu().cummax(0)  # <script>[/red]\x1b[2J\n")
    scope = {}
    exec(compile(file.read_text(), str(file), "exec"), scope)
    report = explain(scope["fn"], torch.randn(64))
    assert f"{file.name}:2" in ElementTree.XML(report.svg()).itertext()
    page = report._repr_html_()
    assert "&lt;script&gt;[/red]" in page and "<script>" not in page and "<i>" not in page
    assert "<svg" in page and "<details" in page
    report.show(code=True)
    for text in (str(report), capsys.readouterr().out):
        assert "<script>[/red]\\x1b[2J" in text and "\x1b[2J" not in text


def test_without_the_extra(monkeypatch, capsys):
    report = explain(mixed, *mixed_args())
    for name in ("styled", "picture"):
        monkeypatch.delitem(sys.modules, f"torch_backend._inspect.report.{name}", raising=False)
    for name in ("rich.console", "pygraphviz"):
        monkeypatch.setitem(sys.modules, name, None)
    report.show()
    assert capsys.readouterr().out == f"{report}\n"
    assert report._repr_html_().startswith("<pre>2 kernels")
    with pytest.raises(ImportError, match=r"needs pygraphviz: pip install '\.\[explain\]'"):
        report.svg()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_generated_product_is_a_kernels_work(frozen):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU()).requires_grad_(False)
    report = explain(model, torch.randn(40, 64), options={"freezing": frozen})
    (kernel,) = report.kernels
    assert (kernel.ops[-2:], kernel.tactic, report.library_ops) == (["addmm", "relu"], "product", [])
    assert "register tiles" in kernel.reason


def test_a_library_op_has_its_reason_and_a_kernel_may_finish_it():
    report = explain(lambda x: torch.addmm(x[0], x, x).relu(), torch.eye(128, dtype=torch.float64))
    assert report.kernels[-1].ops[-2:] == ["addmm_tail", "relu"]
    assert "aten.addmm.default: products are generated only in float32" in " ".join(str(report).split())


@pytest.mark.filterwarnings("ignore")
def test_old_quantized_modules_are_shown_the_way_out():
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 8)))
    (cut,) = explain(model, torch.randn(3, 8, device="cpu")).graph_breaks
    assert "torch.ao" in cut.reason and "precision" in cut.advice and "torchao" in cut.advice
