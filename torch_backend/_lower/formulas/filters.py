"""A resize along one dimension by a table of weights: with antialiasing, or of uint8 images in fixed point.

Output `o` is the sum over the taps `j` of `weights[j, o] * x[first(o) + j]`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass

import torch

from torch_backend._ir.expr import Expr, apply, bitcast, const, where
from torch_backend._ir.view import Indices, View, computed, in_memory, reduction
from torch_backend._lower.formulas import cubic
from torch_backend._lower.formulas.elementwise import greatest, least
from torch_backend._lower.formulas.positions import as_int32, between, rising_lookup
from torch_backend._lower.formulas.sampling import Sampling, when
from torch_backend._symbolic.index import Extent, Ix
from torch_backend._symbolic.ranges import ceil_divide, maximum, minimum

_SLACK = 2**20  # Rounding moves a position by less than one part in this many of the extent.
_MOST_PRECISION = 22


@dataclass(frozen=True)
class Filter:
    """The `sampling` copies where the extent is unchanged, as eager then skips the pass."""

    sampling: Sampling
    antialias: bool

    @property
    def _width(self) -> int:
        return 4 if self.sampling.mode == "bicubic" else 2

    @functools.cached_property
    def taps(self) -> Extent:
        (inputs, outputs), scale, extent = self.sampling.spans, self.sampling.scale, self.sampling.inputs
        if not self.antialias:
            return minimum(self._width, extent)
        if scale is None and not (isinstance(inputs, int) and isinstance(outputs, int)):
            reach = maximum(ceil_divide(self._width * inputs, maximum(outputs, 1)), self._width)
            return minimum(reach + 1 + extent // _SLACK, extent)
        step = 1 / scale if scale else inputs / max(outputs, 1)  # type: ignore[operator, type-var]
        if isinstance(extent, int):
            return min(math.floor(self._width * max(step, 1) + extent / _SLACK) + 1, extent)
        return minimum(math.ceil(self._width * max(step, 1)) + 1 + extent // _SLACK, extent)

    def _window(self, o: Ix) -> tuple[Expr, Expr, Expr, Expr]:
        """The centre of an antialiased output, how far its filter is stretched, and the range that it covers."""
        sampling, position = self.sampling, as_int32(o)
        step = sampling.step(sampling.dtype)
        centre, stretch = step * (position.to(step.dtype) + 0.5), greatest(step, 1)
        low, high = ((centre + stretch * (side * self._width / 2) + 0.5).to(torch.int32) for side in (-1, 1))
        low, high = greatest(low, 0), least(high, as_int32(sampling.inputs))
        return centre, stretch, when(sampling.copies, position, low), when(sampling.copies, position + 1, high)

    def _start(self, o: Ix) -> Expr:
        low = self._window(o)[2] if self.antialias else self.sampling.taps(as_int32(o))[0][0]
        return between(low, 0, as_int32(self.sampling.inputs - self.taps))

    def first(self, o: Ix) -> Ix:
        return rising_lookup(self._start(o), self.sampling.inputs - self.taps + 1, o)

    def position(self, j: Ix, o: Ix) -> Expr:
        return self._start(o) + as_int32(j)

    def weighted(self, value: Expr, j: Ix, o: Ix) -> Expr:
        """An infinity must not reach an output through a tap that eager does not have. Those have the weight +0.0."""
        weight = self.weights[j, o]
        return where(
            bitcast(weight, torch.int64 if weight.dtype.itemsize == 8 else torch.int32).eq(0), 0, value * weight
        )

    def _covers(self, j: Ix, o: Ix) -> Expr:
        (_, _, low, high), position = self._window(o), self.position(j, o)
        return (low <= position) & (position < high)

    def _stretched(self, i: Indices) -> Expr:
        centre, stretch, _, _ = self._window(i[1])
        x = abs((self.position(*i).to(centre.dtype) - centre + 0.5) * (1 / stretch))
        if self._width == 2:
            return where(self._covers(*i) & (x < 1), 1 - x, 0)
        near, far = cubic.near(x, cubic.ANTIALIASED), cubic.far(x, cubic.ANTIALIASED)
        return where(self._covers(*i) & (x < 2), where(x < 1, near, far), 0)

    def _merged(self, i: Indices) -> list[Expr]:
        """Taps beyond an edge fall on its last element. This is their sum so far, after each."""
        shares = (where(index.eq(self.position(*i)), weight, 0) for index, weight in self.sampling.taps(as_int32(i[1])))
        return list(itertools.accumulate(shares, operator.add))

    @functools.cached_property
    def weights(self) -> View:
        shape, dtype = (self.taps, self.sampling.outputs), self.sampling.dtype
        if not self.antialias:
            return computed(shape, dtype, lambda i: self._merged(i)[-1])
        totals = computed(shape[1:], dtype, lambda o: reduction("add", shape[:1], lambda j: self._stretched(j + o)))

        def normalized(i: Indices) -> Expr:
            weight = self._stretched(i) / where(totals[i[1:]].eq(0), 1, totals[i[1:]])
            return where(self._covers(*i), where(weight.eq(0), -0.0, weight), 0)

        return computed(shape, dtype, normalized)

    def in_fixed_point(self) -> tuple[View, Expr]:
        """The weights as integers, and their bits after the point: as many as let the largest fit in an int16."""
        weights, one = self.weights, const(1, torch.int32)

        def highest(i: Indices) -> Expr:  # Eager also counts what a merged weight was on the way.
            return weights[i] if self.antialias else functools.reduce(greatest, self._merged(i))

        def fits(bits: Indices) -> Expr:
            return (0.5 + peak[()] * (one << as_int32(bits[0] + 1)).to(peak.dtype) < 2**15).to(torch.int32)

        def rounded(i: Indices) -> Expr:
            value = weights[i] * (one << precision[()]).to(weights.dtype)
            return (value + apply("copysign", 0.5, value)).to(torch.int32)

        peak = computed((), weights.dtype, lambda _: reduction("max", weights.shape, highest))
        precision = computed((), torch.int32, lambda _: reduction("add", [_MOST_PRECISION], fits))
        return in_memory(computed(weights.shape, torch.int32, rounded)), precision[()]
