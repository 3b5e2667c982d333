"""Simplified indices, and what ranges prove about them, against the same arithmetic on plain numbers."""

import itertools
import random

import numpy as np
import pytest

from torch_backend._ir.interpreter import evaluate
from torch_backend._symbolic.index import Axis, Size, stride_along
from torch_backend._symbolic.node import replace, substitute
from torch_backend._symbolic.ranges import bounds, decide, maximum, minimum, pick, reduced

M, N, K = Size("m", 2, 5), Size("n", 1, 7), Size("k", None, 3)


def random_index(rng, leaves, divisors, depth):
    """A function of the leaves' values and of the choosing functions, so that it runs on indices and on arrays."""
    if depth == 0:
        leaf, factor, constant = (
            rng.randrange(leaves),
            rng.choice((1, 1, -1, 2, 3, 4, 8)),
            rng.choice((0, 0, 1, -1, -5)),
        )
        return lambda values, ops: values[leaf] * factor + constant
    a, b, c = (random_index(rng, leaves, divisors, rng.randrange(depth)) for _ in range(3))
    d = rng.choice(divisors)
    return rng.choice(
        (
            lambda *v: a(*v) + b(*v),
            lambda *v: a(*v) - b(*v),
            lambda *v: a(*v) * d(v[0]) + b(*v),
            lambda *v: a(*v) // d(v[0]),
            lambda *v: (a(*v) + b(*v)) // d(v[0]),
            lambda *v: a(*v) % d(v[0]),
            lambda *v: (a(*v) + b(*v)) % d(v[0]),
            lambda *v: v[1][0](a(*v), b(*v)),
            lambda *v: v[1][1](a(*v), b(*v)),
            lambda *v: v[1][2](a(*v), b(*v), c(*v)),
        )
    )


def check_index(seed, symbolic):
    rng = random.Random(seed)
    extents = (M, N, M * N, M + 1, 2 * N, M - 2, M // 2, maximum(M - N, 0), 3, 4) if symbolic else (2, 3, 4, 6, 8)
    axes = [Axis(name, 0, rng.choice(extents)) for name in "ij"]
    divisors = [lambda v, d=d: d for d in (2, 3, 4, 6, 8, 12)]
    divisors += [
        lambda v: v[2],
        lambda v: v[3],
        lambda v: v[2] * v[3],
        lambda v: 2 * v[3],
        lambda v: v[2] + 1,
    ] * symbolic
    formula = random_index(rng, rng.choice((2, 2, 4, 5)) if symbolic else 2, divisors, 4)
    if symbolic and rng.random() < 0.3:  # An extent: sizes alone.
        formula = lambda v, ops, f=formula: f((v[3], v[2], *v[2:]), ops)  # noqa: E731
    index = formula((*axes, M, N, K), (maximum, minimum, pick))
    for values in itertools.product((2, 3, 4, 9), (1, 2, 5), (-7, 2)) if symbolic else [(2, 1, 0)]:
        sizes, context = dict(zip((M, N, K), values)), f"seed {seed}: {index} over {[a.stop for a in axes]} at {values}"
        got = evaluate(index, axes, sizes)
        if not got.size:
            continue
        plain = np.maximum, np.minimum, lambda condition, a, b: np.where(condition >= 0, a, b)
        assert (got == formula((*np.indices(got.shape), *values), plain)).all(), context
        low, high = bounds(index)
        assert low is None or evaluate(low, (), sizes) <= got.min(), context
        assert high is None or evaluate(high, (), sizes) >= got.max(), context
        assert decide(index) is None or ((got >= 0) == decide(index)).all(), context
        assert ((evaluate(reduced(index), axes, sizes) >= 0) == (got >= 0)).all(), context
        if (stride := stride_along(index, axes[1])) is not None:
            assert (np.diff(got) == evaluate(stride, (), sizes)).all(), context
    if got.size:  # Substitution simplifies again, with what is then known.
        flipped = substitute(index, {axes[0]: axes[0].stop - 1 - axes[0]})
        assert (evaluate(flipped, axes, sizes) == got[::-1]).all(), context
        assert (evaluate(replace(index, sizes), [replace(axis, sizes) for axis in axes], {}) == got).all(), context


@pytest.mark.parametrize("symbolic", [False, True])
def test_indices_against_brute_force(symbolic, long):
    for seed in range(5_000 if long else 120 if symbolic else 1000):
        check_index(seed, symbolic)


def test_a_reshape_and_its_inverse_cancel():
    i = Axis("i", 0, M * N * 4)
    assert (i // (4 * N) * N + i // 4 % N) * 4 + i % 4 is i


def test_ranges_remove_a_division():
    i, j = Axis("i", 0, M), Axis("j", 0, N)
    assert ((i * N + j) // N, (i * N + j) % N) == (i, j)
