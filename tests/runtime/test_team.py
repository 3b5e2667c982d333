"""The runtime's threads and their scratch memory."""

import os
import subprocess
import sys

import pytest
from build_support import GENERIC, call, folder  # noqa: F401

from torch_backend._emit.source import Source
from torch_backend._runtime import cpu
from torch_backend._target import usable_cores

pytestmark = pytest.mark.usual_build


def native(before, body):
    return Source.named_by_content(
        f'#include "runtime/team.h"\nusing namespace restride;\n{before}\n'
        f'extern "C" int RESTRIDE_KERNEL(const i64* a) {{ {body} }}'
    )


# Each of two tasks waits for the other, so it ends only if two threads take part.
MEET = """static int meet(const i64* arrived, Shares shares) {
  for (Share share; shares.take(share);) {
    __atomic_fetch_add((i64*)arrived, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(arrived, __ATOMIC_SEQ_CST) < 2) libc::yield();
  }
  return 0;
}"""
MEETING = native(MEET, "i64 arrived = 0; return host->run(meet, &arrived, nullptr, 2, 2, 1), arrived;")
SLEEPERS = native(
    MEET + 'extern "C" int pthread_join(unsigned long, void**); static Seat seats[3]; static Team team{seats, 3};',
    """unsigned long threads[3];
    auto follow = [](void* own) -> void* { return team.follow((i64)own), nullptr; };
    for (i64 n = 1; n < 3; n++) libc::create_thread(threads + n, nullptr, follow, (void*)n);
    for (i64 n = 1; n < 3; n++) while (!__atomic_load_n(&seats[n].is_asleep, __ATOMIC_SEQ_CST)) libc::yield();
    i64 arrived = 0;
    run_task(meet, &arrived, &team, 2, 2, 1);
    const bool is_undisturbed = seats[2].is_asleep && !seats[2].job;
    team.dismiss();
    for (i64 n = 1; n < 3; n++) pthread_join(threads[n], nullptr);
    return arrived == 2 && is_undisturbed;""",
)
FORKS = """import os, signal, sys, torch
torch.set_num_threads(2)
def meets():
    from test_team import GENERIC, MEETING, call, cpu
    assert call(*cpu.load([MEETING], GENERIC)) == 2
def in_a_child(work):
    if not os.fork():
        signal.alarm(200), work(), os._exit(0)
    assert os.wait()[1] == 0
in_a_child(lambda: (meets(), in_a_child(meets)))
import test_team
in_a_child(meets), meets(), in_a_child(meets)
"""


def python(code):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=600)


def test_followers_sleep_and_a_job_wakes_only_those_it_needs():
    assert call(*cpu.load([SLEEPERS], GENERIC)) == 1


@pytest.mark.skipif(usable_cores() == 1, reason="kernels then run on the calling thread")
def test_a_process_uses_threads_whenever_it_was_forked():
    python(FORKS)


def test_scratch_is_allocated_once():
    source = native(
        """#include "runtime/scratch.h"
        static int allocations;
        static void* counted(i64 bytes) { return allocations++, __builtin_malloc(bytes); }""",
        """const Host* usual = host;
        Host counting = *host;
        counting.allocate = counted, counting.borrow = Scratch::borrow, counting.give_back = Scratch::give_back;
        host = &counting, allocations = 0;
        {
          Heap<char> first(a[0]), second(a[1]);
          __builtin_memset(first.aligned(), 1, a[0]), __builtin_memset(second.aligned(), 2, a[1]);
          if (first.aligned()[0] != 1 || first.aligned()[a[0] - 1] != 1) allocations = -1;
        }
        return host = usual, allocations;""",
    )
    (function,) = cpu.load([source], GENERIC)
    counts = [call(function, *sizes) for sizes in [(50_000, 70_000)] * 3 + [(9, 9), (9, 20 << 20), (70_000, 50_000)]]
    assert min(counts[:2]) > 0 and counts[2:] == [0, 0, 1, 0]
