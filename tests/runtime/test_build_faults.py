"""A compiler or ninja that is missing, fails, is killed or hangs ends in an error that says what to do."""

import os
import shlex
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from build_support import GENERIC, add_to_100, folder, kernel, script  # noqa: F401
from support import agrees_with_eager

from torch_backend._runtime import cpu, ninja, toolchain
from torch_backend._runtime.cache import Cache
from torch_backend.errors import BuildError

pytestmark = pytest.mark.usual_build


def ends(pid_file):
    """Whether the process that wrote the file is gone, once a signal has had time to arrive."""
    status = Path("/proc", pid_file.read_text().strip(), "stat")
    for _ in range(1000):
        try:
            if status.read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="no C.. compiler.*apt install g"):
        add_to_100(1)


@pytest.mark.parametrize(
    "variable, value, message",
    [
        ("CXX", "no-such-compiler -O1", "no-such-compiler -O1 was not found"),
        ("CXX", "g++ 'open", "not a command"),
        ("CXX", "true '-Da\nb'", "line break"),
        ("RESTRIDE_BUILD_TIMEOUT", "soon", "RESTRIDE_BUILD_TIMEOUT=soon is not a positive number"),
        ("RESTRIDE_CACHE_MB", "nan", "RESTRIDE_CACHE_MB=nan is not a positive number"),
    ],
)
def test_bad_settings(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(BuildError, match=message):
        add_to_100(1)


def test_no_ninja(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", shlex.join(toolchain.cxx_command()))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ninja", None)
    with pytest.raises(BuildError, match="pip install ninja"):
        add_to_100(1)


def test_a_compile_error_is_quoted():
    with pytest.raises(BuildError, match="(?s)failed.*misspelt"):
        cpu.load([kernel("return misspelt;")], GENERIC)


@pytest.mark.parametrize(
    "body, message",
    [
        ("printf 'out of memory \\377'; exit 1", "out of memory"),
        ("kill -KILL $$", "cxx failed"),
        ("kill -TERM $$", "failed"),
        ("exit 0", "wrote no output"),
        ("echo rubbish > 0.out", "cannot load"),
    ],
)
def test_a_broken_compiler_leaves_nothing_in_the_cache(body, message, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(BuildError, match=message):
        patch.setenv("CXX", script(tmp_path / "cxx", body))
        add_to_100(1)
    assert Cache().usage() == (0, 0)
    assert add_to_100(1) == [101]


def test_hidden_symbols(monkeypatch):
    monkeypatch.setenv("CXX", shlex.join(toolchain.cxx_command(["-fvisibility=hidden"])))
    with pytest.raises(BuildError, match="not exported"):
        add_to_100(1)


@pytest.mark.parametrize("body, message", [("exit 3", "ninja failed"), ("kill -KILL $$", "killed by signal 9")])
def test_a_broken_ninja(body, message, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "ninja_program", lambda: script(tmp_path / "ninja", body))
    with pytest.raises(BuildError, match=message):
        add_to_100(1)


def test_a_ninja_that_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "ninja_program", lambda: str(tmp_path))
    with pytest.raises(BuildError, match="cannot run"):
        add_to_100(1)


@pytest.mark.parametrize("hanging", ["compiler", "ninja"])
def test_a_hang_is_ended_even_if_it_ignores_signals(hanging, monkeypatch, tmp_path):
    program = script(tmp_path / "hangs", f"trap '' TERM INT; sleep 600 & echo $! > '{tmp_path}/pid'; wait")
    if hanging == "compiler":
        monkeypatch.setenv("CXX", program)
    else:
        monkeypatch.setattr(toolchain, "ninja_program", lambda: program)
    monkeypatch.setenv("RESTRIDE_BUILD_TIMEOUT", "1")
    with pytest.raises(BuildError, match="did not finish in 1 s.*RESTRIDE_BUILD_TIMEOUT"):
        add_to_100(1)
    assert not (tmp_path / "pid").exists() or ends(tmp_path / "pid")  # A busy machine may not have started it.
    monkeypatch.delattr("subprocess.Popen")  # The next graph does not wait again.
    with pytest.raises(BuildError, match="did not finish in 1 s"):
        add_to_100(2)


def test_ctrl_c_ends_the_compiler_and_the_next_build_works(monkeypatch, tmp_path):
    def interrupt_once_compiling(process, timeout):
        while not (tmp_path / "pid").exists() and process.poll() is None:
            time.sleep(0.01)
        raise KeyboardInterrupt

    body = f"touch \"$TMPDIR/leftover\"; echo $$ > pid; mv pid '{tmp_path}/pid'; exec sleep 600"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("CXX", script(tmp_path / "cxx", body))
        patch.setattr("subprocess.Popen.communicate", interrupt_once_compiling)
        add_to_100(1)
    assert ends(tmp_path / "pid")
    assert add_to_100(1) == [101]


def test_no_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(BuildError, match="set TMPDIR"):
        add_to_100(1)


def test_odd_paths_are_inert(monkeypatch, tmp_path):
    odd = tmp_path / "a b$out:é'$(touch ran)\" #|"
    odd.mkdir()
    monkeypatch.setenv("CXX", script(odd / "c xx", f'exec {shlex.join(toolchain.cxx_command())} "$@"'))
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(odd / "ca\nche"))
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    assert add_to_100(1) == [101]
    assert Cache().usage()[0] == 1
    assert sorted(os.listdir(odd)) == ["c xx", "ca\nche"]


@pytest.mark.parametrize(
    "dtype, result, width",
    [(torch.float32, torch.float32, 28), (torch.float64, torch.float64, 14), (torch.bfloat16, torch.float64, 32)],
)
def test_part_of_a_broadcast_value_does_not_crash_the_optimizer(dtype, result, width, cpu_target):
    """GCC 12.2 crashed where a loop stored or widened part of a vector that held one loaded value in every lane."""

    def fn(x):
        return x[:, None, :, None].expand(-1, 26, -1, width).to(result).contiguous()

    with mock.patch.object(ninja, "compile_texts", wraps=ninja.compile_texts) as builds:
        agrees_with_eager(fn, torch.randn(384, 2).to(dtype))
    assert builds.called and not any("-O1" in call.args[0] for call in builds.call_args_list)


def test_a_crash_of_the_optimizer_is_built_around(monkeypatch, tmp_path):
    compiler = shlex.join(toolchain.cxx_command())
    crash = 'case "$*" in *-O2*-O1*) ;; *-O2*) echo "internal compiler error: Segmentation fault"; exit 1;; esac'
    monkeypatch.setenv("CXX", script(tmp_path / "crashing", f'{crash}\nexec {compiler} "$@"'))
    assert add_to_100(1, 2) == [101, 102]
