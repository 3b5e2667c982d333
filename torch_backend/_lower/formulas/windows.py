"""Sliding windows: which elements a window covers, and, for backward ops, which windows cover an element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, cases, const, iota
from torch_backend._ir.view import Indices, View
from torch_backend._lower.formulas.positions import as_int32, between, rising_lookup
from torch_backend._lower.formulas.taps import Condition, combined, in_range, provided
from torch_backend._symbolic.guesses import guess_nonnegative
from torch_backend._symbolic.index import Extent, Ix, divide_exactly, hint
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import ceil_divide, minimum, nonnegative, pick
from torch_backend.errors import Rejected

_SHORT_WINDOW = 8


@dataclass(frozen=True)
class Cover:
    """If the conditions hold, an element is at tap `tap` of window `window`."""

    window: Ix
    tap: Ix
    conditions: Sequence[Condition]


@dataclass(frozen=True)
class Sliding:
    """Windows along one dimension."""

    size: Extent
    stride: Extent
    padding: Extent = 0
    dilation: Extent = 1
    overhangs: bool = False  # The last window may reach past the padding.

    def count(self, extent: Extent) -> Extent:
        return (extent + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.stride + 1

    def element(self, window: Ix, tap: Ix) -> Ix:
        return window * self.stride - self.padding + tap * self.dilation

    def holds(self, window: Ix, tap: Ix, extent: Extent) -> list[Condition]:
        """Conditions for a tap to be an element."""
        low, high = in_range([self.element(window, tap)], [extent])
        return [low, high] if self.padding != 0 else [high] if self.overhangs else []

    def length(self, window: Ix) -> Ix:
        return self.size

    @property
    def overlap(self) -> Extent:
        """How many windows may cover one element."""
        return ceil_divide(self.size, self.stride) if self.dilation == 1 else self.size

    def cover(self, element: Ix, n: Ix) -> Cover:
        """The n-th of those, from the earliest."""
        back = self.overlap - 1 - n
        if self.dilation == 1:
            window = (element + self.padding) // self.stride - back
            tap = element - self.element(window, 0)
            return Cover(window, tap, [self.size - 1 - tap])
        start = element + self.padding - back * self.dilation
        return Cover(start // self.stride, back, [-(start % self.stride)])


@dataclass(frozen=True)
class Uneven:
    """`count` windows that share out `extent` elements, each rounded outwards. It has the methods of `Sliding`."""

    extent: Extent
    count: Extent
    padding = 0
    dilation = 1

    @functools.cached_property
    def _longest(self) -> Extent:
        static = isinstance(self.extent, int) and isinstance(self.count, int)
        common = math.gcd(hint(self.extent), hint(self.count)) if static else 1
        return ceil_divide(self.extent + self.count - common, self.count)

    @functools.cached_property
    def _as_traced(self) -> Extent:
        """A condition under which no window is longer than in tracing, and positions fit in 32 bits."""
        return guess_nonnegative(minimum(hint(self._longest) - self._longest, 2**30 - self.extent))

    @property
    def _is_short(self) -> bool:
        """Vectors run across short windows, and along long ones."""
        return hint(self._longest) <= _SHORT_WINDOW

    @functools.cached_property
    def size(self) -> Extent:
        return pick(self._as_traced, hint(self._longest), self._longest) if self._is_short else self._longest

    def _start(self, window: Ix) -> Ix:
        return window * self.extent // self.count

    def _is_looked_up(self, window: Ix, tap: Ix) -> bool:
        return not isinstance(window, int) and (isinstance(tap, int) or self._is_short)

    def element(self, window: Ix, tap: Ix) -> Ix:
        """As in a resize, a lookup that is always in range: a table and a permute beat a masked gather."""

        def looked_up(dtype: torch.dtype) -> Ix:
            position = iota(self._start(window), dtype) + iota(tap, dtype)
            return rising_lookup(between(position, 0, iota(self.extent - 1, dtype)), self.extent, window)

        if not self._is_looked_up(window, tap):
            return self._start(window) + tap
        return pick(self._as_traced, looked_up(torch.int32), looked_up(torch.int64), self.extent)

    def holds(self, window: Ix, tap: Ix, extent: Extent) -> list[Condition]:
        if nonnegative(self.extent // self.count - 1 - tap) or tap == 0:
            return []
        length = self.length(window)
        if not self._is_looked_up(window, tap):
            return [length - 1 - tap]
        return [cases(self._as_traced, as_int32(tap) < as_int32(length), iota(tap) < iota(length))]

    def length(self, window: Ix) -> Ix:
        return ceil_divide((window + 1) * self.extent, self.count) - self._start(window)

    @property
    def overlap(self) -> Extent:
        return Uneven(self.count, self.extent).size

    def cover(self, element: Ix, n: Ix) -> Cover:
        converse = Uneven(self.count, self.extent)  # A window covers an element if their intervals meet.
        window = converse.element(element, n)
        return Cover(window, element - self._start(window), converse.holds(element, n, self.count))


Windows = Sliding | Uneven


def adaptive(extent: Extent, count: Extent) -> Windows:
    if 0 in (extent, count):
        raise Rejected("adaptive pooling of or to an empty plane is not fused")
    size = divide_exactly(extent, count)
    return Uneven(extent, count) if size is None else Sliding(size, size)


def slidings(
    rank: int, size: Any, stride: Any, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Sliding]:
    """From ATen's arguments, in which one number stands for all dimensions and no stride means the size."""
    lists = [list(x) if isinstance(x, Sequence) else [x] for x in (size, stride or size, padding, dilation)]
    return [Sliding(*(x[dim % len(x)] for x in [*lists, [ceil_mode]])) for dim in range(rank)]


def tap_of(x: View, dims: Sequence[Windows], i: Indices, tap: Indices) -> tuple[Indices, list[Condition]]:
    """The index in `x` of one tap of the window of result `i`, and the conditions under which it exists."""
    each = list(zip(dims, i[-len(dims) :], tap, x.shape[-len(dims) :], strict=True))
    element = tuple(dim.element(window, t) for dim, window, t, _ in each)
    return (*i[: -len(dims)], *element), [c for dim, window, t, extent in each for c in dim.holds(window, t, extent)]


def gathered(
    dims: Sequence[Windows], counts: Shape, element: Indices, share: Callable[[Indices, Indices], Expr]
) -> Expr:
    """The sum of `share(window, tap)` over the windows that cover `element`, of which there are `counts` in all."""

    def term(ns: Indices) -> Expr:
        covers = [dim.cover(k, n) for dim, k, n in zip(dims, element, ns, strict=True)]
        window = tuple(cover.window for cover in covers)
        value = share(window, tuple(cover.tap for cover in covers))
        conditions = [*(condition for cover in covers for condition in cover.conditions), *in_range(window, counts)]
        return provided(conditions, value.to(wide(value.dtype)), const(0, wide(value.dtype)))

    return combined("add", [dim.overlap for dim in dims], term)
