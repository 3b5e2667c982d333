"""Terms that exist only under conditions, and sums of a few of them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from torch_backend._ir.expr import Expr, apply, cases, where
from torch_backend._ir.view import Indices, reduction
from torch_backend._symbolic.index import Extent, Ix

# An index that is not negative, which guards loads, or a true value, which does not.
Condition: TypeAlias = "Ix | Expr"
_MOST_UNROLLED = 27  # 5 x 5, and 3 x 3 x 3.


def unrolled(extents: Sequence[Extent]) -> list[Indices] | None:
    """Every index of a window, in order, if it is static and short."""
    static = [extent for extent in extents if isinstance(extent, int)]
    if len(static) == len(extents) and 0 < math.prod(static) <= _MOST_UNROLLED:
        return list(itertools.product(*map(range, static)))
    return None


def combined(op: str, extents: Sequence[Extent], at: Callable[[Indices], Expr]) -> Expr:
    """As `reduction`, but a short window becomes plain arithmetic, which fuses like any other."""
    taps = unrolled(extents)
    return functools.reduce(functools.partial(apply, op), map(at, taps)) if taps else reduction(op, extents, at)


def provided(conditions: Iterable[Condition], then: Expr, otherwise: Expr) -> Expr:
    """`then` where all conditions hold."""
    for condition in reversed(list(conditions)):
        then = where(condition, then, otherwise) if isinstance(condition, Expr) else cases(condition, then, otherwise)
    return then


def in_range(indices: Sequence[Ix], shape: Sequence[Extent]) -> list[Ix]:
    return [condition for k, extent in zip(indices, shape, strict=True) for condition in (k, extent - 1 - k)]
