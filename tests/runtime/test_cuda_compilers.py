"""Emitted text builds for real GPUs, with nvcc and with NVRTC, and makes good use of them."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch
from cases import cases_jobs
from cuda_support import kernel_of, permutation, reader, require_nvcc, softmax
from support import compile_recorded

from benchmarks.workloads import SETS
from torch_backend._emit.cuda import emit
from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import ARITHMETIC, COMPARISONS, MATH, Check, Failure, apply, const, where
from torch_backend._ir.view import scan
from torch_backend._runtime import cuda
from torch_backend._runtime.cuda import compilers, nvrtc
from torch_backend._schedule.cuda import schedule
from torch_backend._target import CudaTarget
from torch_backend.errors import BuildError

INTEGER_ONLY = {"quot", "rem", "and", "or", "xor", "not", "shl", "shr"}
FLOAT_ONLY = MATH | {"div", "sqrt", "floor", "ceil", "trunc", "round", "copysign"}
BINARY = (
    COMPARISONS
    | INTEGER_ONLY - {"not"}
    | set("add sub mul div min max copysign pow atan2 fmod hypot nextafter".split())
)
SYMBOLIC = ("pad_reflect", "resize_rope", "broadcast_batch_norm_nchw", "broadcast_masked_softmax", "transpose_5d")


def emitted(kernel):
    return emit(schedule(kernel, CudaTarget()))


def every_operation():
    """Rank-0 kernels, so that each operation is compiled once."""
    values = []
    for dtype in (torch.int32, torch.int64, torch.float32, torch.float64):
        x = reader(NAMES[dtype], (3,), dtype)
        for op in sorted((ARITHMETIC | COMPARISONS | MATH) - (INTEGER_ONLY if dtype.is_floating_point else FLOAT_ONLY)):
            values.append(apply(op, *map(x, range(3 if op == "fma" else 2 if op in BINARY else 1))))
    flag = reader("flag", (1,), torch.bool)(0)
    for dtype in NAMES:
        x = reader(NAMES[dtype], (3,), dtype)(0)
        values += [x.to(other) for other in NAMES] + [where(flag, x, const(-3, dtype))]
        values.append(scan("or" if dtype == torch.bool else "max", 300, 7, lambda r, d=dtype: at_least_32_bits(r, d)))
    values.append(Check(flag, ~flag, Failure(ValueError, '100% "wrong" \\ {}'), (flag.to(torch.int64),)))
    return [
        emitted(kernel_of((), lambda some=values[n : n + 120]: some, [()] * 120)) for n in range(0, len(values), 120)
    ]


def at_least_32_bits(index, dtype):
    x = reader(NAMES[dtype], (300,), dtype)(index)
    return x if dtype == torch.bool else x + 0


@pytest.fixture(scope="module")
def workloads():
    """Each benchmark workload's source. Nothing is built or run."""
    found = {}

    def keep(compiled, target, device):
        found[name] = [source for _, source in compiled]
        return [lambda *words: 0] * len(compiled)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESTRIDE_TARGET", "cuda-emulator")
        patch.setattr(cuda, "load", keep)
        for workload, dynamic in [*((name, False) for name in SETS["main"]), *((name, True) for name in SYMBOLIC)]:
            name, (fn, args) = workload + " (symbolic)" * dynamic, SETS["main"][workload](1)
            compile_recorded(fn, dynamic, {"strict": True})[0](*args)
    assert len(found) == len(SETS["main"]) + len(SYMBOLIC)
    return found


