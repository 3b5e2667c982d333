"""`make gpu-check` reports in a way that survives a short visit to a GPU."""

import subprocess
import sys
import tarfile

import gpu_check
import pytest


def test_it_goes_on_after_a_failure_and_leaves_a_digest_and_one_archive(tmp_path, monkeypatch, capsys):
    (test := tmp_path / "test_sample.py").write_text("def test_it():\n    raise ValueError('the cause')\n")
    checks = {
        "bad": ([*gpu_check.PYTEST, str(test)], {}),
        "good": ([sys.executable, "-c", ""], {}),
        "absent": (None, {}),
    }
    run = gpu_check.run
    monkeypatch.setattr(gpu_check, "checks", lambda: checks)
    monkeypatch.setattr(gpu_check, "usable_cores", lambda env: 1)
    monkeypatch.setattr(gpu_check, "run", lambda name, *rest: run(name, *rest) if name in checks else "OUT OF TIME")
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 0))
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit) as ended:
        gpu_check.main()
    said = capsys.readouterr().out
    assert ended.value.code and all(text in said for text in ("bad: FAILED (1 failed", "the cause", "good: passed"))
    (archive,) = (tmp_path / "out").iterdir()
    with tarfile.open(archive) as logs:
        assert {"./bad.log", "./good.log"} <= set(logs.getnames())


def test_the_riskiest_checks_come_first():
    assert [*gpu_check.checks()][:2] == ["test_on_gpu", "test_whole_models"]
