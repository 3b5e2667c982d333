"""Temporary files and folders that a later process removes if their owner is killed.

The owner holds an `flock`, which the system releases however a process ends. So what can be locked is abandoned.
"""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":  # The package must import there, though it builds nothing.
    import fcntl

# A build folder's lock, a library's copy, and a cache entry being written. Other names may be the user's.
_OURS = re.compile(r"restride-build-\w{8}\.lock|restride-[0-9a-f]{24}-\w{8}\.so|[0-9a-f]{64}\.(key|bin)\.\w+\.partial")


@contextlib.contextmanager
def file(prefix: str, suffix: str, parent: Path | None = None) -> Iterator[tuple[BinaryIO, Path]]:
    """A new private file, open for writing, and its path."""
    while True:
        descriptor, name = tempfile.mkstemp(suffix, prefix, parent)
        with open(descriptor, "wb") as opened:
            try:
                with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept either.
                    fcntl.flock(opened, fcntl.LOCK_EX)
                if os.path.exists(name):  # Or else a sweep came before the lock.
                    yield opened, Path(name)
                    return
            finally:
                _remove(Path(name))


@contextlib.contextmanager
def build_folder() -> Iterator[Path]:
    """A new private folder. Its lock is a file beside it, since NFS does not share the locks of folders."""
    sweep()
    with file("restride-build-", ".lock") as (_, lock):
        folder = lock.with_suffix("")
        folder.mkdir(mode=0o700)
        yield folder


def sweep(parent: Path | None = None) -> None:
    """Remove what this user's killed processes left in `parent`, or in the temporary folder. Never raises."""
    with contextlib.suppress(OSError):
        parent = parent or Path(tempfile.gettempdir())
        for name in filter(_OURS.fullmatch, os.listdir(parent)):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(parent / name)


def _remove_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            _remove(path)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.suffix == ".lock":
        shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        if path.with_suffix("").exists():  # An orphaned compiler still writes there, so a later sweep tries again.
            return
    path.unlink(missing_ok=True)
