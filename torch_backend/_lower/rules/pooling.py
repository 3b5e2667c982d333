"""Max, average and adaptive pooling, and their gradients as gathers.

One-dimensional pooling arrives as two-dimensional, over a unit dimension.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, const, identity, iota, where
from torch_backend._ir.view import Indices, View, computed, reduction, unrolled
from torch_backend._lower.dequantized import dequantized
from torch_backend._lower.formulas.positions import position_type
from torch_backend._lower.formulas.taps import combined, provided
from torch_backend._lower.formulas.windows import Uneven, Windows, adaptive, gathered, slidings, tap_of
from torch_backend._lower.table import Spec, aten, lowers, with_item
from torch_backend._symbolic.index import Extent, Ix, hint, product
from torch_backend._symbolic.layout import Shape, flatten
from torch_backend._symbolic.ranges import maximum, minimum, pick
from torch_backend.errors import Rejected

Divisor = Callable[[Indices], Expr]  # From an index of the result.
_FEW_OUTPUTS = 8


def _by_rank(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for the 2-D and the 3-D op. It takes the number of pooled dimensions first."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        for rank in (2, 3):
            lowers(getattr(aten, name.format(rank)))(functools.partial(rule, rank))
        return rule

    return register


def _read(x: View, dims: Sequence[Windows], i: Indices, tap: Indices, op: str) -> Expr:
    index, conditions = tap_of(x, dims, i, tap)
    return provided(conditions, x[index].to(wide(x.dtype)), identity(op, x.dtype).to(wide(x.dtype)))


def _max_pool(out: Spec, x: View, dims: Sequence[Windows]) -> tuple[View, View]:
    """The greatest element of each window, and its position in the plane: the first such, or the last NaN."""
    if x.dtype == torch.bool or 0 in x.shape[-len(dims) :]:
        raise Rejected("eager has no max pooling of booleans or of empty planes")
    plane, sizes = x.shape[-len(dims) :], [dim.size for dim in dims]
    dtype, taps = position_type(product(plane)), unrolled(sizes)

    def position(i: Indices, tap: Indices) -> Expr:
        return iota(flatten(tap_of(x, dims, i, tap)[0][-len(dims) :], plane), dtype)

    def scanned(i: Indices) -> tuple[Expr, Expr]:
        corner = zip(dims, tap_of(x, dims, i, (0,) * len(dims))[0][-len(dims) :], strict=True)
        first = [k if dim.padding == 0 else pick(k, k, k % dim.dilation) for dim, k in corner]
        best, found = _read(x, dims, i, (0,) * len(dims), "max"), iota(flatten(first, plane), dtype)
        for tap in (taps or ())[1:]:
            value = _read(x, dims, i, tap, "max")
            wins = (value > best) | value.ne(value)
            best, found = where(wins, value, best), where(wins, position(i, tap), found)
        return best, found

    if taps:
        values = computed(out.shape, x.dtype, lambda i: scanned(i)[0])
        return values, computed(out.shape, torch.int64, lambda i: scanned(i)[1])
    values = computed(out.shape, x.dtype, lambda i: reduction("max", sizes, lambda tap: _read(x, dims, i, tap, "max")))

    def searched(i: Indices) -> Expr:
        def merit(tap: Indices) -> Expr:  # Later NaNs count up from 0, and later maxima down from -1.
            index, conditions = tap_of(x, dims, i, tap)
            value, found, least = x[index], position(i, tap), identity("max", dtype)
            return provided(conditions, where(value.ne(value), found, where(value.eq(values[i]), ~found, least)), least)

        best = reduction("max", sizes, merit)
        return where(best < 0, ~best, best)

    return values, computed(out.shape, torch.int64, searched)


def _max_pool_backward(out: Spec, grad: View, positions: View, dims: Sequence[Windows]) -> View:
    rank = len(dims)
    dtype = position_type(product(out.shape[-rank:]))

    def at(i: Indices) -> Expr:
        own = iota(flatten(i[-rank:], out.shape[-rank:]), dtype)

        def share(window: Indices, tap: Indices) -> Expr:
            return where(positions[(*i[:-rank], *window)].to(dtype).eq(own), grad[(*i[:-rank], *window)], 0)

        return gathered(dims, grad.shape[-rank:], i[-rank:], share)

    return computed(out.shape, out.dtype, at)


def _average(out: Spec, x: View, dims: Sequence[Windows], divisor: Divisor) -> View:
    if not x.dtype.is_floating_point:
        raise Rejected(f"average pooling of {x.dtype} is not fused", "Convert to a floating type before pooling.")

    def at(i: Indices) -> Expr:
        total = combined("add", [dim.size for dim in dims], lambda tap: _read(x, dims, i, tap, "add"))
        return total / divisor(i).to(total.dtype)

    return computed(out.shape, out.dtype, at)


def _average_backward(out: Spec, grad: View, dims: Sequence[Windows], divisor: Divisor) -> View:
    rank, dtype = len(dims), wide(out.dtype)
    shares = computed(grad.shape, dtype, lambda i: grad[i] / divisor(i).to(dtype))
    for dim in range(-1, -rank - 1, -1):  # The last goes first: it is the dearest, and a pool has fewer rows.
        shares = _spread(shares, grad.rank + dim, dims[dim], out.shape[dim])
    return computed(out.shape, out.dtype, shares.__getitem__)


def _spread(shares: View, dim: int, windows: Windows, extent: Extent) -> View:
    """Each of `extent` elements along `dim` sums the shares of the windows that cover it."""

    def at(i: Indices) -> Expr:
        return gathered([windows], (shares.shape[dim],), (i[dim],), lambda w, _: shares[with_item(i, dim, *w)])

    return computed(with_item(shares.shape, dim, extent), shares.dtype, at)


def _volume(lengths: Sequence[Ix], plane: Shape) -> Expr:
    if all(isinstance(length, int) for length in lengths):
        return const(math.prod(lengths), torch.int64)  # type: ignore[arg-type]
    return functools.reduce(operator.mul, (iota(length, position_type(product(plane))) for length in lengths))


@_by_rank("max_pool{}d_with_indices")
def max_pool(
    rank: int,
    outs: Sequence[Spec],
    x: View,
    size: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    dilation: Shape = (1,),
    ceil_mode: bool = False,
) -> tuple[View, View]:
    dims = slidings(rank, size, stride, padding, dilation, ceil_mode)
    values, positions = _max_pool(outs[0], x, dims)
    # A dilated window may hold nothing but padding, which no code stands for.
    if (parts := dequantized(x)) and parts.keeps_order and all(dim.dilation == 1 for dim in dims):
        codes, first = _max_pool(outs[0], parts.codes, dims)[0], (0,) * x.rank
        values = computed(
            codes.shape, x.dtype, lambda i: (codes[i].to(x.dtype) - parts.zero[first]) * parts.scale[first]
        )
    return values, positions


@_by_rank("max_pool{}d_with_indices_backward")
def max_pool_backward(rank: int, out: Spec, grad: View, x: View, *arguments: Any) -> View:
    *window, positions = arguments
    return _max_pool_backward(out, grad, positions, slidings(rank, *window))


def _sliding_average(
    plane: Shape,
    size: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Extent | None = None,
) -> tuple[Sequence[Windows], Divisor]:
    dims = slidings(len(plane), size, stride, padding, 1, ceil_mode)

    def divisor(window: Indices) -> Expr:
        if divisor_override is not None:
            return iota(divisor_override)
        lengths = []
        for dim, w, extent in zip(dims, window[-len(dims) :], plane, strict=True):
            margin = dim.padding if count_include_pad else 0
            start, stop = dim.element(w, 0), dim.element(w, dim.size)
            whole = margin == dim.padding and not ceil_mode
            lengths.append(dim.size if whole else minimum(stop, extent + margin) - maximum(start, -margin))
        return _volume(lengths, plane)

    return dims, divisor


@_by_rank("avg_pool{}d")
def avg_pool(rank: int, out: Spec, x: View, *window: Any) -> View:
    return _average(out, x, *_sliding_average(x.shape[-rank:], *window))


@_by_rank("avg_pool{}d_backward")
def avg_pool_backward(rank: int, out: Spec, grad: View, x: View, *window: Any) -> View:
    return _average_backward(out, grad, *_sliding_average(x.shape[-rank:], *window))


def _adaptive(plane: Shape, counts: Shape) -> tuple[Sequence[Windows], Divisor]:
    dims = list(map(adaptive, plane, counts))
    return dims, lambda window: _volume(
        [dim.length(w) for dim, w in zip(dims, window[-len(dims) :], strict=True)], plane
    )


@_by_rank("_adaptive_avg_pool{}d")
def adaptive_avg_pool(rank: int, out: Spec, x: View, size: Shape) -> View:
    dims, divisor = _adaptive(x.shape[-rank:], out.shape[-rank:])
    if not (x.dtype.is_floating_point and isinstance(dims[-1], Uneven) and hint(out.shape[-1]) <= _FEW_OUTPUTS):
        return _average(out, x, dims, divisor)

    # Whole rows are added first, in vectors. So few outputs would fill none.
    def of_rows(i: Indices) -> Expr:
        column = x.reindexed(x.shape[:-1], lambda j: (*j, i[-1]))
        return combined(
            "add", [dim.size for dim in dims[:-1]], lambda tap: _read(column, dims[:-1], i[:-1], tap, "add")
        )

    rows = computed((*out.shape[:-1], x.shape[-1]), wide(x.dtype), of_rows)
    return _average(out, rows, dims[-1:], divisor)


@_by_rank("_adaptive_avg_pool{}d_backward")
def adaptive_avg_pool_backward(rank: int, out: Spec, grad: View, x: View) -> View:
    return _average_backward(out, grad, *_adaptive(x.shape[-rank:], grad.shape[-rank:]))


@_by_rank("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, outs: Sequence[Spec], x: View, size: Shape) -> tuple[View, View]:
    if not x.dtype.is_floating_point:
        raise Rejected(f"eager has no adaptive max pooling of {x.dtype}")
    return _max_pool(outs[0], x, _adaptive(x.shape[-rank:], outs[0].shape[-rank:])[0])


@_by_rank("adaptive_max_pool{}d_backward")
def adaptive_max_pool_backward(rank: int, out: Spec, grad: View, x: View, positions: View) -> View:
    return _max_pool_backward(out, grad, positions, _adaptive(x.shape[-rank:], grad.shape[-rank:])[0])