def nvcc(sources, architecture, folder, *flags):
    (folder / "all.cu").write_text("".join({source.name: source.text for source in sources}.values()))
    command = [require_nvcc(), *compilers.flags(CudaTarget(architecture)), *flags, "all.cu"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0 and "warning" not in ran.stderr, ran.stderr[:3000]
    return ran.stderr


@pytest.mark.parametrize("architecture", [80, 90])
def test_workloads_build_without_spills(request, tmp_path, architecture):
    require_nvcc()
    workloads = request.getfixturevalue("workloads")
    sources = [source for some in workloads.values() for source in some]
    log = nvcc(sources, architecture, tmp_path, "-cubin", "--keep", "--resource-usage")
    spills = dict(re.findall(r"properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill stores", log))
    functions = dict(re.findall(r"\.entry (\w+)\((.*?)^}", (tmp_path / "all.ptx").read_text(), re.S | re.M))
    for name, some in workloads.items():
        for source in some:
            for function in map(source.function, range(len(source.signatures))):
                assert spills[function] == "0", name
                assert not re.search(r"\b(div|rem)\.[su]\d", functions[function]), f"{name} divides integers"
    for name in ("pad_reflect", "resize_rope", "broadcast_gate_7x7", "broadcast_masked_softmax", "transpose_2d"):
        assert re.search(r"st\.global\.v4\.[ufb]32", functions[workloads[name][-1].function(0)]), name


def test_atomic_updates_build(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", "cuda-emulator")
    fn, (args,) = cases_jobs.scatters_of_every_width()
    compiled, record = compile_recorded(fn)
    compiled(*args)
    nvcc([code.source for code in record.kernels], 80, tmp_path, "-cubin", "--keep")
    text = (tmp_path / "all.ptx").read_text()
    assert all(f"atom.global.{op}" in text for op in ("add.f32", "add.f64", "add.u64", "cas.b32", "cas.b64"))


def test_every_operation_builds_and_none_is_contracted(tmp_path):
    x = reader("x", (3,))
    product_plus = emitted(kernel_of((), lambda: x(0) * x(1) + x(2)))
    nvcc([*every_operation(), product_plus], 75, tmp_path, "-cubin", "--keep")
    text = (tmp_path / "all.ptx").read_text().split(f".entry {product_plus.name}")[1].split(".entry")[0]
    assert "mul.rn.f32" in text and "fma" not in text


def built(source, architecture=90):
    (cubin,) = compilers.cubins([source], CudaTarget(architecture), lambda cubin, name: cubin)
    assert cubin.startswith(b"\x7fELF") and source.function(0).encode() in cubin
    return cubin


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RESTRIDE_CUDA_COMPILER", raising=False)


def test_nvcc_builds_once_for_each_architecture(own_cache, monkeypatch):
    assert require_nvcc() == compilers.compiler_name()
    source = emitted(permutation((64, 64), (1, 0)))
    cubins = built(source, 80), built(source, 90)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert (built(source, 80), built(source, 90)) == cubins and cubins[0] != cubins[1]


@pytest.fixture
def with_nvrtc(monkeypatch):
    """A CPU build of torch has none, so the toolkit's stands in."""
    if nvrtc.library() is None:
        folder = Path(require_nvcc()).resolve().parents[1]
        if not (found := sorted(folder.glob("lib*/libnvrtc.so.*"))):
            pytest.skip("the toolkit has no NVRTC")
        for builtins in folder.glob("lib*/libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(str(found[0]))
        monkeypatch.setattr(nvrtc, "library", lambda: library)


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_device_newer_than_the_compiler_gets_ptx(own_cache, with_nvrtc, compiler, monkeypatch):
    require_nvcc()
    monkeypatch.setenv("RESTRIDE_CUDA_COMPILER", compiler)
    source = emitted(permutation((64, 64), (1, 0)))
    (text,) = compilers.cubins([source], CudaTarget(990), lambda text, name: text.decode())
    assert f".entry {source.function(0)}" in text and int(re.search(r"\.target sm_(\d+)", text)[1]) >= 90


def test_nvrtc_alone_builds_the_workloads(own_cache, with_nvrtc, workloads, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(compilers, "find_nvcc", lambda: None)
    assert all(built(sources[-1]) for sources in workloads.values())


def test_nvrtc_builds_the_same_text_through_the_cache(own_cache, with_nvrtc, monkeypatch):
    monkeypatch.setattr(compilers, "find_nvcc", lambda: None)
    sources = [*every_operation(), emitted(softmax((64, 4096), reader("x", (64, 4096)), 1))]
    cubins = [built(source) for source in sources]
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert [built(source) for source in sources] == cubins
    assert compilers.compiler_name().startswith("NVRTC")


def test_nvrtc_stands_in_for_a_broken_toolkit(own_cache, with_nvrtc, monkeypatch, tmp_path):
    (broken := tmp_path / "nvcc").write_text("#!/bin/sh\necho unsupported gpu architecture; exit 1\n")
    broken.chmod(0o700)
    monkeypatch.setattr(compilers, "find_nvcc", lambda: str(broken))
    with pytest.warns(UserWarning, match="(?s)restride: building with torch's NVRTC.*unsupported gpu") as warned:
        built(emitted(permutation((64, 64), (1, 0))))
        built(emitted(permutation((64, 32), (1, 0))))
    assert len(warned) == 1
    with pytest.raises(BuildError, match="NVRTC failed"):
        built(emitted(permutation((64, 64), (1, 0))), architecture=7)


def test_a_missing_or_misspelt_compiler_is_a_clear_error(own_cache, monkeypatch):
    source = emitted(permutation((64, 64), (1, 0)))
    monkeypatch.setattr(compilers, "find_nvcc", lambda: None)
    monkeypatch.setattr(nvrtc, "library", lambda: None)
    with pytest.raises(BuildError, match="install a CUDA build of torch"):
        built(source)
    monkeypatch.setenv("RESTRIDE_CUDA_COMPILER", "clang")
    with pytest.raises(BuildError, match="neither nvcc nor nvrtc"):
        built(source)
