"""Whatever happens to the cache costs at most a warning and a rebuild."""

import errno
import os
import shlex
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from build_support import add_to_100, folder, forget, record_processes, script  # noqa: F401

from torch_backend._runtime import library, toolchain
from torch_backend._runtime.cache import Cache, default_folder, make_key

pytestmark = [pytest.mark.usual_build, pytest.mark.filterwarnings("error:restride")]
KEY = make_key("example")


def warns_once_and_works(reason):
    with pytest.warns(UserWarning, match=f"^restride: cannot use the cache.*{reason}.*RESTRIDE_CACHE_DIR") as caught:
        assert add_to_100(7) == [107]
        Cache().store([KEY], b"binary")
    assert (len(caught), Cache().fetch(KEY)) == (1, b"binary")


def test_keys_keep_their_parts_apart():
    assert len({make_key("ab", "c"), make_key("a", "bc"), make_key("abc"), make_key("\udcff")}) == 4


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", "~/mine")
    assert default_folder() == tmp_path / "mine"
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert default_folder() == tmp_path / "xdg/restride"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert default_folder() == tmp_path / ".cache/restride"


def test_it_is_private_under_any_umask():
    umask = os.umask(0)
    try:
        Cache().store([KEY], b"binary")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in default_folder().iterdir()} == {0o600}
    assert stat.S_IMODE(default_folder().stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o770, 0o777, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(mode):
    Cache().store([make_key("old")], b"planted")
    default_folder().chmod(mode)
    before = sorted(default_folder().iterdir())
    assert Cache().fetch(make_key("old")) is None
    warns_once_and_works("other users can write")
    assert sorted(default_folder().iterdir()) == before


@pytest.mark.parametrize("pattern", ["*.key", "*.bin"])
def test_a_file_that_others_can_write_is_not_read(pattern):
    Cache().store([KEY], b"binary")
    next(default_folder().glob(pattern)).chmod(0o666)
    assert Cache().fetch(KEY) is None


def test_another_users_folder_is_not_used(monkeypatch):
    default_folder().mkdir(mode=0o700)
    if os.geteuid() == 0:
        os.chown(default_folder(), 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    warns_once_and_works("another user")


def test_a_file_in_the_folders_place():
    default_folder().write_text("mine")
    warns_once_and_works("File exists")
    assert default_folder().read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_cache_is_still_read(code, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    def mkstemp(suffix, prefix, parent, real=tempfile.mkstemp):
        return (refuse if parent == default_folder() else real)(suffix, prefix, parent)

    Cache().store([make_key("old")], b"old")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(*((os, "replace", refuse) if code == errno.ENOSPC else (tempfile, "mkstemp", mkstemp)))
    warns_once_and_works(os.strerror(code))
    assert Cache().fetch(make_key("old")) == b"old"
    assert not list(default_folder().glob("*.partial"))


@pytest.mark.parametrize("pattern", ["*.key", "*.bin"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\xff" + data[-8:]]
)
def test_a_damaged_entry_is_built_again(pattern, damage, monkeypatch):
    add_to_100(1)
    (path,) = default_folder().glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert add_to_100(1) == [101]  # What is loaded already does not depend on the file.
    started = record_processes(monkeypatch)
    for _ in range(2):
        forget()
        assert (add_to_100(1), len(started)) == ([101], 1)


def test_deleted_during_a_build_and_after_it(monkeypatch, tmp_path):
    Cache().store([KEY], b"binary")
    body = f'rm -r "$RESTRIDE_CACHE_DIR"; exec {shlex.join(toolchain.cxx_command())} "$@"'
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", body))
    assert add_to_100(1) == [101]
    assert Cache().usage()[0] == 1
    shutil.rmtree(default_folder())
    assert add_to_100(1, 2) == [101, 102]


def test_deleted_during_a_store(monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (shutil.rmtree(default_folder()), replace(*paths)))
    Cache().store([KEY], b"binary")
    assert Cache().fetch(KEY) == b"binary"


def test_the_cap_removes_the_least_recently_used_and_only_ours(monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_MB", "1")
    default_folder().mkdir(mode=0o700)
    (default_folder() / "weights.bin").write_bytes(bytes(2 << 20))
    Cache().store([KEY], b"in use")
    for number in range(40):
        for path in default_folder().iterdir():  # The clock may be too coarse to order what follows.
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert Cache().fetch(KEY) == b"in use"
        Cache().store([make_key(str(number))], bytes([number]) * 100_000)
        assert Cache().usage()[1] <= 1 << 20
    assert (Cache().fetch(make_key("0")), Cache().fetch(make_key("39"))) == (None, bytes([39]) * 100_000)
    Cache().clear()
    assert os.listdir(default_folder()) == ["weights.bin"]


def test_a_noexec_temporary_folder_loads_from_the_cache_folder(monkeypatch):
    def dlopen(path):
        if Path(path).parent == Path(tempfile.gettempdir()):
            raise OSError("failed to map segment from shared object")
        return real(path)

    real = library.ctypes.CDLL
    monkeypatch.setattr(library.ctypes, "CDLL", dlopen)
    monkeypatch.setattr(library, "_libraries", {})
    assert add_to_100(1) == [101]
    assert not list(default_folder().glob("*.so"))
