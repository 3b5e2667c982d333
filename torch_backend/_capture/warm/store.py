"""Where compiled graphs are kept: in our cache, and among torch's cache artifacts.

`torch.compiler.load_cache_artifacts` may run before restride is imported, and fails on a kind that it does not know.
So ours travel as AOTAutograd's kind, which it writes to a folder of torch's. That is the second place to look.
"""

import contextlib
import hashlib
import os
import pickle
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.compiler._cache import CacheArtifact, CacheArtifactManager

from torch_backend._ir import pickling
from torch_backend._observe.log import logger
from torch_backend._runtime.cache import Cache, read_private

_KIND, _PREFIX = "aot_autograd", "restride"
_DIGEST_BYTES = 32


class _Artifact(CacheArtifact):
    """Torch's own class for the kind takes a third of a second to import."""

    def populate_cache(self) -> None:
        """Never called: what is read has torch's class."""

    @staticmethod
    def type() -> str:
        return _KIND


def fetch(key: str) -> Any:
    """None if there is nothing whole under `key`."""
    for data in filter(None, _candidates(key)):
        if hashlib.sha256(data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
            _offer(key, data)
            return pickle.loads(data[_DIGEST_BYTES:])
    return None


def store(key: str, value: Any) -> None:
    try:
        cache, pickled = Cache("graph"), pickling.dumps(value)
    except Exception as error:
        logger.info("restride: a graph cannot be stored: %s", error)
        return
    data = hashlib.sha256(pickled).digest() + pickled
    cache.store([key], data)
    _offer(key, data)


def _candidates(key: str) -> Iterator[bytes | None]:
    yield Cache("graph").fetch(key)
    root = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir())
    for path in sorted((root / "aotautograd" / f"{_PREFIX}{key}").glob("*")):
        with contextlib.suppress(OSError):
            yield read_private(path, stat.S_IWOTH)  # Torch leaves the group to the umask.


def _offer(key: str, data: bytes) -> None:
    """For `torch.compiler.save_cache_artifacts`."""
    if (artifact := _Artifact(f"{_PREFIX}{key}", data)) not in CacheArtifactManager._seen_artifacts:
        CacheArtifactManager._seen_artifacts.add(artifact)
        CacheArtifactManager._new_cache_artifacts[_KIND].append(artifact)
