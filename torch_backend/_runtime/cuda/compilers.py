"""Build cubins with nvcc where there is a toolkit, and otherwise with torch's NVRTC.

For a device that the compiler does not know, the result is PTX for the newest that it does. The driver compiles that.
"""

import ctypes
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from torch_backend._emit.source import Source
from torch_backend._runtime import toolchain
from torch_backend._runtime.build import Recipe, build
from torch_backend._runtime.cuda import nvrtc
from torch_backend._target import CudaTarget
from torch_backend.errors import BuildError, warn

Loaded = TypeVar("Loaded")
_failed: set[str] = set()


def cubins(sources: Sequence[Source], target: CudaTarget, load: Callable[[bytes, str], Loaded]) -> list[Loaded]:
    """`load(cubin, source.name)` for each source."""
    nvcc, library = _compilers()
    if nvcc:
        try:
            known = _nearest(target, _architectures_of(nvcc))
            return build(
                Recipe((nvcc, "-ptx" if known != target else "-cubin", *flags(known, known != target)), ".cu"),
                sources,
                load,
            )
        except BuildError as error:  # A toolkit may be too old for the GPU, or too new for the driver or for g++.
            if library is None:
                raise
            _failed.add(nvcc)
            warn(f"building with torch's NVRTC instead of {nvcc} (RESTRIDE_CUDA_COMPILER=nvrtc skips the try): {error}")
    assert library is not None
    known = _nearest(target, nvrtc.architectures(library))
    built = nvrtc.build(library, sources, flags(known, known != target), "PTX" if known != target else "CUBIN")
    return [load(cubin, source.name) for cubin, source in zip(built, sources, strict=True)]


def compiler_name() -> str:
    nvcc, library = _compilers()
    return f"NVRTC {nvrtc.version(library)}" if library and not nvcc else str(nvcc)


def _nearest(target: CudaTarget, known: Sequence[int]) -> CudaTarget:
    """A device that is older than all that are known is left for the compiler to refuse."""
    return replace(
        target, architecture=max((n for n in known if n <= target.architecture), default=target.architecture)
    )


@functools.cache
def _architectures_of(nvcc: str) -> list[int]:
    listing = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True).stdout
    return [int(number) for number in re.findall(rb"compute_(\d+)", listing)]


def flags(target: CudaTarget, as_ptx: bool = False) -> tuple[str, ...]:
    unused_variables = "--diag-suppress=177"
    return (
        f"-arch={'compute' if as_ptx else 'sm'}_{target.architecture}",
        "-std=c++17",
        "-fmad=false",
        unused_variables,
        f"-I{toolchain.include_folder()}",
    )


def find_nvcc() -> str | None:
    homes = [home for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")) if home]
    folders = [*(os.path.join(home, "bin") for home in homes), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    path = shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))
    return path and os.path.abspath(path)


def _compilers() -> tuple[str | None, ctypes.CDLL | None]:
    chosen = os.environ.get("RESTRIDE_CUDA_COMPILER", "")
    if chosen not in ("", "nvcc", "nvrtc"):
        raise BuildError(f"RESTRIDE_CUDA_COMPILER={chosen} is neither nvcc nor nvrtc: correct it or unset it")
    nvcc, library = None if chosen == "nvrtc" else find_nvcc(), None if chosen == "nvcc" else nvrtc.library()
    if not (nvcc or library):
        raise BuildError(
            f"{chosen or 'a CUDA compiler'} was not found: install a CUDA build of torch, which has NVRTC, or the CUDA "
            "toolkit, with nvcc on PATH or under CUDA_HOME"
        )
    return None if library and (nvcc in _failed or not _has_ninja()) else nvcc, library


def _has_ninja() -> bool:
    try:
        return bool(toolchain.ninja_program())
    except BuildError:
        return False
