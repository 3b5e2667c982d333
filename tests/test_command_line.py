import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_backend.__main__ import main
from torch_backend._inspect import doctor
from torch_backend._runtime.cache import Cache, make_key


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    torch._dynamo.reset()
    return tmp_path / "cache"


def problems():
    return {finding.subject: finding.text for finding in doctor.examine() if not finding.ok}


def test_doctor_passes_here_and_builds_a_kernel(capsys):
    assert main(["doctor"]) == 0, capsys.readouterr().out
    assert "a test kernel agrees with eager" in capsys.readouterr().out
    assert Cache().usage()[0] > 0


def test_doctor_says_what_to_install():
    command = [sys.executable, "-m", "torch_backend", "doctor"]
    env = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1
    assert any(line.startswith("FAIL  compiler") and "apt install g++" in line for line in done.stdout.splitlines())


@pytest.mark.parametrize(
    "variable, value, subject, fix",
    [
        ("CXX", "false", "compiler", "set CXX to another compiler"),
        ("CXX", "true", "build", "check that it is a compiler"),
        ("RESTRIDE_TARGET", "abacus", "target", "choose from generic"),
    ],
)
def test_doctor_names_the_first_problem_and_its_fix(variable, value, subject, fix, monkeypatch):
    monkeypatch.setenv(variable, value)
    found = problems()
    assert next(iter(found)) == subject and fix in found[subject]
    assert found["kernel"].startswith("not tried")


def test_doctor_runs_its_kernel_despite_an_open_cache(folder):
    folder.mkdir()
    folder.chmod(0o777)
    found = problems()
    assert list(found) == ["cache"] and "chmod go-w" in found["cache"]


@pytest.mark.parametrize("threads", [2, 64])
def test_doctor_tells_of_more_threads_than_cores(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(doctor, "usable_cores", lambda: 2)
    finding = next(doctor.examine())
    assert finding.ok and ("OMP_NUM_THREADS=2" in finding.text) == (threads > 2)


def test_cache_size_and_clear(folder, capsys):
    assert main(["cache"]) == 0 and main(["cache", "clear"]) == 0 and not folder.exists()
    Cache().store([make_key("a"), make_key("b")], bytes(1 << 20))
    (folder / "notes.txt").write_text("mine")
    capsys.readouterr()
    assert main(["cache", "size"]) == 0
    assert f"{folder}: 2 kernels in 1.0 MB" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert "Removed 2 kernels" in capsys.readouterr().out
    assert os.listdir(folder) == ["notes.txt"]


def test_a_bad_setting_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("RESTRIDE_CACHE_MB", "lots")
    assert main(["cache"]) == 1
    assert capsys.readouterr().err.startswith("restride: RESTRIDE_CACHE_MB=lots")
