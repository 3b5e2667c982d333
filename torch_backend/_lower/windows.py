"""Sliding windows: which elements a window covers, and, for backward ops, which windows cover an element."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, Operand, apply, cases, const, iota, where
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._lower.views import reshaped
from torch_backend._symbolic.index import Extent, Index, Ix, Lookup, divide_exactly, stride_along
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import ceil_divide, nonnegative
from torch_backend.errors import Rejected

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


def value_of(index: Ix) -> Expr:
    return iota(index, torch.int32)


def clamped(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def rising_lookup(value: Expr, extent: Extent, given: Ix) -> Ix:
    """`value` as an index. It never falls as the index `given` rises."""
    axes = given.axes if isinstance(given, Index) and not given.reads else ()
    return 0 if extent == 1 else Lookup(value, extent, len(axes) == 1 and nonnegative(stride_along(given, *axes)))


def in_range(indices: Sequence[Ix], shape: Sequence[Extent]) -> list[Ix]:
    return [condition for k, extent in zip(indices, shape, strict=True) for condition in (k, extent - 1 - k)]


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
    def size(self) -> Extent:
        if isinstance(self.extent, int) and isinstance(self.count, int):
            return ceil_divide(self.extent + self.count - math.gcd(self.extent, self.count), self.count)
        return ceil_divide(self.extent, self.count) + 1

    def _start(self, window: Ix) -> Ix:
        return window * self.extent // self.count

    def element(self, window: Ix, tap: Ix) -> Ix:
        """As in a resize, a lookup that is always in range: a table and a permute beat a masked gather."""
        element = self._start(window) + tap
        if isinstance(element, int) or not isinstance(tap, int) or not nonnegative(2**30 - self.extent):
            return element
        return rising_lookup(clamped(value_of(element), 0, value_of(self.extent - 1)), self.extent, window)

    def holds(self, window: Ix, tap: Ix, extent: Extent) -> list[Condition]:
        if nonnegative(self.extent // self.count - 1 - tap) or tap == 0:
            return []
        spare = self.length(window) - 1 - tap
        return [value_of(spare) >= 0 if isinstance(self.element(window, tap), Lookup) else spare]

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


@lowers(aten.unfold_backward)
def unfold_backward(out: Spec, grad: View, shape: Shape, dim: int, size: Extent, step: Extent) -> View:
    if not out.shape:
        return computed((), out.dtype, lambda i: combined("add", grad.shape, lambda k: grad[k].to(wide(out.dtype))))
    dim = dim_of(dim, len(out.shape))

    def at(i: Indices) -> Expr:
        return gathered(
            [Sliding(size, step)], (grad.shape[dim],), (i[dim],), lambda w, tap: grad[(*with_item(i, dim, *w), *tap)]
        )

    return computed(out.shape, out.dtype, at)


@lowers(aten.im2col)
def im2col(out: Spec, x: View, size: Shape, dilation: Shape, padding: Shape, stride: Shape) -> View:
    rows, columns = slidings(2, size, stride, padding, dilation)

    def at(i: Indices) -> Expr:
        element = rows.element(i[-2], i[-4]), columns.element(i[-1], i[-3])
        return provided(in_range(element, x.shape[-2:]), x[(*i[:-4], *element)], const(0, x.dtype))

    shape = *x.shape[:-2], rows.size, columns.size, rows.count(x.shape[-2]), columns.count(x.shape[-1])
    return reshaped(computed(shape, x.dtype, at), out.shape)


@lowers(aten.col2im)
def col2im(out: Spec, x: View, image: Shape, size: Shape, dilation: Shape, padding: Shape, stride: Shape) -> View:
    rows, columns = dims = slidings(2, size, stride, padding, dilation)
    counts = rows.count(out.shape[-2]), columns.count(out.shape[-1])
    x = reshaped(x, (*out.shape[:-2], rows.size, columns.size, *counts))
    return computed(
        out.shape, out.dtype, lambda i: gathered(dims, counts, i[-2:], lambda w, tap: x[(*i[:-2], *tap, *w)])
    )
