"""Terms that exist only under conditions, and sums of a few of them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from torch_backend._ir.expr import Expr, apply, cases, where
from torch_backend._ir.view import Indices, reduction, unrolled
from torch_backend._symbolic.guesses import Guess, guess_zero
from torch_backend._symbolic.index import Extent, Ix, Size, hint, pick, total
from torch_backend._symbolic.node import find

_LARGEST_SETTING = 8  # Of a window's size, stride or dilation. A larger size is more likely a map's, and changes.

# An index that is not negative, which guards loads, or a true value, which does not.
Condition: TypeAlias = "Ix | Expr"


def combined(op: str, extents: Sequence[Extent], at: Callable[[Indices], Expr]) -> Expr:
    """As `reduction`, but a short window becomes plain arithmetic, which fuses like any other."""
    if taps := unrolled(extents):
        return functools.reduce(functools.partial(apply, op), map(at, taps))
    if not find(Guess, *extents) and unrolled([hint(extent) for extent in extents]):
        extents = list(map(_as_traced, extents))
    return reduction(op, extents, at)


def _as_traced(extent: Extent) -> Extent:
    """The same, with a guess that its small sizes keep their traced values. A window's seldom change."""
    sizes = find(Size, extent)
    guesses = [guess_zero(size - size.hint) for size in sizes if 0 < size.hint <= _LARGEST_SETTING]
    if len(guesses) < len(sizes):
        return extent
    return pick(total(filter(None, guesses)), hint(extent), extent)


def provided(conditions: Iterable[Condition], then: Expr, otherwise: Expr) -> Expr:
    """`then` where all conditions hold."""
    for condition in reversed(list(conditions)):
        then = where(condition, then, otherwise) if isinstance(condition, Expr) else cases(condition, then, otherwise)
    return then


def in_range(indices: Sequence[Ix], shape: Sequence[Extent]) -> list[Ix]:
    return [condition for k, extent in zip(indices, shape, strict=True) for condition in (k, extent - 1 - k)]
