import ctypes
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from build_support import GENERIC, add_to_100, call, folder, forget, kernel, record_processes, script  # noqa: F401

from torch_backend._emit.source import Source
from torch_backend._runtime import build, cpu, host, ninja, toolchain
from torch_backend._runtime.cache import default_folder
from torch_backend._target import allowed_cores, cpu_target, cpu_target_names, usable_cores
from torch_backend.errors import BuildError

pytestmark = pytest.mark.usual_build

PARALLEL = kernel(
    """auto mark = +[](long long begin, long long end, void* out) { while (begin < end) ((char*)out)[begin++] = 1; };
    if (restride::host->threads() == 1) return mark(0, a[1], (void*)a[0]), 0;
    return restride::host->parallel_for(a[1], mark, (void*)a[0]), 0;"""
)


def marks_every_element(function):
    out = ctypes.create_string_buffer(64)
    return call(function, ctypes.addressof(out), 64) == 0 and out.raw == b"\1" * 64


def exit_codes(*workers):
    processes = [multiprocessing.get_context("fork").Process(target=worker) for worker in workers]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def test_a_graph_takes_one_ninja_run_and_a_file_for_each_core(monkeypatch):
    monkeypatch.setattr(build, "usable_cores", lambda: 2)
    started = record_processes(monkeypatch)
    assert add_to_100(1, 2, 3, 2, 4, 5) == [101, 102, 103, 102, 104, 105]
    assert len(started) == 1
    assert len(list(default_folder().glob("*.bin"))) == 2


def test_each_kernel_of_a_batch_is_found_again_without_a_process(monkeypatch):
    add_to_100(1, 2, 3, 4)
    forget()
    started = record_processes(monkeypatch)
    assert (add_to_100(3), add_to_100(4, 1), started) == ([103], [104, 101], [])
    assert (add_to_100(2, 9), len(started)) == ([102, 109], 1)


def test_no_sources_need_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cpu.load([], GENERIC) == []


def test_the_memo_follows_the_environment(monkeypatch, tmp_path):
    source, compiler = kernel("return VALUE;"), shlex.join(toolchain.cxx_command())
    for value in (1, 2):
        monkeypatch.setenv("CXX", f"{compiler} -DVALUE={value}")
        assert call(*cpu.load([source], GENERIC)) == value
    assert cpu.load([source], GENERIC)[0] is cpu.load([source], GENERIC)[0]
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "other"))
    cpu.load([source], GENERIC)
    assert len(list((tmp_path / "other").glob("*.key"))) == 1


def test_machines_with_different_cpus_do_not_share_binaries(monkeypatch):
    source = kernel("return WIDTH;")
    for width in (16, 64, 16):
        forget()
        monkeypatch.setattr(type(GENERIC), "flags", (f"-DWIDTH={width}",))
        assert call(*cpu.load([source], GENERIC)) == width


def test_native_flags_are_keyed_on_the_cpu(monkeypatch):
    before = [toolchain.identity(("g++", flag)) for flag in ("-march=native", "-mavx2")]
    monkeypatch.setattr(toolchain, "cpu_info", lambda *fields: "another")
    assert toolchain.identity(("g++", "-march=native")) != before[0]
    assert toolchain.identity(("g++", "-mavx2")) == before[1]


def test_an_upgraded_compiler_builds_again(monkeypatch, tmp_path):
    compiler = shlex.join(toolchain.cxx_command())
    for value in (1, 22):
        forget()
        monkeypatch.setenv("CXX", script(tmp_path / "cxx", f'exec {compiler} -DVALUE={value} "$@"'))
        assert call(*cpu.load([kernel("return VALUE;")], GENERIC)) == value


def test_changed_headers_build_again_from_an_odd_path(monkeypatch, tmp_path):
    headers = tmp_path / "a b$in:'é\"; touch x #"
    shutil.copytree(toolchain.include_folder(), headers)
    monkeypatch.setattr(toolchain, "include_folder", lambda: headers)
    monkeypatch.setattr(toolchain, "headers_digest", toolchain.headers_digest.__wrapped__)
    for value in (1, 2):
        forget()
        (headers / "value.h").write_text(f"#define VALUE {value}\n")
        assert call(*cpu.load([kernel("return VALUE;", before='#include "value.h"\n')], GENERIC)) == value


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_real_header_builds_for_the_best_target(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    text = '#include "cpu/kernel.h"\nextern "C" int RESTRIDE_KERNEL(const long long*) { return !!host; }'
    assert call(*cpu.load([Source.named_by_content(text)], cpu_target(cpu_target_names()[-1]))) == 1


def test_kernels_reach_libm_and_the_compilers_own_library():
    source = kernel("return __builtin_fmod(a[0], a[1]) + ((__int128)a[0] << 64) / ((__int128)a[1] << 64);")
    assert call(*cpu.load([source], GENERIC), 23, 5) == 3 + 4


def test_a_library_for_another_version_of_the_host_is_refused():
    text = 'extern "C" { bool restride_attach(void*) { return false; } int RESTRIDE_KERNEL() { return 0; } }'
    with pytest.raises(BuildError, match="another version"):
        cpu.load([Source.named_by_content(text)], GENERIC)


def test_threads_load_at_once():
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: add_to_100(0, n % 3), range(6))) == [[100, 100 + n % 3] for n in range(6)]


@pytest.mark.filterwarnings("error:restride")
def test_eight_processes_share_a_cache(monkeypatch):
    def worker():
        assert add_to_100(1, 2) == [101, 102]

    assert exit_codes(*[worker] * 8) == [0] * 8
    started = record_processes(monkeypatch)
    assert (add_to_100(1, 2), started) == ([101, 102], [])
    assert not list(default_folder().glob("*.partial"))


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    def worker():
        assert marks_every_element(function)
        assert call(*cpu.load([kernel("return restride::host->threads() == 1;")], GENERIC)) == (usable_cores() == 1)
        assert host._started_by_fork() == has_flags

    has_flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6] != "0"  # Some sandboxes give none.
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        (function,) = cpu.load([PARALLEL], GENERIC)
        assert marks_every_element(function)
        assert exit_codes(worker) == [0]
        assert call(*cpu.load([kernel("return restride::host->threads() == 1;")], GENERIC)) == (usable_cores() == 1)
    finally:
        torch.set_num_threads(threads)


def test_a_spawned_process_finds_the_cache_and_gives_compilers_every_core(tmp_path, monkeypatch):
    compiler = shlex.join(toolchain.cxx_command())
    count = f"env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc >> {shlex.quote(str(tmp_path / 'cores'))}"
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", f'{count}\nexec {compiler} "$@"'))
    add_to_100(1)
    code = "from build_support import *; print(add_to_100(1, 2), host._forked)"
    env = os.environ | {"OMP_PROC_BIND": "true", "PYTHONPATH": os.pathsep.join(sys.path)}
    with ninja.unbound():
        assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "[101, 102] False\n"
    assert (tmp_path / "cores").read_text().split() == [str(len(allowed_cores()))] * 3  # One is the runtime's.
