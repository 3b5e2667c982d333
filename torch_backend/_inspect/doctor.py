"""Check each thing that restride needs from a machine, and say how to fix what is wrong."""

import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

import torch
import torch.nn.functional as F

from torch_backend._emit.source import Source
from torch_backend._runtime import ninja, toolchain
from torch_backend._runtime.build import cpu_recipe
from torch_backend._runtime.cache import Cache
from torch_backend._runtime.cuda.compilers import compiler_name
from torch_backend._target import CpuTarget, cpu_target, target_for, usable_cores
from torch_backend.errors import Rejected, RestrideError

_OLDEST_TORCH, _NEWEST_TORCH = (2, 11), (2, 14)
_PROBE = Source.named_by_content('#include "cpu/kernel.h"\nextern "C" int RESTRIDE_KERNEL() { return 0; }\n')


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str


def examine() -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "torch": _torch,
        "backend": _entry_point,
        "compiler": _compiler,
        "ninja": lambda: _version_of(toolchain.ninja_program(), fix="run `pip install --force-reinstall ninja`"),
        "target": _target,
        "cache": _cache,
        "build": _build,
        "kernel": lambda: _test_kernel("cpu"),
        "gpu": _gpu,
    }
    broken: set[str] = set()
    for subject, check in checks.items():
        if subject in ("build", "kernel") and broken - {"torch", "cache"}:
            yield Finding(subject, False, "not tried: fix the problems above first")
            continue
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "restride: cannot use the cache")  # It has a finding of its own.
                text = check()
        except (RestrideError, Rejected) as error:
            broken.add(subject)
            text = str(error)
        except Exception as error:  # A doctor that stops at a surprise hides the findings after it.
            broken.add(subject)
            text = f"{type(error).__name__}: {error}"
        yield Finding(subject, subject not in broken, text)


def describe_cache(cache: Cache) -> str:
    kernels, size = cache.usage()
    return f"{cache.folder}: {kernels} kernels in {size / 2**20:.1f} MB, of at most {cache.limit / 2**20:g} MB"


def _torch() -> str:
    if not _OLDEST_TORCH <= tuple(map(int, torch.__version__.split(".")[:2])) <= _NEWEST_TORCH:
        oldest, newest = (".".join(map(str, version)) for version in (_OLDEST_TORCH, _NEWEST_TORCH))
        raise RestrideError(f"{torch.__version__} is not supported: install a torch from {oldest} to {newest}")
    threads, cores = torch.get_num_threads(), usable_cores()
    advice = f", more than the affinity or quota can run: set OMP_NUM_THREADS={cores}" if threads > cores else ""
    return f"{torch.__version__}, {threads} threads{advice}"


def _entry_point() -> str:
    if not metadata.entry_points(group="torch_dynamo_backends", name="restride"):
        raise RestrideError("torch.compile cannot find the name 'restride': run `pip install .` in restride's checkout")
    return f"restride {metadata.version('restride')}"


def _compiler() -> str:
    return _version_of(*toolchain.cxx_command(), fix="install GCC or Clang again, or set CXX to another compiler")


def _version_of(*command: str, fix: str) -> str:
    try:
        answer = subprocess.check_output([*command, "--version"], stdin=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError) as error:
        raise RestrideError(f"{shlex.join(command)} does not run: {fix}\n{error}") from error
    first_line = answer.decode(errors="replace").partition("\n")[0]
    return f"{shlex.join(command)}: {first_line}"


def _target() -> str:
    target = target_for(torch.device("cpu"))
    if not isinstance(target, CpuTarget):
        return f"{target.name}, a slow tool for tests (unset RESTRIDE_TARGET for speed)"
    caches = " / ".join(str(size >> 10) for size in (target.l1_bytes, target.l2_bytes, target.last_cache_bytes))
    return f"{target.name}, {target.vector_bytes * 8}-bit vectors, {target.cores} cores, caches of {caches} KB"


def _cache() -> str:
    cache = Cache()
    try:
        cache.prepare()
        with tempfile.TemporaryFile(dir=cache.folder, buffering=0) as file:
            file.write(os.urandom(1 << 16))
    except OSError as error:
        raise RestrideError(
            f"{cache.folder}: {error.strerror or error}. Each process will build its kernels again. "
            "Set RESTRIDE_CACHE_DIR to a folder with free space that only you can write to."
        ) from error
    return describe_cache(cache)


def _build() -> str:
    """Past the cache, where the test kernel may be from a day when the compiler worked."""
    target = target_for(torch.device("cpu"))
    recipe = cpu_recipe(target if isinstance(target, CpuTarget) else cpu_target("generic"))
    ninja.compile_texts(recipe.command, [_PROBE.text], recipe.suffix, recipe.libraries)
    return f"the headers in {toolchain.include_folder()} compile"


def _test_kernel(device: str) -> str:
    def example(x: torch.Tensor) -> torch.Tensor:
        return F.pad(x.t(), (1, 2)) * 2 + 1

    x = torch.randn(300, 200, device=device)
    compiled = torch.compile(example, backend="restride", options={"strict": True})
    if not torch.equal(compiled(x), example(x)):
        raise RestrideError("a test kernel differs from eager: try another compiler (CXX), and report this as a bug")
    return "a test kernel agrees with eager"


def _gpu() -> str:
    if torch.version.cuda is None:
        return "none: this torch is built without CUDA (for an NVIDIA GPU, install a CUDA build of torch)"
    if not torch.cuda.is_available():
        return "none found (if there is one, check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES)"
    gpu = f"{torch.cuda.get_device_name()} ({target_for(torch.device('cuda')).name})"
    return f"{gpu}, built by {compiler_name()}: {_test_kernel('cuda')}"
