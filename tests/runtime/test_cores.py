"""Build jobs and threads follow the CPU affinity and the container's quota."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from build_support import GENERIC, add_to_100, folder, record_processes  # noqa: F401

from torch_backend import _target
from torch_backend._emit.source import Source
from torch_backend._runtime import cpu, ninja
from torch_backend._runtime.cache import default_folder
from torch_backend._target import allowed_cores, cpu_target, usable_cores

pytestmark = pytest.mark.usual_build

PARTS = Source.named_by_content("""#include "cpu/kernel.h"
extern "C" int RESTRIDE_KERNEL(const long long*) {
  using namespace restride;
  return host->run([](const i64*, Shares s) { return (int)s.count; }, nullptr, nullptr, 99, 99, 1);
}
""")


@pytest.fixture
def container(monkeypatch, tmp_path):
    """A function that puts the process in these cgroups, on a machine of 64 cores."""

    def enter(groups, files):
        for name, text in {"own": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(_target, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_target, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_target, "allowed_cores", lambda: set(range(64)))
    return enter


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    "groups, files, cores",
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/", {"cpu.max": "rubbish"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "200000 50000", "pod/a:b/cpu.max": "800000 100000"}, 4),
        ("0::/pod/a", {"pod/cpu.max": "max 100000", "pod/a/cpu.max": "200000 100000"}, 2),
        ("1:cpu:/", version_1("cpu", -1), 64),
        ("2:cpuset:/other\n1:cpu:/a/b\n0::/", version_1("cpu/a", 500_000) | version_1("cpu/other", 100_000), 5),
        ("1:cpu,cpuacct:/docker/id", version_1("cpu,cpuacct", 200_000), 2),
        ("1:cpuacct,cpu:/docker/id", version_1("cpu", 200_000), 2),
    ],
)
def test_the_least_quota_counts(groups, files, cores, container):
    container(groups, files)
    assert usable_cores() == cores


def test_a_system_without_cgroups(container):
    assert usable_cores() == 64


def test_the_target_and_the_build_follow_the_quota(container, monkeypatch):
    container("0::/", {"cpu.max": "300000 100000"})
    started = record_processes(monkeypatch)
    assert add_to_100(*range(5)) == [100, 101, 102, 103, 104]
    assert (started[0][1], len(list(default_folder().glob("*.bin")))) == ("-j3", 3)
    assert cpu_target.__wrapped__("generic").cores == 3


def test_kernels_leave_the_pool_asleep_on_one_core(container):
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for quota, threads in ((100_000, 1), (800_000, 3)):
            container("0::/", {"cpu.max": f"{quota} 100000"})
            assert cpu.load([PARTS], GENERIC)[0]() == threads
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(usual)


def test_a_pinned_thread_does_not_speak_for_the_process():
    def pinned():
        os.sched_setaffinity(0, {min(allowed_cores())})
        return usable_cores()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pinned).result() == usable_cores()


def test_a_pinned_process_has_one_core():
    pin = f"import os; os.sched_setaffinity(0, {{{min(allowed_cores())}}})"
    code = f"{pin}; from torch_backend._target import cpu_target; print(cpu_target('generic').cores)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ninja.unbound():
        assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1\n"


@pytest.mark.parametrize(
    "sharers, quota, kilobytes",
    [
        (("0", "0", "0-63"), 64, (32, 1024, 32 << 10)),
        (("0,32", "0,32", "0-3,32-35"), 64, (16, 512, 256 << 10)),  # SMT, and eight last caches.
        (("0", "0-3", "0-63"), 64, (32, 256, 32 << 10)),  # A cluster.
        (("0,64", "0,64", "0-127"), 64, (32, 1024, 32 << 10)),  # The siblings are not this process's.
        (("0,32", "0,32", "0-63"), 1, (32, 1024, 16 << 10)),
        (("", "rubbish", "0-63"), 64, (32, 1024, 32 << 10)),
    ],
)
def test_caches_are_divided_among_their_cores(sharers, quota, kilobytes, container, monkeypatch, tmp_path):
    files = {"cpu.max": f"{quota} 1"}
    for level, (size, cores) in enumerate(zip(("32K", "1024K", "32768K"), sharers), 1):
        fields = {"type": "Unified", "level": level, "size": size, "shared_cpu_list": cores}
        files |= {f"cpu0/cache/index{level}/{name}": text for name, text in fields.items()}
    container("0::/", files)
    monkeypatch.setattr(_target, "_PROCESSORS", tmp_path)
    target = cpu_target.__wrapped__("generic")
    assert (target.l1_bytes >> 10, target.l2_bytes >> 10, target.last_cache_bytes >> 10) == kilobytes
