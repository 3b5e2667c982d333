"""Where `grid_sample` reads its operand along one dimension."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from torch_backend._ir.expr import Expr, apply, cases, const, where
from torch_backend._lower.formulas.cubic import far, far_slope, near, near_slope
from torch_backend._lower.formulas.elementwise import floor, least
from torch_backend._lower.formulas.positions import as_int32, narrowest_iota
from torch_backend._symbolic.index import Extent, Ix, Lookup
from torch_backend._symbolic.ranges import minimum, nonnegative

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, _BORDER, _REFLECTION = range(3)
FARTHEST = 2**30


@dataclass(frozen=True)
class Tap:
    """An element, whether it exists, its weight, and how fast that changes with the coordinate."""

    index: Lookup
    inside: Expr
    weight: Expr
    slope: Expr


@dataclass(frozen=True)
class GridSide:
    extent: Extent
    mode: int
    padding: int
    align_corners: bool
    dtype: torch.dtype
    contracted: bool  # Whether eager's compiler made an FMA of the coordinate.

    @property
    def taps(self) -> int:
        return {LINEAR: 2, NEAREST: 1, CUBIC: 4}[self.mode]

    def _number(self, x: Ix) -> Expr:
        return narrowest_iota(x).to(self.dtype)

    def coordinate(self, given: Expr) -> tuple[Expr, Expr]:
        """From [-1, 1] to elements, with its derivative. A cubic sample pads each of its taps instead."""
        scale = self._number(self.extent - self.align_corners) * 0.5
        x = (given + 1) * scale
        if not self.align_corners:
            x = apply("fma", given + 1, scale, -0.5) if self.contracted else x - 0.5
        if self.mode == CUBIC:
            return x, scale
        x, slope = self._padded(x)
        return x, slope * scale

    def _padded(self, x: Expr) -> tuple[Expr, Expr]:
        last = self._number(self.extent - 1)
        slope: Expr = const(1, self.dtype)
        if self.padding == ZEROS:
            return x, slope
        if self.padding == _REFLECTION:
            low, period = 0 if self.align_corners else -0.5, self._number(2 * (self.extent - self.align_corners))
            rest = apply("fma", -apply("trunc", abs(x - low) / period), period, abs(x - low))
            is_back = rest > period - rest
            x, slope = where(is_back, period - rest, rest) + low, where(is_back ^ (x < low), -slope, slope)
        return where(x > 0, where(x < last, x, last), 0), where((x > 0) & (x < last), slope, 0)  # A NaN goes to 0.

    def tap(self, x: Expr, k: Ix) -> Tap:
        one: Expr = const(1, self.dtype)
        t = x - floor(x)
        if self.mode == NEAREST:
            position, weights, slopes = apply("round", x), [one], [one * 0]
        elif self.mode == LINEAR:
            position, weights, slopes = floor(x) + self._number(k) if k != 0 else floor(x), [1 - t, t], [-one, one]
        else:
            position = self._padded(floor(x) + self._number(k - 1))[0]
            weights = [far(t + 1), near(t), near(1 - t), far(2 - t)]
            slopes = [far_slope(t + 1), near_slope(t), -near_slope(1 - t), -far_slope(2 - t)]
        inside = (position >= 0) & (position <= self._number(self.extent - 1))
        if self.padding != ZEROS and (self.mode != LINEAR or k == 0):
            inside = const(True, torch.bool)
        safe = where(inside, position, 0)
        if nonnegative(2**24 - self.extent):
            index = safe.to(torch.int32)
        else:  # The last index may have been rounded up.
            index = least(least(safe, FARTHEST).to(torch.int32), as_int32(minimum(self.extent, FARTHEST) - 1))
        return Tap(Lookup(index, self.extent, False), inside, _kth(k, weights), _kth(k, slopes))


def _kth(k: Ix, values: list[Expr]) -> Expr:
    return functools.reduce(lambda earlier, n: cases(k - n, values[n], earlier), range(1, len(values)), values[0])
