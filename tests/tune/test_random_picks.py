"""Whichever values win a timing, the results are eager's."""

import random

import pytest
from program_checks import check_static, check_symbolic
from random_products import generate_with_products
from random_programs import generate

from torch_backend import _choices

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "always_generate")


def random_picks(seed):
    """Each decision, at its first mention, gets one of its first values or keeps the usual one."""

    class Picks(dict):
        def get(self, name, count):
            rng = random.Random(f"{seed} {name}")
            return self.setdefault(name, rng.randrange(count + 1) if name != "library" else count)

    return _choices.picking(Picks())


def seeds(purpose, count):
    return random.Random(purpose).sample(range(1 << 30), count)


@pytest.mark.parametrize("programs", [generate, generate_with_products])
def test_static(programs, cpu_target, long):
    seen = set()
    for seed in seeds(f"picks {cpu_target}", 16 if long else 1):
        with random_picks(seed) as offered:
            check_static(range(seed, seed + 4), large=True, generate=programs)
        seen |= {name for name, count in offered.items() if count}
    assert len(seen) >= (6 if long else 2)


@pytest.mark.parametrize("programs", [generate, generate_with_products])
def test_symbolic(programs, long):
    compared = 0
    for seed in seeds("symbolic picks", 40 if long else 2):
        with random_picks(seed):
            compared += check_symbolic(seed, large=seed % 2, generate=programs)
    assert compared


def test_a_transposes_block_is_not_the_staged_operand(monkeypatch):
    """With these picks both have 384 bytes, and only their names tell them apart."""
    monkeypatch.setenv("RESTRIDE_TARGET", "generic")
    with random_picks(21682787):
        check_static([21682790], large=True, generate=generate_with_products)
