"""Pads in all four modes, and their gradients as gathers. A negative width crops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from torch_backend.errors import Rejected
from torch_backend.ir.dtypes import extremes, wide
from torch_backend.ir.expr import Expr, const, iota
from torch_backend.ir.view import Indices, View, computed
from torch_backend.lower.table import Spec, aten, lowers, with_item
from torch_backend.lower.windows import combined, in_range, provided, unrolled
from torch_backend.ops import whole
from torch_backend.symbolic.index import Extent, Index, Ix
from torch_backend.symbolic.layout import Shape
from torch_backend.symbolic.ranges import maximum, minimum, pick

Reader = Callable[[Indices], Expr]


def _pairs(rank: int, widths: Shape) -> list[tuple[int, Extent, Extent]]:
    """(dim, before, after) for each padded dimension, from the last."""
    return [(rank - 1 - n, widths[2 * n], widths[2 * n + 1]) for n in range(len(widths) // 2)]


def fill_value(value: float | Index, dtype: torch.dtype) -> Expr:
    """A scalar as an element. Eager raises for most that do not fit, so those are left to it."""
    if isinstance(value, Index):
        return iota(value).to(dtype)
    if not isinstance(value, int | float):
        raise Rejected("the fill value is not a constant real number")
    if dtype.is_floating_point:
        fits = not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    else:
        fits = dtype == torch.bool or extremes(dtype)[0] <= value <= extremes(dtype)[1]
    if not fits:
        raise Rejected(f"the fill value {value} is outside the range of {dtype}", "Use a value that the type holds.")
    return const(value, dtype)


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


def _folded(
    out: Spec, grad: View, widths: Shape, margins: Callable[[Reader, Shape, int, Extent, Extent], Sequence[Margin]]
) -> View:
    """A pad's gradient: one dimension after another, each element takes its own and what the margins owe it."""
    dtype = wide(out.dtype)

    def fold(read: Reader, shape: Shape, dim: int, before: Extent, after: Extent) -> Reader:
        owed = margins(read, shape, dim, before, after)

        def at(i: Indices) -> Expr:
            own = i[dim] + before
            kept = _inside_pads(own, shape[dim], -before, -after)
            total = provided(kept, read(with_item(i, dim, own)), const(0, dtype))
            for conditions, value in (margin(i) for margin in owed):
                total = provided(conditions, total + value, total)
            return total

        return at

    read: Reader = lambda i: grad[i].to(dtype)  # noqa: E731
    shape = grad.shape
    for dim, before, after in _pairs(grad.rank, widths):
        read, shape = fold(read, shape, dim, before, after), with_item(shape, dim, out.shape[dim])
    return computed(out.shape, out.dtype, read)


# For an index of the operand: the conditions under which one margin of a pad read it, and the gradient there.
Margin = Callable[[Indices], tuple[Sequence[Ix], Expr]]


def _copies(read: Reader, shape: Shape, dim: int, start: Extent, stop: Extent, place: Callable[[Ix], Ix]) -> Margin:
    """The margin [start, stop), which has its copy of element `k`, if any, at `place(k)`."""

    def margin(i: Indices) -> tuple[Sequence[Ix], Expr]:
        k = place(i[dim])
        return [k - maximum(start, 0), minimum(stop, shape[dim]) - 1 - k], read(with_item(i, dim, k))

    return margin


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_pad_backward(out: Spec, grad: View, x: View, widths: Shape) -> View:
    def margins(read: Reader, shape: Shape, dim: int, before: Extent, after: Extent) -> list[Margin]:
        n = out.shape[dim]
        return [
            _copies(read, shape, dim, 0, before, lambda k: before - k),
            _copies(read, shape, dim, before + n, shape[dim], lambda k: before + 2 * (n - 1) - k),
        ]

    return _folded(out, grad, widths, margins)


@lowers(whole.circular_pad_backward)
def circular_pad_backward(out: Spec, grad: View, widths: Shape) -> View:
    def margins(read: Reader, shape: Shape, dim: int, before: Extent, after: Extent) -> list[Margin]:
        n = out.shape[dim]
        period = _kept(n, before, after)
        return [
            _copies(read, shape, dim, 0, before, lambda k: before + k - period),
            _copies(read, shape, dim, before + n, shape[dim], lambda k: before + k + period),
        ]

    return _folded(out, grad, widths, margins)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(out: Spec, grad: View, x: View, widths: Shape) -> View:
    def edge(read: Reader, shape: Shape, dim: int, element: Extent, start: Extent, width: Extent) -> Margin:
        def total(i: Indices) -> Expr:
            return combined("add", [width], lambda r: read(with_item(i, dim, start + r[0])))

        # A long sum gets a view of its own, so that it runs for the edge alone.
        sums = total if unrolled([width]) else computed(with_item(shape, dim, 1), wide(out.dtype), total).__getitem__
        return lambda i: (in_range([i[dim] - element], [1]), sums(i))

    def margins(read: Reader, shape: Shape, dim: int, before: Extent, after: Extent) -> list[Margin]:
        first, last = (minimum(maximum(width, 0), shape[dim]) for width in (before, after))
        edges = (0, 0, first), (out.shape[dim] - 1, shape[dim] - last, last)
        return [edge(read, shape, dim, *where) for where in edges if where[-1] != 0]

    return _folded(out, grad, widths, margins)
