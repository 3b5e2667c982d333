"""Index arithmetic: canonical integer polynomials over sizes, loop axes, divisions and choices.

An `Ix` is a plain int wherever it is known, so static shapes pay nothing. An `Extent` is an `Ix`
of sizes alone. There is no modulo term: `x % d` is `x - d * (x // d)`, so the divisions of a
reshape cancel by themselves when contiguous strides multiply them back.

A division or a choice is simplified by ranges as it is built, and ranges are indices in turn, so both are here.
No proof adds a guard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import sympy

from torch_backend._symbolic.node import Node


class Index(Node):
    """Every kind but `Sum` is an atom: a factor of monomials."""

    @functools.cached_property
    def fixed(self) -> bool:
        """Whether it is known at launch."""
        return not (self.axes or self.reads)

    def __add__(self, other: Ix) -> Ix:
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Ix) -> Ix:
        if other == 1:
            return self
        terms: Terms = {}
        for left, a in terms_of(self):
            for right, b in terms_of(other):
                both = tuple(sorted(left + right, key=operator.attrgetter("key"))) if left and right else left or right
                terms[both] = terms.get(both, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Ix:
        return self * -1

    def __sub__(self, other: Ix) -> Ix:
        return self if other == 0 else _difference(self, other)

    def __rsub__(self, other: Ix) -> Ix:
        return _difference(other, self)

    def __floordiv__(self, other: Extent) -> Ix:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Ix) -> Ix:
        return floor_divide(other, self)

    def __mod__(self, other: Extent) -> Ix:
        return self - (self // other) * other

    def __rmod__(self, other: Ix) -> Ix:
        return other - (other // self) * self


Ix: TypeAlias = int | Index
Extent: TypeAlias = int | Index
Monomial: TypeAlias = tuple[Index, ...]
Terms: TypeAlias = dict[Monomial, int]
Bounds: TypeAlias = tuple[Extent | None, Extent | None]
T = TypeVar("T")
_CASE_SPLITS = 4  # A proof doubles with each choice that it opens.


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Index):
    terms: tuple[tuple[Monomial, int], ...]

    def gather_children(self) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    def rebuilt(self, children: Sequence[Ix]) -> Ix:
        new = dict(zip(self.children, children, strict=True))
        return total(product(new[atom] for atom in monomial) * factor for monomial, factor in self.terms)

    def __repr__(self) -> str:
        parts = ("*".join(map(str, monomial if c == 1 and monomial else (c, *monomial))) for monomial, c in self.terms)
        return f"({' + '.join(parts)})".replace("+ -1*", "- ").replace("+ -", "- ")


@dataclass(frozen=True, eq=False, repr=False)
class Size(Index):
    """An integer known at launch, no less than `least` if that is given. `hint` was its value in tracing.

    The symbols of `expr` are variables of the program. The polynomials treat all of it as one unknown.
    """

    expr: sympy.Expr
    least: int | None
    hint: int

    @functools.cached_property
    def name(self) -> str:
        return str(self.expr)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Index):
    """A loop variable in [start, stop)."""

    name: str
    start: Extent
    stop: Extent

    @property
    def extent(self) -> Extent:
        return self.stop - self.start

    def summary(self) -> dict[str, Any]:
        return {"axes": frozenset([self]), "reads": False, "depth": 1}

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Div(Index):
    """Floor division. The divisor is positive wherever the result matters; it may be 0 for an empty tensor."""

    dividend: Ix
    divisor: Extent

    def rebuilt(self, children: Sequence[Ix]) -> Ix:
        return floor_divide(*children)

    def __repr__(self) -> str:
        return f"({self.dividend} // {self.divisor})"


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Index):
    """`then` where `condition >= 0`, else `otherwise`. If `within` is given, the result is in [0, within)."""

    condition: Index
    then: Ix
    otherwise: Ix
    within: Extent | None

    def rebuilt(self, children: Sequence[Any]) -> Ix:
        return pick(*children)

    @property
    def extremum(self) -> str | None:
        """The name of the function, if it is a minimum or a maximum."""
        gap = self.then - self.otherwise
        return {reduced(gap): "max", reduced(-gap): "min"}.get(self.condition)

    def __repr__(self) -> str:
        if self.depth > 8:
            return "(...)"
        if self.extremum:
            return f"{self.extremum}({self.then}, {self.otherwise})"
        return f"({self.then} if {self.condition} >= 0 else {self.otherwise})"


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Index):
    """An int32 or int64 expression used as an index, which is in [0, within).

    `ordered` promises that it depends on no memory and never falls as its own axis rises.
    """

    value: Any
    within: Extent
    ordered: bool

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"reads": True}  # Never a launch-time extent, and never a place to cut.

    def __repr__(self) -> str:
        return f"lookup({self.value})"


def terms_of(x: Ix) -> Sequence[tuple[Monomial, int]]:
    if isinstance(x, int):
        return [((), x)] if x else []
    return x.terms if isinstance(x, Sum) else [((x,), 1)]


def from_terms(terms: Terms) -> Ix:
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))
    elif not kept:
        return 0
    elif not kept[0][0]:
        return kept[0][1]
    elif len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    return Sum(tuple(kept))


def total(parts: Iterable[Ix]) -> Ix:
    terms: Terms = {}
    for part in parts:
        for monomial, factor in terms_of(part):
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def _difference(a: Ix, b: Ix) -> Ix:
    terms = dict(terms_of(a))
    for monomial, factor in terms_of(b):
        terms[monomial] = terms.get(monomial, 0) - factor
    return from_terms(terms)


def product(parts: Iterable[Ix]) -> Ix:
    return math.prod(parts)


def dot(indices: Iterable[Ix], strides: Iterable[Extent]) -> Ix:
    return total(index * stride for index, stride in zip(indices, strides, strict=True))


def is_fixed(x: Ix) -> bool:
    return isinstance(x, int) or x.fixed


def grouped(x: Ix) -> dict[Monomial, Extent]:
    """`x` as a sum of extent * varying atoms. The part known at launch is under the empty key."""
    groups: dict[Monomial, Terms] = {}
    for monomial, factor in terms_of(x):
        varying = tuple(atom for atom in monomial if not atom.fixed)
        groups.setdefault(varying, {})[tuple(atom for atom in monomial if atom.fixed)] = factor
    return {varying: from_terms(terms) for varying, terms in groups.items()}


def stride_along(x: Ix, axis: Axis) -> Extent | None:
    """How far `x` moves with each step of `axis`, or None if the steps are not all alike."""
    if isinstance(x, int) or axis not in x.axes:
        return 0
    groups = grouped(x)
    stride = groups.pop((axis,), None)
    return None if any(axis in atom.axes for monomial in groups for atom in monomial) else stride


def divide_exactly(x: Extent, divisor: Extent) -> Extent | None:
    quotient, rest = long_divide(x, divisor)
    return quotient if rest == 0 else None


def long_divide(x: Ix, divisor: Extent) -> tuple[Ix, Ix]:
    """(q, r) with x == q * divisor + r as polynomials, and no term of r a multiple of the divisor's first."""
    if divisor == 0:
        return 0, x
    lead, scale = terms_of(divisor)[0]
    quotient: Ix = 0
    while True:
        step: Terms = {}
        for monomial, factor in terms_of(x):
            rest = list(monomial)
            if factor % scale == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
                for atom in lead:
                    rest.remove(atom)
                step[tuple(rest)] = factor // scale
        if not step:
            return quotient, x
        quotient, x = quotient + from_terms(step), x - from_terms(step) * divisor


