"""Random programs on every target. A failure prints the program; a stray access ends the run with a fault."""

import shutil

import pytest
import torch
from program_checks import check_compiled, check_static, check_symbolic

from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._target import cpu_target_names

TARGETS = ("avx512", "avx2", "generic", "cuda-emulator", "neon")


@pytest.fixture(params=TARGETS)
def seeds(request, monkeypatch, long):
    """Chooses the target. Gives a function from the counts of the quick and the long form to seeds of its own."""
    if request.param not in (*cpu_target_names(), "cuda-emulator"):
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv("RESTRIDE_TARGET", request.param)
    first, threads = 100_000 * TARGETS.index(request.param), torch.get_num_threads()
    torch.set_num_threads(3)
    yield lambda start, quick, full: range(first + start, first + start + (full if long else quick))
    torch.set_num_threads(threads)


def batches(seeds, size):
    return [seeds[n : n + size] for n in range(0, len(seeds), size)]


@pytest.mark.optimized
def test_static(seeds):
    for batch in batches(seeds(0, 20, 700), 10):
        check_static(batch)


@pytest.mark.optimized
def test_static_and_large(seeds):
    for batch in batches(seeds(10_000, 5, 150), 5):
        check_static(batch, large=True)


def test_past_the_caches(seeds, tiny_cache):
    for batch in batches(seeds(50_000, 5, 150), 5):
        check_static(batch, large=True)


def test_looking_ahead(seeds, describe_cpu):
    describe_cpu(l2_bytes=256, lookahead_bytes=16)
    for batch in batches(seeds(70_000, 10, 300), 10):
        check_static(batch)


def test_tactics_meant_for_longer_loops(seeds, monkeypatch):
    monkeypatch.setitem(vars(TUNING), "least_joined_blocks", 0)
    monkeypatch.setitem(vars(TUNING), "aligned_row", 2)
    for batch in batches(seeds(60_000, 10, 300), 10):
        check_static(batch)


def test_cases_that_share_their_values(seeds, monkeypatch):
    monkeypatch.setitem(vars(TUNING), "most_copied_values", 0)
    for batch in batches(seeds(80_000, 5, 300), 5):
        check_static(batch)


def test_symbolic(seeds):
    chosen = seeds(20_000, 6, 300)
    assert sum(check_symbolic(seed, large=seed % 6 == 0) for seed in chosen) > len(chosen)


@pytest.mark.optimized
def test_through_torch_compile(seeds):
    for seed in seeds(30_000, 3, 100):
        check_compiled(seed, dynamic=seed % 3 == 0, large=seed % 10 == 9)


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")
@pytest.mark.optimized
def test_built_by_clang(seeds, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    for batch in batches(seeds(40_000, 8, 160), 8):
        check_static(batch)


def test_fewer_joined_rows_than_lanes(cpu_target, monkeypatch):
    monkeypatch.setitem(vars(TUNING), "least_joined_blocks", 0)
    monkeypatch.setitem(vars(TUNING), "aligned_row", 2)
    check_static([160_056])
