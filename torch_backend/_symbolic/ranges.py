"""What ranges prove about indices, and the constructors that simplify by them. Nothing here adds a guard."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch_backend._symbolic.index import (
    Axis,
    Div,
    Extent,
    Index,
    Ix,
    Lookup,
    Pick,
    Size,
    divide_exactly,
    grouped,
    is_fixed,
    long_divide,
    product,
    terms_of,
    total,
)

T = TypeVar("T")
Bounds = tuple["Extent | None", "Extent | None"]
_CASE_SPLITS = 4  # A proof doubles with each choice that it opens.


def _remembered(x: Index, compute: Callable[[Any], T]) -> T:
    if compute.__name__ not in x.__dict__:
        x.__dict__[compute.__name__] = compute(x)
    return x.__dict__[compute.__name__]


def nonnegative(x: Ix | None) -> bool:
    """Whether `x >= 0` is proven for all sizes and all values of its axes."""
    if x is None or isinstance(x, int):
        return x is not None and x >= 0
    return _remembered(x, _prove_nonnegative) if x.fixed else nonnegative(bounds(x)[0])


def negative(x: Ix) -> bool:
    high = bounds(x)[1]
    return high is not None and nonnegative(-1 - high)


def decide(condition: Ix) -> bool | None:
    """Whether `condition >= 0`, if that is the same everywhere."""
    return True if nonnegative(condition) else False if negative(condition) else None


def pick(condition: Ix, then: Ix, otherwise: Ix, within: Extent | None = None) -> Ix:
    holds = True if then == otherwise else decide(condition)
    if holds is None:
        return Pick(reduced(condition), then, otherwise, within)
    return then if holds else otherwise


def reduced(condition: Ix) -> Any:
    """An equivalent condition on fewer axes: `116 * a + b - 116 >= 0` is `a - 1 >= 0` where b < 116."""
    groups = grouped(condition)
    for monomial, factor in groups.items() if len(groups.keys() - {()}) > 1 else ():
        step = factor if nonnegative(factor) else -factor
        if monomial and step != 1 and nonnegative(step - 1):
            quotient, rest = _take_multiples(condition, step)
            carry = _settled_quotient(rest, step)
            if carry is not None:
                return reduced(quotient + carry)
    return condition


def maximum(a: Ix, b: Ix) -> Ix:
    return b if nonnegative(b - a) else pick(a - b, a, b)


def minimum(a: Ix, b: Ix) -> Ix:
    return b if nonnegative(a - b) else pick(b - a, a, b)


def ceil_divide(x: Ix, divisor: Extent) -> Ix:
    return floor_divide(x + divisor - 1, divisor)


def floor_divide(x: Ix, divisor: Extent) -> Ix:
    if divisor in (0, 1):
        return x * divisor
    if isinstance(x, int) and isinstance(divisor, int):
        return x // divisor
    quotient, rest = _take_multiples(x, divisor)
    settled = _settled_quotient(rest, divisor)
    if settled is not None:
        return quotient + settled
    groups = grouped(rest)
    for monomial, factor in groups.items():  # (4a + b) // 8 is a // 2 where b < 4.
        common = math.gcd(factor, divisor) if isinstance(factor, int) and isinstance(divisor, int) else factor
        left = divide_exactly(divisor, common) if monomial and common != 1 and nonnegative(common) else None
        if left is not None and left != 1:
            high, low = _take_multiples(rest, common)
            carry = _settled_quotient(low, common)
            if carry is not None:
                return quotient + floor_divide(high + carry, left)
    match [term for term in terms_of(rest) if term[0]]:
        case [((Div() as inner,), 1)]:
            return quotient + floor_divide(inner.dividend + (rest - inner) * inner.divisor, inner.divisor * divisor)
    return quotient + Div(rest, divisor)


def _take_multiples(x: Ix, divisor: Extent) -> tuple[Ix, Ix]:
    """(q, r) with x == q * divisor + r, moving whole terms only so that the range of r stays tight."""
    quotients, rests = [], []
    for monomial, factor in grouped(x).items():
        quotient, rest = long_divide(factor, divisor)
        if monomial and rest != 0:
            quotient, rest = 0, factor
        elif isinstance(divisor, int):
            carry = dict(terms_of(rest)).get((), 0) // divisor
            quotient, rest = quotient + carry, rest - carry * divisor
        quotients.append(quotient * product(monomial))
        rests.append(rest * product(monomial))
    return total(quotients), total(rests)


def _settled_quotient(x: Ix, divisor: Extent) -> int | None:
    low, high = bounds(x)
    if low is None or high is None:
        return None
    guesses = [low // divisor] if isinstance(low, int) and isinstance(divisor, int) else [0, -1, 1]
    return next((q for q in guesses if nonnegative(low - q * divisor) and negative(high - (q + 1) * divisor)), None)


def bounds(x: Ix) -> Bounds:
    """The least and greatest value of `x`, in terms of sizes; None where unknown."""
    return (x, x) if isinstance(x, int) or x.fixed else _remembered(x, _find_bounds)


def _find_bounds(x: Index) -> Bounds:
    match x:
        case Axis():
            return x.start, x.stop - 1
        case Lookup(within=within) | Pick(within=within):
            return (None, None) if within is None else (0, within - 1)
        case Div():
            low, high = (None if end is None else floor_divide(end, x.divisor) for end in bounds(x.dividend))
            return low, high
    groups = grouped(x)
    for monomial, factor in groups.items():
        if len(monomial) == 1 and isinstance(div := monomial[0], Div):  # Recognise scale * (dividend % divisor).
            scale = divide_exactly(-factor, div.divisor)
            inside = set(grouped(div.dividend)) - {()}
            if scale is not None and inside <= set(groups):
                rest = x - scale * (div.dividend - div.divisor * div)
                if inside.isdisjoint(grouped(rest)):
                    return _added(bounds(rest), _scaled((0, div.divisor - 1), scale))
    result: Bounds = (0, 0)
    for monomial, factor in groups.items():
        atom = (1, 1) if not monomial else bounds(monomial[0]) if len(monomial) == 1 else (None, None)
        result = _added(result, _scaled(atom, factor))
    return result


def _added(a: Bounds, b: Bounds) -> Bounds:
    low, high = (None if x is None or y is None else x + y for x, y in zip(a, b, strict=True))
    return low, high


def _scaled(ends: Bounds, factor: Extent) -> Bounds:
    low, high = (None if end is None else end * factor for end in ends)
    if low == high or nonnegative(factor):
        return low, high
    return (high, low) if nonnegative(-factor) else (None, None)


def _prove_nonnegative(x: Extent, splits: int = _CASE_SPLITS) -> bool:
    if isinstance(x, int):
        return x >= 0
    least: dict[Index, Any] = {atom: _remembered(atom, _least) for monomial, _ in terms_of(x) for atom in monomial}
    if None not in least.values():  # Write each atom as its least value plus something nonnegative.
        shifted = total(product(atom + least[atom] for atom in monomial) * c for monomial, c in terms_of(x))
        if all(factor >= 0 for _, factor in terms_of(shifted)):
            return True
    for atom in least if splits else ():
        factor, rest = long_divide(x, atom)
        if isinstance(atom, Pick):
            for condition, value in ((atom.condition, atom.then), (-1 - atom.condition, atom.otherwise)):
                case = rest + factor * value
                if not (_prove_nonnegative(case, splits - 1) or _prove_nonnegative(case - condition, splits - 1)):
                    return False
            return True
        if isinstance(atom, Div) and isinstance(atom.divisor, int) and isinstance(factor, int):
            worst = atom.dividend - (atom.divisor - 1 if factor > 0 else 0)
            # Scaled by the divisor, x is a multiple of it, so anything above -divisor proves it.
            return _prove_nonnegative((rest + 1) * atom.divisor + factor * worst - 1, splits - 1)
    return False


def _least(atom: Index) -> int | None:
    if isinstance(atom, Size):
        return atom.least
    assert is_fixed(atom)
    if isinstance(atom, Pick):
        return next((n for n in (2, 1, 0) if _least_of_pick(atom, n)), None)
    assert isinstance(atom, Div)
    return next((n for n in (2, 1, 0) if nonnegative(atom.dividend - n * atom.divisor)), None)


def _least_of_pick(atom: Pick, n: int) -> bool:
    cases = (atom.condition, atom.then), (-1 - atom.condition, atom.otherwise)
    return all(nonnegative(value - n) or nonnegative(value - n - condition) for condition, value in cases)
