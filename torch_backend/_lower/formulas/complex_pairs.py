"""A complex number is a pair of real expressions, and a complex tensor is a real view with a last dimension of 2."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.expr import Expr, apply, cases, const, where
from torch_backend._ir.view import Indices, Inlined, View, computed
from torch_backend._lower.formulas.elementwise import element, is_inf, sqrt
from torch_backend._symbolic.index import Extent
from torch_backend._symbolic.layout import Shape


@dataclass(frozen=True)
class Pair:
    """Its arithmetic is that of `c10::complex`, infinities and all."""

    re: Expr
    im: Expr

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __neg__(self) -> Pair:
        return Pair(-self.re, -self.im)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __truediv__(self, other: Pair) -> Pair:
        """Dividing through by the divisor's larger part keeps its square from overflowing."""
        is_wide = abs(other.re) >= abs(other.im)
        x, y = (either(is_wide, z, Pair(z.im, -z.re)) for z in (self, other))
        ratio = y.im / y.re
        scale = 1 / (y.re + y.im * ratio)
        quotient = Pair((x.re + x.im * ratio) * scale, (x.im - x.re * ratio) * scale)
        return either(y.re.eq(0) & is_wide, Pair(self.re / 0.0, self.im / 0.0), quotient)

    def __abs__(self) -> Expr:
        if self.re.dtype == torch.float64:
            return apply("hypot", self.re, self.im)
        re, im = self.re.to(torch.float64), self.im.to(torch.float64)  # No square of a float32 overflows there.
        return where(is_inf(self.re) | is_inf(self.im), math.inf, sqrt(re * re + im * im).to(torch.float32))

    def eq(self, other: Pair) -> Expr:
        return self.re.eq(other.re) & self.im.eq(other.im)


def either(condition: Expr, then: Pair, otherwise: Pair) -> Pair:
    return Pair(where(condition, then.re, otherwise.re), where(condition, then.im, otherwise.im))


@dataclass(frozen=True, eq=False)
class Complex:
    """`pairs` is what `view_as_real` gives, before any conjugation."""

    pairs: View
    conjugated: bool = False

    @property
    def shape(self) -> Shape:
        return self.pairs.shape[:-1]

    def __getitem__(self, indices: Sequence[Any]) -> Pair:
        im = self.pairs[(*indices, 1)]
        return Pair(self.pairs[(*indices, 0)], -im if self.conjugated else im)


def complex_view(shape: Sequence[Extent], dtype: torch.dtype, at: Callable[[Indices], Pair]) -> Complex:
    def part(i: Indices) -> Expr:
        pair = at(i[:-1])
        return cases(i[-1] - 1, pair.im.to(dtype.to_real()), pair.re.to(dtype.to_real()))

    return Complex(computed((*shape, 2), dtype.to_real(), part))


def pair_at(x: Any, index: Indices, dtype: torch.dtype) -> Pair:
    """What broadcasting puts at `index`, of a complex or real tensor or number, with parts of the real `dtype`."""
    if isinstance(x, Complex):
        pair = x[index[len(index) - len(x.shape) :]]
        return Pair(pair.re.to(dtype), pair.im.to(dtype))
    if isinstance(x, complex):
        return Pair(const(x.real, dtype), const(x.imag, dtype))
    return Pair(element(x, index, dtype), const(0, dtype))


def part_of(x: Any, part: str, dtype: torch.dtype) -> Any:
    """The "re" or "im" of a tensor as a real view, or of a number as a real one."""
    if isinstance(x, Complex | View):
        return Inlined(x.shape, dtype, lambda i: getattr(pair_at(x, i, dtype), part))
    if isinstance(x, list | tuple):
        return [part_of(item, part, dtype) for item in x]
    if isinstance(x, complex):
        return x.real if part == "re" else x.imag
    return x if part == "re" or x is None else 0
