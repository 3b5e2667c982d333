"""What a killed process leaves is removed later, and what a running one holds is not."""

import contextlib
import errno
import fcntl
import multiprocessing
import os
import shlex
import signal
import tempfile
import time
from pathlib import Path

import pytest
from build_support import add_to_100, folder, script  # noqa: F401

from torch_backend.__main__ import main
from torch_backend._runtime import library, scratch, toolchain
from torch_backend._runtime.cache import Cache, default_folder

pytestmark = [pytest.mark.usual_build, pytest.mark.filterwarnings("error:restride", "ignore:.*fork:DeprecationWarning")]
SWEEPS = pytest.mark.parametrize(
    "sweep", [lambda: add_to_100(2), lambda: main(["cache", "clear"])], ids=["build", "clear"]
)


def temporaries():
    in_cache = [path for path in default_folder().glob("*") if path.suffix in (".partial", ".so")]
    return sorted([*Path(tempfile.gettempdir()).iterdir(), *in_cache])


@contextlib.contextmanager
def child(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def waiting_build(tmp_path):
    """A process whose compiler has started, and waits for the file `go`."""
    started, go = (shlex.quote(str(tmp_path / name)) for name in ("started", "go"))
    wait = f'touch "$TMPDIR/object" {started}; until [ -e {go} ]; do sleep 0.05; done'
    compiler = script(tmp_path / "cxx", f'{wait}; exec {shlex.join(toolchain.cxx_command())} "$@"')

    def work():
        os.environ["CXX"] = compiler
        assert add_to_100(1) == [101]

    try:
        with child(work) as process:
            while not (tmp_path / "started").exists():
                assert process.is_alive()
                time.sleep(0.01)
            yield process
    finally:
        (tmp_path / "go").touch()


@SWEEPS
def test_the_folder_of_a_killed_build_is_removed(sweep, tmp_path):
    with waiting_build(tmp_path) as process:
        process.kill()
        process.join()
        assert any(path.is_dir() for path in temporaries())
        sweep()
        assert temporaries() == []


@SWEEPS
def test_a_running_build_is_left_alone(sweep, tmp_path):
    with waiting_build(tmp_path) as process:
        before = temporaries()
        sweep()
        assert before and temporaries() == before
        (tmp_path / "go").touch()
        process.join(120)
        assert process.exitcode == 0


@SWEEPS
@pytest.mark.parametrize("stage", ["store", "load", "load from the cache folder"])
def test_the_file_of_a_process_killed_after_its_build_is_removed(stage, sweep):
    def die(*args):
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        if stage == "store":
            os.replace = die
            add_to_100(1)
        library.ctypes.CDLL = die
        Cache().prepare()
        library._open_copy(b"binary", "0" * 64, None if stage == "load" else default_folder())

    with child(work) as process:
        process.join(120)
    assert (process.exitcode, len(temporaries())) == (-signal.SIGKILL, 1)
    sweep()
    assert temporaries() == []


def test_other_names_stay(tmp_path):
    names = ["restride-verify-abcd1234", "restride-1000", "restride-12345678", "restride-build-my_notes"]
    for name in names:
        (tmp_path / name).mkdir()
    (tmp_path / "restride-build-my_notes.lock").symlink_to(tmp_path / "restride-1000")
    before = sorted(tmp_path.iterdir())
    scratch.sweep(tmp_path)
    assert sorted(tmp_path.iterdir()) == before


def test_a_sweep_between_creating_a_file_and_locking_it(monkeypatch):
    def sweep_first(*args):
        monkeypatch.setattr(fcntl, "flock", flock)
        scratch.sweep()
        assert temporaries() == []
        flock(*args)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", sweep_first)
    with scratch.build_folder() as held:
        scratch.sweep()
        assert temporaries() == [held, held.with_suffix(".lock")]


def test_a_file_system_without_locks_builds_and_sweeps_nothing(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch.build_folder() as held:
        assert add_to_100(1) == [101]
        assert held.is_dir()
