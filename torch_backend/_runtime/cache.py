"""The disk cache: keys to binaries.

A binary is stored once, under its own SHA-256, and each key is a small file that names it. So kernels that were built
together share a file, and damage of any kind reads as a miss. Files appear by rename, so readers need no locks.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_backend._runtime import scratch
from torch_backend._runtime.settings import positive_number
from torch_backend.errors import warn

_DEFAULT_MEGABYTES = 1024
_BLOCK = 4096
_SHARED = stat.S_IWGRP | stat.S_IWOTH
_LEDGER = "restride.usage"  # One byte for each block stored, so that a store need not list the folder.
_OURS = re.compile(r"[0-9a-f]{64}\.(key|graph|bin)(\.\w+\.partial)?")  # The folder may hold the user's files too.
_unsaved: dict[tuple[Path, str], bytes] = {}  # Stands in for a folder that cannot be used.
_warned: set[Path] = set()
_swept: set[Path] = set()  # Once a process, since the folder may be slow to list.


def make_key(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def default_folder() -> Path:
    if chosen := os.environ.get("RESTRIDE_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(base):
        return Path(base, "restride")
    return Path(tempfile.gettempdir(), f"restride-{os.geteuid()}")  # A user with no home.


class Cache:
    """The cache that the environment names. A fault of the folder costs one warning, and never raises.

    `kind` is the suffix of its keys: "key" for kernels, and "graph" for whole graphs.
    """

    def __init__(self, kind: str = "key") -> None:
        self._kind = kind
        self.folder = default_folder()
        self.limit = int(positive_number("RESTRIDE_CACHE_MB", _DEFAULT_MEGABYTES) * 2**20)
        self._binaries: dict[str, bytes] = {}

    def fetch(self, key: str) -> bytes | None:
        if (self.folder, key) in _unsaved:
            return _unsaved[self.folder, key]
        try:
            self._check_private()
            name = self._read(f"{key}.{self._kind}").decode(errors="replace")
            if name not in self._binaries:
                if not _OURS.fullmatch(name) or _name_of(binary := self._read(name)) != name:
                    return None
                self._binaries[name] = binary
            return self._binaries[name]
        except OSError:
            return None  # If the folder is at fault, the store that follows says so.

    def store(self, keys: Sequence[str], binary: bytes) -> None:
        """Make each of `keys` find `binary`."""
        name = _name_of(binary)
        try:
            self.prepare()
            if self.folder not in _swept:
                _swept.add(self.folder)
                scratch.sweep(self.folder)
            self._write(name, binary)
            for key in keys:
                self._write(f"{key}.{self._kind}", name.encode())
            if self._charge(_blocks(len(binary)) + len(keys)) * _BLOCK > self.limit:
                self._trim(self.limit * 3 // 4)
        except OSError as error:
            _unsaved.update(((self.folder, key), binary) for key in keys)
            deleted_just_now = isinstance(error, FileNotFoundError) and str(error.filename).endswith(".partial")
            if not deleted_just_now and self.folder not in _warned:
                _warned.add(self.folder)
                warn(
                    f"cannot use the cache at {self.folder}: {error.strerror or error}. New kernels are kept for this "
                    "process only. Set RESTRIDE_CACHE_DIR to a folder with free space that only you can write to."
                )

    def prepare(self) -> None:
        """Create the folder. Raises OSError if that fails, or if it is not private."""
        if not self.folder.is_dir():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_private()

    def usage(self) -> tuple[int, int]:
        """How many kernels the folder holds, and in how many bytes."""
        files = self._files()
        return sum(path.suffix == ".key" for _, _, path in files), sum(size for _, size, _ in files)

    def clear(self) -> None:
        """Remove our files and no others, with what killed builds left. Raises OSError if an entry stays."""
        for _, _, path in self._files():
            path.unlink(missing_ok=True)
        scratch.sweep(self.folder)
        scratch.sweep()
        (self.folder / _LEDGER).unlink(missing_ok=True)

    def _check_private(self) -> None:
        _require_private(self.folder.stat())

    def _read(self, name: str) -> bytes:
        return read_private(self.folder / name)

    def _write(self, name: str, data: bytes) -> None:
        with scratch.file(f"{name}.", ".partial", self.folder) as (file, partial):
            file.write(data)
            file.flush()
            os.replace(partial, self.folder / name)

    def _charge(self, blocks: int) -> int:
        """Add to the ledger, and return its total."""
        try:
            with open(self.folder / _LEDGER, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as ledger:
                ledger.write(bytes(blocks))
                return ledger.tell()
        except FileNotFoundError:
            return 0

    def _trim(self, budget: int) -> None:
        kept = total = 0
        for _, size, path in sorted(self._files(), reverse=True):
            total += size
            if total > budget:
                path.unlink(missing_ok=True)
            else:
                kept = total
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.folder / _LEDGER, kept // _BLOCK)

    def _files(self) -> list[tuple[int, int, Path]]:
        """Time of last use, size on disk and path of each of our files."""
        files = []
        for path in self.folder.glob("*"):
            if _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, _blocks(status.st_size) * _BLOCK, path))
        return files


def read_private(path: Path, forbidden: int = _SHARED) -> bytes:
    with open(path, "rb") as file:
        _require_private(os.fstat(file.fileno()), forbidden)  # The open file's: the folder may have been swapped.
        with contextlib.suppress(OSError):
            os.utime(file.fileno())  # The least recently used go first.
        return file.read()


def _name_of(binary: bytes) -> str:
    return f"{hashlib.sha256(binary).hexdigest()}.bin"


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _require_private(status: os.stat_result, forbidden: int = _SHARED) -> None:
    """The cache holds code that we run, so nobody but the user and root may be able to change it."""
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError("it belongs to another user")
    if status.st_mode & forbidden:
        raise PermissionError("other users can write to it (`chmod go-w` ends that)")
