"""Conditions on sizes that held in tracing, and under which a rule has a faster formula for the same value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch_backend._symbolic.extents import to_sympy
from torch_backend._symbolic.index import Extent, Index, Size, decide, divide_exactly, hint, pick, terms_of
from torch_backend._symbolic.node import find, replace

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Guess(Size):
    """0 where the condition holds, and else -1. What tests it must be right for every launch if it is taken for -1.

    Where it holds, each atom in `equal` has the extent that is paired with it.
    """

    equal: tuple[tuple[Index, Extent], ...]


def guess_nonnegative(x: Extent) -> Extent:
    """A condition that implies `x >= 0`."""
    return x if decide(x) is not None else -1 if hint(x) < 0 else Guess(to_sympy(pick(x, 0, -1)), -1, 0, ())


def guess_zero(x: Extent) -> Guess | None:
    """None unless `x` was 0 in tracing, and that can be solved for one of its atoms."""
    for monomial, factor in terms_of(x) if hint(x) == 0 else ():
        if len(monomial) == 1:
            (atom,) = monomial
            value = divide_exactly(factor * atom - x, factor)
            if value is not None and atom not in find(Index, value):
                return Guess(to_sympy(pick(x, pick(-x, 0, -1), -1)), -1, 0, ((atom, value),))
    return None


def assuming(root: T, guesses: Sequence[Guess]) -> T:
    root = replace(root, dict.fromkeys(guesses, 0))
    equal = [pair for guess in guesses for pair in guess.equal]
    while equal:  # In a chain of resizes, one's extent is given in terms of another's.
        (atom, value), *rest = equal
        root, equal = replace(root, {atom: value}), [(other, replace(x, {atom: value})) for other, x in rest]
    return root


def as_guessed(root: T) -> T:
    """What is computed for sizes like the traced ones, for judging its cost."""
    return replace(root, dict.fromkeys(find(Guess, root), 0))


def without_guesses(root: T) -> T:
    return replace(root, dict.fromkeys(find(Guess, root), -1))