def hint(x: Ix, halves: int = 0) -> int:
    """The value of an extent in tracing, with axes that many `halves` along. Only speed may depend on it."""
    if isinstance(x, int):
        return x
    name = ("hint", "middle_hint", "last_hint")[0 if isinstance(x, Size) else halves]
    if name not in x.__dict__:
        match x:
            case Sum():
                value = sum(factor * math.prod(hint(atom, halves) for atom in atoms) for atoms, factor in x.terms)
            case Div():
                value = hint(x.dividend, halves) // (hint(x.divisor) or 1)
            case Pick():
                value = hint(x.then if hint(x.condition, halves) >= 0 else x.otherwise, halves)
            case Axis():
                value = hint(x.start) + max(hint(x.stop) - 1 - hint(x.start), 0) * halves // 2
            case _:
                value = 0
        x.__dict__[name] = value
    return x.__dict__[name]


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
    if hint(x) < 0:  # Tracing had a counterexample.
        return False
    least: dict[Index, Any] = {atom: _remembered(atom, _least) for monomial, _ in terms_of(x) for atom in monomial}
    if None not in least.values() and all(factor >= 0 for factor in _shifted(x, least).values()):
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


def _shifted(x: Index, least: dict[Index, int]) -> Terms:
    """The terms of `x`, with each atom written as its least value plus something nonnegative."""
    shifted: Terms = {}
    for monomial, factor in terms_of(x):
        parts: list[tuple[Monomial, int]] = [((), factor)]
        for atom in monomial:
            parts = [part for atoms, c in parts for part in (((*atoms, atom), c), (atoms, c * least[atom])) if part[1]]
        for atoms, c in parts:
            shifted[atoms] = shifted.get(atoms, 0) + c
    return shifted


def _least(atom: Index) -> int | None:
    if isinstance(atom, Size):
        return atom.least
    assert is_fixed(atom)
    if isinstance(atom, Pick):
        cases = (atom.condition, atom.then), (-1 - atom.condition, atom.otherwise)
        return next((n for n in (2, 1, 0) if all(nonnegative(x - n) or nonnegative(x - n - c) for c, x in cases)), None)
    assert isinstance(atom, Div)
    return next((n for n in (2, 1, 0) if nonnegative(atom.dividend - n * atom.divisor)), None)
