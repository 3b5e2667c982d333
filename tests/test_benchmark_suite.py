"""The benchmarks run, check their results and write their files. Nothing here depends on a time."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE, agrees_with_eager
from torch.utils._pytree import tree_leaves

from benchmarks import accuracy, cliffs, common, hashes, int8, kernels, manual, tokens
from benchmarks.workloads import SETS


def test_a_row_from_the_command_line(tmp_path):
    pytest.importorskip("matplotlib")
    arguments = ["kernels", "pad_reflect", "--no-inductor", "--rounds", "1", "--out", str(tmp_path / "row")]
    subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=Path(__file__).parents[1], check=True)
    record = json.loads((tmp_path / "row.json").read_text())
    assert list(record["rows"]["pad_reflect"]["seconds"]) == ["eager", "restride", "copy"]
    assert record["summary"]["share_fused"] == 1
    assert "pad_reflect" in (tmp_path / "row.svg").read_text()


@pytest.mark.parametrize("name", ["main", "others", "backward"])
def test_workloads_grow_with_the_scale(name):
    for workload in SETS[name].values():
        with torch._subclasses.FakeTensorMode():
            small, large = (tree_leaves(fn(*args))[0].numel() for fn, args in (workload(1), workload(3)))
        assert large == 3 * small, workload.__name__


def test_a_wrong_row_fails_the_run_and_stops_no_other(capsys):
    table = common.Table(argparse.Namespace(names=[], out=None), {})
    table.fill({"wrong": 1.01, "right": 1.0}, lambda value: kernels.assert_same(torch.tensor(value), torch.tensor(1.0)))
    assert (list(table.rows), table.finish({})) == (["right"], 1)
    assert "FAILED, and not in the summary: wrong" in capsys.readouterr().out


def test_the_search_for_slow_ops_checks_each_result(monkeypatch, tmp_path):
    options = argparse.Namespace(names=[], out=tmp_path / "rows", backend="eager", device="cpu", rounds=1, seeds="3:6")
    assert cliffs.run(options) == 0
    assert len(json.loads((tmp_path / "rows.json").read_text())["rows"]) == 3
    monkeypatch.setattr(cliffs, "compile_apart", lambda fn, **_: lambda *args: fn(*args) * 2)
    with pytest.raises(SystemExit, match="Every row failed"):
        cliffs.run(options)


def test_the_summary_takes_each_rows_best_peer():
    times = [{"eager": 8, "inductor": 16, "ours": 1, "copy": 1}, {"eager": 4, "inductor": 2, "ours": 4, "copy": 1}]
    summary = common.speedups({number: {"seconds": row} for number, row in enumerate(times)}, "ours")
    assert [summary[key] for key in ("vs_best_peer", "worst_vs_best_peer", "share_of_copy")] == pytest.approx(
        [2, 0.5, 0.5]
    )


def test_narrow_runs_are_compared_with_the_faster_peer():
    row = {"seconds": {"openvino": 4, "onnxruntime": 6, "option": 2}, "error": {"openvino": 8, "onnxruntime": 1}}
    row["error"]["option"] = 2
    assert [*int8.summary([row], ["option"]).values()] == pytest.approx([2, 2, 0.25])
    seconds = {"llama.cpp": 6, "step": 2, "generate": 3, "saved": 1, "llama.cpp prompt": 40, "generate prompt": 10}
    figures = tokens.summary({"int4": {"seconds": seconds, "error": {"llama.cpp": 2, "ours": 1}}}, "ours")
    expected = {"step": 3, "generate": 2, "saved": 6, "prompt": 4, "error_over_peer": 0.5}
    assert figures == {f"int4_{name}": value for name, value in expected.items()}


def test_accuracy_scores_each_prediction_against_the_next_token():
    scores = torch.eye(4)[[1, 2, 0, 0]] * 20
    figures = accuracy.judged(scores, scores, torch.arange(4))
    assert figures == pytest.approx({"error": 0, "agreement": 1, "accuracy": 2 / 3, "loss": 20 / 3}, abs=1e-4)


@torch.no_grad()
def test_the_suites_language_model_agrees_with_eager():
    """Without a mask it builds one from a cumulative sum, which no smaller test does in the same way."""
    pytest.importorskip("transformers")
    from benchmarks.architectures import llama_prefill

    model, tokens = llama_prefill()
    del model.to(DEVICE).layers[1:]
    model(tokens.to(DEVICE))  # Lets it install its hooks, which would break the graph.
    assert agrees_with_eager(lambda tokens: model(tokens)[0], tokens, tolerance=1e-3).kernels


def test_hashes_are_listed_for_every_target_with_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setattr(sys, "argv", ["hashes", "backward.pad_reflect"])
    hashes.main()
    kernels_of = {target: names for _, target, *names in map(str.split, capsys.readouterr().out.splitlines())}
    assert list(kernels_of) == list(hashes.TARGETS)
    assert all(len(names) >= 2 for names in kernels_of.values()), "a forward kernel and a backward one"
    assert kernels_of["avx2"] != kernels_of["avx512"] != kernels_of["cuda"]


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_records(page):
    text = page.read_text("utf-8")
    assert "<!-- table " in text and manual.with_tables(text) == text
    assert manual.with_tables(text.replace("<!-- end -->", "| stale |\n<!-- end -->")) == text


def test_the_records_are_of_one_machine_and_have_no_failures():
    records = [manual.record(path.stem) for path in manual.RESULTS.glob("*.json")]
    assert len({record["machine"] for record in records}) == 1
    assert not any(record["failures"] for record in records)
