"""Index arithmetic: canonical integer polynomials over sizes, loop axes, divisions and choices.

An `Ix` is a plain int wherever it is known, so static shapes pay nothing. An `Extent` is an `Ix`
of sizes alone. There is no modulo term: `x % d` is `x - d * (x // d)`, so the divisions of a
reshape cancel by themselves when contiguous strides multiply them back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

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
                both = tuple(sorted(left + right, key=_key)) if left and right else left or right
                terms[both] = terms.get(both, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Ix:
        return self * -1

    def __sub__(self, other: Ix) -> Ix:
        return self + -other

    def __rsub__(self, other: Ix) -> Ix:
        return -self + other

    def __floordiv__(self, other: Extent) -> Ix:
        return _ranges().floor_divide(self, other)

    def __rfloordiv__(self, other: Ix) -> Ix:
        return _ranges().floor_divide(other, self)

    def __mod__(self, other: Extent) -> Ix:
        return self - (self // other) * other

    def __rmod__(self, other: Ix) -> Ix:
        return other - (other // self) * self


Ix: TypeAlias = int | Index
Extent: TypeAlias = int | Index
Monomial: TypeAlias = tuple[Index, ...]
Terms: TypeAlias = dict[Monomial, int]


@functools.cache
def _ranges() -> Any:
    from torch_backend._symbolic import ranges  # Simplifying needs ranges, which need this arithmetic.

    return ranges


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Index):
    terms: tuple[tuple[Monomial, int], ...]

    @functools.cached_property
    def children(self) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    def rebuilt(self, children: Sequence[Ix]) -> Ix:
        new = dict(zip(self.children, children, strict=True))
        return total(product(new[atom] for atom in monomial) * factor for monomial, factor in self.terms)

    def __repr__(self) -> str:
        parts = ("*".join(map(str, monomial if c == 1 and monomial else (c, *monomial))) for monomial, c in self.terms)
        return f"({' + '.join(parts)})".replace("+ -1*", "- ").replace("+ -", "- ")


@dataclass(frozen=True, eq=False, repr=False)
class Size(Index):
    """An integer known at launch, no less than `least` if that is given. `hint` was its value in tracing."""

    name: str
    least: int | None
    hint: int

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

    @property
    def children(self) -> tuple[Extent, ...]:
        return self.start, self.stop

    def rebuilt(self, children: Sequence[Extent]) -> Ix:
        return Axis(self.name, *children)

    def summary(self) -> dict[str, Any]:
        return {"axes": frozenset([self]), "reads": False, "depth": 1}

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Div(Index):
    """Floor division. The divisor is positive wherever the result matters; it may be 0 for an empty tensor."""

    dividend: Ix
    divisor: Extent

    @property
    def children(self) -> tuple[Ix, ...]:
        return self.dividend, self.divisor

    def rebuilt(self, children: Sequence[Ix]) -> Ix:
        return _ranges().floor_divide(*children)

    def __repr__(self) -> str:
        return f"({self.dividend} // {self.divisor})"


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Index):
    """`then` where `condition >= 0`, else `otherwise`. If `within` is given, the result is in [0, within)."""

    condition: Index
    then: Ix
    otherwise: Ix
    within: Extent | None

    @property
    def children(self) -> tuple[Any, ...]:
        return self.condition, self.then, self.otherwise, self.within

    def rebuilt(self, children: Sequence[Any]) -> Ix:
        return _ranges().pick(*children)

    def __repr__(self) -> str:
        return "(...)" if self.depth > 8 else f"({self.then} if {self.condition} >= 0 else {self.otherwise})"


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Index):
    """An int32 or int64 expression used as an index, which is in [0, within).

    `ordered` promises that it depends on no memory and never falls as its own axis rises.
    """

    value: Any
    within: Extent
    ordered: bool

    @property
    def children(self) -> tuple[Any, ...]:
        return self.value, self.within

    def rebuilt(self, children: Sequence[Any]) -> Ix:
        return Lookup(children[0], children[1], self.ordered)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"reads": True}  # Never a launch-time extent, and never a place to cut.

    def __repr__(self) -> str:
        return f"lookup({self.value})"


def _key(atom: Index) -> int:
    return atom.key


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


def hint(x: Ix) -> int:
    """The value of an extent in tracing, with axes at their start. Only speed may depend on it."""
    if isinstance(x, int):
        return x
    if "hint" not in x.__dict__:
        match x:
            case Sum():
                value = sum(factor * math.prod(map(hint, monomial)) for monomial, factor in x.terms)
            case Div():
                value = hint(x.dividend) // (hint(x.divisor) or 1)
            case Pick():
                value = hint(x.then if hint(x.condition) >= 0 else x.otherwise)
            case Axis():
                value = hint(x.start)
            case _:
                value = 0
        x.__dict__["hint"] = value
    return x.__dict__["hint"]
