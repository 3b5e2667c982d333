"""Build cubins in this process, with the NVRTC that a CUDA build of torch ships. It needs no toolkit."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from torch_backend._emit.source import Source
from torch_backend._runtime import toolchain
from torch_backend._runtime.cache import Cache, make_key
from torch_backend.errors import BuildError

_LOG_CHARACTERS = 3000


@functools.cache
def library() -> ctypes.CDLL | None:
    if torch.version.cuda is None:
        return None
    major = torch.version.cuda.split(".")[0]
    name = f"libnvrtc.so.{major}"
    wheels = [Path(folder, "nvidia", part, "lib") for folder in sys.path for part in (f"cu{major}", "cuda_nvrtc")]
    for path in (name, *(str(folder / name) for folder in wheels)):  # Importing torch has usually loaded it.
        try:
            return ctypes.CDLL(path)
        except OSError:
            continue
    return None


def version(nvrtc: ctypes.CDLL) -> str:
    major, minor = c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def architectures(nvrtc: ctypes.CDLL) -> list[int]:
    count = c_int()
    nvrtc.nvrtcGetNumSupportedArchs(byref(count))
    nvrtc.nvrtcGetSupportedArchs(known := (c_int * count.value)())
    return list(known)


def build(nvrtc: ctypes.CDLL, sources: Sequence[Source], flags: Sequence[str], kind: str = "CUBIN") -> list[bytes]:
    """`kind` may also be "PTX"."""
    cache, identity = Cache(), ("nvrtc", version(nvrtc), toolchain.headers_digest(), *flags)
    cubins = []
    for source in sources:
        key = make_key(*identity, source.text)
        if (cubin := cache.fetch(key)) is None:
            cubin = _compile(nvrtc, source, flags, kind)
            cache.store([key], cubin)
        cubins.append(cubin)
    return cubins


def _compile(nvrtc: ctypes.CDLL, source: Source, flags: Sequence[str], kind: str) -> bytes:
    program = c_void_p()

    def result(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data.raw

    if code := nvrtc.nvrtcCreateProgram(byref(program), source.text.encode(), b"kernel.cu", 0, None, None):
        raise BuildError(f"NVRTC failed to start, with code {code}: reinstall torch, or install the CUDA toolkit")
    try:
        if code := nvrtc.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*map(os.fsencode, flags))):
            log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")[:_LOG_CHARACTERS]
            raise BuildError(f"NVRTC failed on {source.name}, with code {code}. It said:\n{log}")
        return result(kind)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
