"""Seeded random products, with layout ops before and after them, in fenced memory and under AddressSanitizer."""

import os
import random
import subprocess
import sys

import pytest
import torch
from narrow_support import ERROR, error, narrowed, products
from program_checks import check_static, check_symbolic
from random_products import generate_with_products
from torch import nn

from torch_backend._runtime import toolchain
from torch_backend._schedule.cpu.tuning import TUNING

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "always_generate")


def seeds(purpose, count):
    return random.Random(purpose).sample(range(1 << 30), count)


def check_in_batches(chosen, **settings):
    for start in range(0, len(chosen), 6):
        check_static(chosen[start : start + 6], generate=generate_with_products, **settings)


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_static(cpu_target, long):
    check_in_batches(seeds(f"static {cpu_target}", 150 if long else 6))


def test_large(cpu_target, long):
    check_in_batches(seeds(f"large {cpu_target}", 48 if long else 3), large=True)


def test_small_blocks(cpu_target, long, describe_cpu, monkeypatch):
    describe_cpu(cores=64, l1_bytes=2048, l2_bytes=8192)
    monkeypatch.setitem(vars(TUNING), "deepest_slab", 16)
    monkeypatch.setitem(vars(TUNING), "most_keys", 12)
    check_in_batches(seeds(f"blocks {cpu_target}", 72 if long else 6))


def test_symbolic(cpu_target, long):
    chosen = seeds(f"symbolic {cpu_target}", 60 if long else 3)
    assert sum(check_symbolic(seed, generate=generate_with_products) for seed in chosen) >= len(chosen) / 2


@torch.no_grad()
def test_narrow_layers_in_small_blocks(cpu_target, long, describe_cpu):
    describe_cpu(cores=64, l1_bytes=2048, l2_bytes=8192)
    if cpu_target != "avx2" and not long:
        pytest.skip("the other targets are for --long")
    for seed in seeds(f"narrow {cpu_target}", 20 if long else 1):
        pick = random.Random(seed).randint
        inputs, hidden, outputs = pick(64, 300), pick(64, 200), pick(32, 100)
        inner, last = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        convolution = nn.Conv1d(inputs, outputs, pick(2, 5), pick(1, 2), padding=2)

        def fn(x, layers=(inner, last, convolution)):
            return layers[1](layers[0](x)), layers[1](layers[0](x[:1])), layers[2](x.t()[None])

        compiled, record = narrowed(fn, "int4")
        x = torch.randn(pick(2, 70), inputs)
        limit = 1.5 * ERROR["int4"]  # The error of one short row scatters around its mean.
        assert all(error(*pair) < limit for pair in zip(compiled(x), fn(x))) and len(products(record)) == 5


def test_under_address_sanitizer(long):
    """It sees a kernel's own buffers, which no fence surrounds."""
    compiler = toolchain.cxx_command(())[0]
    names = "libasan.so", "libstdc++.so"  # It must find the second at start-up, or torch's exceptions abort.
    found = [subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip() for name in names]
    if not all(map(os.path.isabs, found)) or "clang" in compiler:
        pytest.skip("GCC's libasan is not installed")
    settings = {
        "CXX": f"{compiler} -fsanitize=address",
        "LD_PRELOAD": " ".join(found),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    chosen = "not sanitizer and not generic" if long else "avx2 and blocks"
    command = [sys.executable, "-m", "pytest", __file__, "-x", "-s", "-p", "no:cacheprovider", "-k", chosen]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:5000]
