"""Find the compiler, ninja and our headers, and tell one installation from another, without running anything."""

import functools
import hashlib
import itertools
import os
import platform
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch_backend._target import cpu_info
from torch_backend.errors import BuildError

_INSTALL_CXX = "install GCC or Clang (`apt install g++`, `dnf install gcc-c++`), or set CXX to a C++17 compiler"


def cxx_command(flags: Sequence[str] = ()) -> tuple[str, ...]:
    """The C++ compiler, then `flags`, then any flags in CXX, which therefore win."""
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        for name in ("g++", "clang++", "c++"):
            if path := shutil.which(name):
                return (os.path.abspath(path), *flags)
        raise BuildError(f"no C++ compiler was found: {_INSTALL_CXX}")
    try:
        program, *words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise BuildError(f"CXX={chosen} is not a command ({error}): correct it or unset it") from None
    if not (path := shutil.which(program)):
        raise BuildError(f"the C++ compiler CXX={chosen} was not found: {_INSTALL_CXX}")
    wrapped = list(itertools.takewhile(lambda word: not word.startswith("-"), words))  # As in "ccache g++".
    return (os.path.abspath(path), *wrapped, *flags, *words[len(wrapped) :])


def has_compiler() -> bool:
    try:
        return bool(cxx_command())
    except BuildError:
        return False


def ninja_program() -> str:
    """The ninja installed with us, which is on PATH only in an activated environment, or else the one on PATH."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if path := (BIN_DIR and shutil.which("ninja", path=BIN_DIR)) or shutil.which("ninja"):
        return os.path.abspath(path)
    raise BuildError("ninja was not found: install it with `pip install ninja`")


def identity(command: Sequence[str]) -> str:
    """Changes when `command` could build something else: with its words, its programs, our headers or the platform."""
    parts: list[object] = [command, headers_digest(), platform.machine(), _libc_version()]
    for word in itertools.takewhile(lambda word: not word.startswith("-"), command):
        if path := shutil.which(word):
            status = os.stat(path)
            parts += [os.path.realpath(path), status.st_size, status.st_mtime_ns]
    if any(word.endswith("=native") for word in command):
        parts.append(cpu_info("flags", "Features") or platform.node())
    return ascii(parts)


@functools.cache
def include_folder() -> Path:
    """csrc/ is inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "csrc", package.parent / "csrc"):
        if folder.is_dir():
            return folder
    raise BuildError(f"the headers in {package / 'csrc'} are missing: install restride again")


@functools.cache
def headers_digest() -> str:
    return folder_digest(include_folder(), "*")


def folder_digest(folder: Path, pattern: str) -> str:
    """Of the names and contents of the files that match, at any depth."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob(pattern)):
        if path.is_file():
            digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()


@functools.cache
def _libc_version() -> tuple[str, str]:
    return platform.libc_ver()
