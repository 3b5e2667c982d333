"""What kernels are compiled for: a CPU's features and caches, or a GPU's architecture."""

import contextlib
import ctypes
import functools
import itertools
import math
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from torch_backend.errors import Rejected, RestrideError

LINE_BYTES, PAGE_BYTES = 64, 4096  # The units in which a CPU caches, and within which it prefetches by itself.
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


class _InstructionSet(NamedTuple):
    vector_bytes: int
    registers: int
    flags: tuple[str, ...]  # The compiler's. The macro picks a header in csrc/cpu/isa.h.
    extensions: dict[str, str]  # Each with the system's name for it. They are written in assembly, and need no flag.


_INSTRUCTION_SETS = {
    "generic": _InstructionSet(16, 16, (), {}),
    "avx2": _InstructionSet(32, 16, (*_AVX2_FLAGS, "-DRS_AVX2"), {"avx_vnni": "avx_vnni"}),
    "avx512": _InstructionSet(64, 32, (*_AVX512_FLAGS, "-DRS_AVX512"), {"vnni": "avx512_vnni", "bf16": "avx512_bf16"}),
    "neon": _InstructionSet(16, 32, ("-DRS_NEON",), {"dot": "asimddp"}),
}
_SMALL_POOL = 4  # Threads. A saved model may be run on few, and so has products that are blocked for these too.
_MOST_CACHE_A_CORE = 16 << 20  # A virtual machine reports the whole socket's last cache, which it shares.
_EMULATOR = "cuda-emulator"
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class CpuTarget:
    """`features` are an instruction set and then some of its extensions.

    `l1_bytes` and `l2_bytes` are one core's share, and `last_cache_bytes` is what all the `cores` have between them.
    """

    features: tuple[str, ...]
    l1_bytes: int
    l2_bytes: int
    last_cache_bytes: int
    cores: int
    lookahead_bytes: int  # How far to prefetch ahead of a straight run, or 0 to leave it to the hardware.
    pools: tuple[int, ...] = ()  # The numbers of threads that products are blocked for, if not just the cores.
    has_libraries: bool = True  # Whether torch's are there to call.

    @property
    def name(self) -> str:
        return "+".join(self.features)

    @property
    def vector_bytes(self) -> int:
        return _INSTRUCTION_SETS[self.features[0]].vector_bytes

    @property
    def flags(self) -> tuple[str, ...]:
        return _INSTRUCTION_SETS[self.features[0]].flags

    @property
    def registers(self) -> int:
        return _INSTRUCTION_SETS[self.features[0]].registers

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    @property
    def table_length(self) -> int:
        """The most 32-bit values that stay in the first cache beside a row."""
        return self.l1_bytes // 8


@dataclass(frozen=True)
class CudaTarget:
    architecture: int = 80
    multiprocessors: int = 108
    emulated: bool = False

    @property
    def name(self) -> str:
        return _EMULATOR if self.emulated else f"sm_{self.architecture}"


Target = CpuTarget | CudaTarget


def target_for(device: torch.device) -> Target:
    """The target that runs kernels on `device`'s tensors here and now. The stages ask their `Context` instead."""
    if device.type == "cuda" and torch.version.hip is None:
        if os.environ.get("RESTRIDE_TARGET") == _EMULATOR and not torch.cuda.is_available():  # Fake tensors.
            return CudaTarget(emulated=True)
        gpu = torch.cuda.get_device_properties(device)
        return CudaTarget(gpu.major * 10 + gpu.minor, gpu.multi_processor_count)
    if device.type != "cpu":
        raise Rejected(f"the {device.type} device is not supported", "move the model to the CPU or to an NVIDIA GPU")
    name = os.environ.get("RESTRIDE_TARGET") or widest_target(cpu_target_names()[-1])
    if name == _EMULATOR:
        return CudaTarget(emulated=True)
    if not can_run(name):
        known = ", ".join(dict.fromkeys((*cpu_target_names(), *map(widest_target, cpu_target_names()), _EMULATOR)))
        raise RestrideError(f"RESTRIDE_TARGET={name} cannot run on this machine; choose from {known}")
    target, threads = cpu_target(name), torch.get_num_threads()  # Dynamo guards on the second.
    return replace(target, pools=(threads,)) if threads < target.cores else target


def saved_target(name: str) -> CpuTarget:
    """For a saved model. This machine must be one that `can_build` it, and need not be able to run it."""
    target = cpu_target(name)
    return replace(target, pools=(_SMALL_POOL, target.cores)) if target.cores > _SMALL_POOL else target


def can_build(name: str) -> bool:
    """Whether it names a target of this machine's architecture."""
    base, *extensions = name.split("+")
    return base in family_of_targets() and {*extensions} <= _INSTRUCTION_SETS[base].extensions.keys()


