"""Pads in all four modes, and their gradients as gathers. A negative width crops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, const
from torch_backend._ir.view import Indices, Reader, View, computed, unrolled
from torch_backend._lower.formulas.elementwise import fill_value
from torch_backend._lower.formulas.taps import combined, in_range, provided
from torch_backend._lower.table import Spec, aten, lowers, with_item
from torch_backend._ops import whole
from torch_backend._symbolic.index import Extent, Ix
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import maximum, minimum, pick

Share = tuple[Sequence[Ix], Expr]  # The conditions under which a margin read an element, and the gradient there.
Margins = Callable[[Indices], Sequence[Share]]


def _pairs(rank: int, widths: Shape) -> list[tuple[int, Extent, Extent]]:
    """(dim, before, after) for each padded dimension, from the last."""
    return [(rank - 1 - n, widths[2 * n], widths[2 * n + 1]) for n in range(len(widths) // 2)]


@lowers(aten.constant_pad_nd)
def constant_pad(out: Spec, x: View, widths: Shape, value: float = 0) -> View:
    fill = fill_value(value, x.dtype)

    def at(i: Indices) -> Expr:
        conditions: list[Ix] = []
        for dim, before, after in reversed(_pairs(x.rank, widths)):
            i = with_item(i, dim, i[dim] - before)
            conditions += _inside_pads(i[dim], x.shape[dim], before, after)
        return provided(conditions, x[i], fill)

    return computed(out.shape, x.dtype, at if 0 not in x.shape else lambda i: fill)


def _inside_pads(k: Ix, extent: Extent, before: Extent, after: Extent) -> list[Ix]:
    """Conditions for `k` to be an element, leaving out a side that does not grow: ranges cannot always prove it."""
    sides = zip(in_range([k], [extent]), (before, after), strict=True)
    return [condition for condition, width in sides if not (isinstance(width, int) and width <= 0)]


def _extended(out: Spec, x: View, widths: Shape, source: Callable[[Ix, Extent, Extent, Extent], Ix]) -> View:
    """A pad whose position `k`, counted from the first element of `x`, reads `source(k, extent, before, after)`."""

    def index(i: Indices) -> Indices:
        for dim, before, after in _pairs(x.rank, widths):
            i = with_item(i, dim, source(i[dim] - before, x.shape[dim], before, after))
        return i

    return x.reindexed(out.shape, index)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(out: Spec, x: View, widths: Shape) -> View:
    return _extended(out, x, widths, lambda k, n, *_: pick(k, pick(n - 1 - k, k, 2 * (n - 1) - k, n), -k, n))


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(out: Spec, x: View, widths: Shape) -> View:
    return _extended(out, x, widths, lambda k, n, *_: pick(k, pick(n - 1 - k, k, n - 1, n), 0, n))


@lowers(whole.circular_pad)
def circular_pad(out: Spec, x: View, widths: Shape) -> View:
    def source(k: Ix, n: Extent, before: Extent, after: Extent) -> Ix:
        period = _kept(n, before, after)
        return pick(k, pick(n - 1 - k, k, k - period, n), k + period, n)

    return _extended(out, x, widths, source)


def _kept(extent: Extent, before: Extent, after: Extent) -> Extent:
    """A circular pad crops first, and wraps around what is left."""
    return extent + minimum(before, 0) + minimum(after, 0)


@dataclass(frozen=True)
class _Fold:
    """One padded dimension of a gradient that has `shape`, and whose elements `read` gives."""

    read: Reader
    shape: Shape
    dim: int
    extent: Extent  # The operand's.
    before: Extent
    after: Extent

    def at(self, i: Indices, position: Ix) -> Expr:
        return self.read(with_item(i, self.dim, position))

    def copies(self, i: Indices, first: Ix, last: Ix) -> list[Share]:
        """Element `i` has a copy at each of these positions if that lies in its margin."""
        length = self.shape[self.dim]
        return [
            (in_range([first], [minimum(self.before, length)]), self.at(i, first)),
            ([last - maximum(self.before + self.extent, 0), length - 1 - last], self.at(i, last)),
        ]


def _folded(out: Spec, grad: View, widths: Shape, margins: Callable[[_Fold], Margins]) -> View:
    """A pad's gradient: one dimension after another, each element takes its own and what the margins owe it."""
    dtype = wide(out.dtype)

    def folded(fold: _Fold) -> Reader:
        owed = margins(fold)

        def at(i: Indices) -> Expr:
            own = i[fold.dim] + fold.before
            shares = [(_inside_pads(own, fold.shape[fold.dim], -fold.before, -fold.after), fold.at(i, own)), *owed(i)]
            return functools.reduce(operator.add, (provided(*share, const(0, dtype)) for share in shares))

        return at

    def read(i: Indices) -> Expr:
        return grad[i].to(dtype)

    reader: Reader = read
    shape = grad.shape
    for dim, before, after in _pairs(grad.rank, widths):
        reader = folded(_Fold(reader, shape, dim, out.shape[dim], before, after))
        shape = with_item(shape, dim, out.shape[dim])
    return computed(out.shape, out.dtype, reader)


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_pad_backward(out: Spec, grad: View, x: View, widths: Shape) -> View:
    def margins(fold: _Fold) -> Margins:
        return lambda i: fold.copies(i, fold.before - i[fold.dim], fold.before + 2 * (fold.extent - 1) - i[fold.dim])

    return _folded(out, grad, widths, margins)


@lowers(whole.circular_pad_backward)
def circular_pad_backward(out: Spec, grad: View, widths: Shape) -> View:
    def margins(fold: _Fold) -> Margins:
        period = _kept(fold.extent, fold.before, fold.after)
        return lambda i: fold.copies(i, fold.before + i[fold.dim] - period, fold.before + i[fold.dim] + period)

    return _folded(out, grad, widths, margins)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(out: Spec, grad: View, x: View, widths: Shape) -> View:
    def summed(fold: _Fold, start: Extent, width: Extent) -> Reader:
        def total(i: Indices) -> Expr:
            return combined("add", [width], lambda r: fold.at(i, start + r[0]))

        # A long sum gets a view of its own, so that it runs for the edge alone.
        edge = computed(with_item(fold.shape, fold.dim, 1), wide(out.dtype), total)
        return total if unrolled([width]) else edge.__getitem__

    def margins(fold: _Fold) -> Margins:
        length = fold.shape[fold.dim]
        first, last = (minimum(maximum(width, 0), length) for width in (fold.before, fold.after))
        ends = (0, 0, first), (fold.extent - 1, length - last, last)
        sums = [(k, summed(fold, start, width)) for k, start, width in ends if width != 0]
        return lambda i: [(in_range([i[fold.dim] - k], [1]), total(i)) for k, total in sums]

    return _folded(out, grad, widths, margins)
