"""Load a shared library from its bytes."""

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path

from torch_backend._runtime import scratch
from torch_backend._runtime.cache import Cache
from torch_backend.errors import BuildError

Function = Callable[..., int]  # A kernel: from its buffers' addresses and its sizes to a status.

_libraries: dict[bytes, ctypes.CDLL] = {}


def open_library(binary: bytes) -> ctypes.CDLL:
    """Map a private copy: the cache's own file could be truncated while mapped, which would crash the process."""
    if binary not in _libraries:
        digest = hashlib.sha256(binary).hexdigest()
        try:
            library = _open_copy(binary, digest, None)
        except OSError as error:
            try:  # The temporary folder may be mounted noexec.
                cache = Cache()
                cache.prepare()
                library = _open_copy(binary, digest, cache.folder)
            except OSError:
                raise BuildError(
                    f"cannot load a kernel ({error}): check that CXX builds for this machine, and that TMPDIR has "
                    "free space and is not mounted noexec"
                ) from error
        _libraries.setdefault(binary, library)
    return _libraries[binary]


def _open_copy(binary: bytes, digest: str, folder: Path | None) -> ctypes.CDLL:
    # dlopen takes a path that it has seen before for the same library, so the name must follow the content.
    with scratch.file(f"restride-{digest[:24]}-", ".so", folder) as (file, path):
        file.write(binary)
        file.flush()
        return ctypes.CDLL(str(path))
