"""The saved-model file: an uncompressed zip, which `docs/saving.md` describes."""

import contextlib
import ctypes
import json
import os
import secrets
import zipfile
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, BinaryIO

import torch

from torch_backend._saved.memory_blocks import zeroed_blocks
from torch_backend.errors import ModelFileError, RestrideError

FORMAT = 2
_MANIFEST = "restride.json"
_CHUNK = 1 << 20  # Stays in the cache between the read, the checksum and the copy.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"restride: cannot save to {path}, which is a folder or a device")
    partial = os.path.join(os.path.dirname(path), f".restride-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(partial, os.stat(path).st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.filename == partial:
            error.filename = path
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def write(file: BinaryIO, manifest: Mapping[str, Any], members: Mapping[str, bytes | torch.Tensor]) -> None:
    """A tensor among `members` is a row of bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps({"format": FORMAT, **manifest}))
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data if isinstance(data, bytes) else _bytes_of(data))


def _bytes_of(row: torch.Tensor) -> memoryview:
    """Going through numpy would forbid resizing the model's storage for good."""
    return memoryview((ctypes.c_char * len(row)).from_address(row.data_ptr())).cast("B")


class Reader:
    """Every member is checked against its CRC as it is read."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest = json.loads(archive.read(_MANIFEST))
        self.read = archive.read

    def blocks(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """A copy in memory, since a mapped file could be changed or cut short while the model runs."""
        blocks = zeroed_blocks({name: self._archive.getinfo(name).file_size for name in names}, is_filled=True)
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(torch.get_num_threads()) as pool:
            members = [stack.enter_context(self._archive.open(name)) for name in blocks]
            list(pool.map(_fill, blocks.values(), members))
        return blocks


def _fill(block: torch.Tensor, member: IO[bytes]) -> None:
    view = _bytes_of(block)
    for start in range(0, len(view), _CHUNK):
        view[start : start + _CHUNK] = member.read(_CHUNK)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    with open(path, "rb") as file:
        begins_as_ours = _MANIFEST.encode() in file.read(64)
        try:
            with zipfile.ZipFile(file) as archive:
                reader = Reader(archive)
                if (version := reader.manifest["format"]) > FORMAT:
                    raise ModelFileError(
                        f"restride: {path} has format {version}, which is newer than this restride's {FORMAT}: "
                        "upgrade restride"
                    )
                yield reader
        except (RestrideError, MemoryError):
            raise
        except Exception as error:
            problem = "is truncated or damaged" if begins_as_ours else "is not a model from torch_backend.save"
            raise ModelFileError(f"restride: {path} {problem} ({type(error).__name__}: {error})") from error
