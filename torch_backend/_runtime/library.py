"""Load a shared library from its bytes."""

import ctypes
import hashlib
import tempfile
from pathlib import Path

from torch_backend._runtime.cache import Cache
from torch_backend.errors import BuildError

_libraries: dict[str, ctypes.CDLL] = {}


def open_library(binary: bytes) -> ctypes.CDLL:
    """Map a private copy: the cache's own file could be truncated while mapped, which would crash the process."""
    digest = hashlib.sha256(binary).hexdigest()
    if digest not in _libraries:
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
        _libraries.setdefault(digest, library)
    return _libraries[digest]


def _open_copy(binary: bytes, digest: str, folder: Path | None) -> ctypes.CDLL:
    # dlopen takes a path that it has seen before for the same library, so the name must follow the content.
    with tempfile.NamedTemporaryFile(prefix=f"restride-{digest[:24]}-", suffix=".so", dir=folder) as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