def can_run(name: str, target: str | None = None) -> bool:
    """Whether this machine has all the features of `name`, and with a `target`, whether that allows them too."""
    base, *extensions = name.split("+")
    limit, *allowed = (target or widest_target(cpu_target_names()[-1])).split("+")
    if limit not in cpu_target_names() or base not in cpu_target_names()[: cpu_target_names().index(limit) + 1]:
        return False
    return {*extensions} <= {*widest_target(base).split("+")[1:]} and (base != limit or {*extensions} <= {*allowed})


def preference(name: str) -> tuple[int, int]:
    """Larger for the faster of two targets."""
    base, *extensions = name.split("+")
    return [*_INSTRUCTION_SETS].index(base), len(extensions)


def widest_target(base: str) -> str:
    """An instruction set with all the extensions that this processor has."""
    extensions = _INSTRUCTION_SETS[base].extensions
    return "+".join([base, *(name for name, flag in extensions.items() if flag in _cpu_flags())])


def with_all_extensions(base: str) -> str:
    return "+".join([base, *_INSTRUCTION_SETS[base].extensions])


def family_of_targets() -> tuple[str, ...]:
    """The instruction sets of this machine's architecture, weakest first."""
    return ("generic", "avx2", "avx512") if platform.machine() in ("x86_64", "AMD64") else cpu_target_names()


@functools.cache
def cpu_target_names() -> tuple[str, ...]:
    """The instruction sets that this machine can run, weakest first."""
    if platform.machine() in ("aarch64", "arm64"):  # NEON is always there, whether torch reports SVE or nothing.
        return "generic", "neon"
    wider = {"AVX2": ("avx2",), "AVX512": ("avx2", "avx512")}
    return "generic", *wider.get(torch.backends.cpu.get_cpu_capability(), ())


@functools.cache
def cpu_target(name: str) -> CpuTarget:
    cores = usable_cores()
    shares = _cache_shares(cores)
    l1, l2 = shares.get(1, 32 << 10), shares.get(2, 1 << 20)
    last = min(cores * shares[3] if 3 in shares else 8 * l2, cores * _MOST_CACHE_A_CORE)
    lookahead = PAGE_BYTES // 2 if cpu_info("vendor_id") == "GenuineIntel" else 0  # It is known to pay only there.
    return CpuTarget(tuple(name.split("+")), l1, l2, last, cores, lookahead)


def library_speed(dtype: torch.dtype, target: CpuTarget) -> int:
    """How many times the float32 rate the processor's dot products in `dtype` reach in the library."""
    speeds = {
        ("avx512", torch.bfloat16): {"amx_bf16": 8, "avx512_bf16": 2},
        ("avx512", torch.int8): {"amx_int8": 16},
        ("avx512", torch.float16): {"amx_fp16": 8},
        ("neon", torch.bfloat16): {"bf16": 2},
    }.get((target.features[0], dtype), {})
    return max((speeds[flag] for flag in speeds if flag in _cpu_flags() and target.has_libraries), default=1)


@functools.cache
def _cpu_flags() -> list[str]:
    return (cpu_info("flags", "Features") or "").split()


def usable_cores() -> int:
    """How many cores this process can keep busy, under its CPU affinity and its container's quota."""
    return min([len(allowed_cores()), *_quotas()])


def allowed_cores() -> set[int]:
    """The process's CPU affinity. Under OMP_PROC_BIND a thread has only one core, but OpenMP knows the rest."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    found = os.sched_getaffinity(0) | os.sched_getaffinity(os.getpid())
    for openmp in (ctypes.CDLL(torch._C.__file__), ctypes.pythonapi):  # Torch's own, and one in LD_PRELOAD.
        for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
            members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, members)
            found.update(members)
    return found


def _quotas() -> Iterator[int]:
    """The CPU limits of this process's cgroups and their ancestors, rounded up to whole cores."""
    try:
        lines = os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # Version 1, or 2.
        group = Path(path.lstrip("/"))
        # A container may have its own group mounted as the root, and then the longer paths do not exist.
        for mount, folder in itertools.product({controllers, controllers and "cpu"}, (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max", or -1.
                quota, period = map(int, " ".join((_CGROUPS / mount / folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def cpu_info(*fields: str) -> str | None:
    """What the system tells of the first processor, under the first of `fields` that it has."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith(fields)), None)
    except OSError:
        return None


def _cache_shares(cores: int) -> dict[int, int]:
    """One core's bytes of data by cache level, where the system tells. SMT siblings and clusters share a cache."""
    shares, allowed = {}, allowed_cores()
    for cache in (_PROCESSORS / f"cpu{min(allowed)}" / "cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((cache / field).read_text().strip() for field in ("type", "level", "size"))
            if kind != "Instruction":
                sharers = min(len(_sharers(cache) & allowed) or 1, cores)
                shares[int(level)] = (int(size.removesuffix("K")) << 10) // sharers
    return shares


def _sharers(cache: Path) -> set[int]:
    """From a list such as "0-3,8"."""
    try:
        runs = [run.split("-") for run in (cache / "shared_cpu_list").read_text().split(",")]
        return {core for run in runs for core in range(int(run[0]), int(run[-1]) + 1)}
    except (OSError, ValueError):
        return set()
