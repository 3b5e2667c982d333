"""`affine_grid` and `grid_sample`. A grid lists a point's coordinates from the last dimension to the first."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Const, Expr, cases, const, iota, where
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.builder import copy_of
from torch_backend._lower.formulas.elementwise import fma, least, require_floats
from torch_backend._lower.formulas.grids import CUBIC, FARTHEST, LINEAR, NEAREST, ZEROS, GridSide, Tap
from torch_backend._lower.formulas.places import accumulated, filled
from torch_backend._lower.formulas.positions import as_int32
from torch_backend._lower.rules.creation import linspace
from torch_backend._lower.rules.views import permuted, stored, unpermuted
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend._symbolic.index import Extent, Ix, Lookup, hint, product
from torch_backend._symbolic.ranges import minimum, nonnegative
from torch_backend.errors import Rejected

_AS_CUDNN = LINEAR, ZEROS, True  # The one mode, padding and `align_corners` for which `grid_sample` calls cuDNN.
LEAST_CHANNELS = 8  # That are worth a vector of their own.
_MOST_PIXELS_A_POINT = 4  # With more, a copy of the image is mostly left unread.


@lowers(aten.affine_grid_generator.default)
def affine_grid(out: Spec, theta: View, size: Any, align_corners: bool) -> View:
    def ramp(n: Extent) -> View:
        if n == 1:
            return filled((1,), out.dtype, 0)
        line, exact = linspace(replace(out, shape=(n,)), -1, 1, n), wide(out.dtype)
        return (
            line
            if align_corners
            else computed(
                (n,), out.dtype, lambda i: (line[i] * iota(n - 1).to(exact)).to(out.dtype) / iota(n).to(exact)
            )
        )

    def at(i: Indices) -> Expr:
        first, *rest = ((line[(k,)], theta[i[0], i[-1], n]) for n, (line, k) in enumerate(zip(ramps, i[-2:0:-1])))
        return (
            functools.reduce(lambda total, term: fma(*term, total), rest, first[0] * first[1])
            + theta[i[0], i[-1], len(ramps)]
        )

    require_floats(out)
    ramps = [ramp(n) for n in out.shape[-2:0:-1]]
    return computed(out.shape, out.dtype, at)


class _Sampler:
    """A point is an index of the grid without its last dimension, and an element is one of the result."""

    def __init__(self, out: Spec, x: View, grid: View, mode: int, padding: int, align_corners: bool) -> None:
        require_floats(x, grid)
        if 0 in x.shape[2:] or x.dtype != grid.dtype or (mode == CUBIC and x.rank != 4):
            raise Rejected("eager refuses an empty image, a grid of another type, and cubic samples of a volume")
        if out.device.type == "cpu" and x.dtype.itemsize == 2:
            raise Rejected("eager rounds each step of a coordinate to the half type", "Sample in float32.")
        self.x, self.grid, self.dtype = x, grid, wide(x.dtype)
        # These kernels of eager's take a missing element for 0, and the others skip it. A NaN weight tells them apart.
        self.fills = mode == CUBIC or (out.device.type == "cpu" and x.rank == 4)
        contracted = out.device.type != "cpu" or x.rank == 4
        self.sides = [GridSide(extent, mode, padding, align_corners, self.dtype, contracted) for extent in x.shape[2:]]
        self.coordinates = [
            computed(grid.shape[:-1], self.dtype, lambda point, dim=dim: self.coordinate(point, dim)[0])  # type: ignore[misc]
            for dim in range(x.rank - 2)
        ]
        by_pixels = bool(_order_for_pixels(out, x, grid))
        self.taps = list(map(_tabulated_taps if by_pixels else _taps, self.sides, self.coordinates))
        self.reads_pairs = (
            out.device.type == "cpu" and mode == LINEAR and nonnegative(x.shape[-1] - 2) and not by_pixels
        )

    def coordinate(self, point: Indices, dim: int) -> tuple[Expr, Expr]:
        return self.sides[dim].coordinate(self.grid[(*point, len(self.sides) - 1 - dim)].to(self.dtype))

    def corner(self, element: Indices, which: Indices) -> list[Tap]:
        return [tap(k, (element[0], *element[2:])) for tap, k in zip(self.taps, which, strict=True)]

    def read(self, element: Indices, taps: Sequence[Tap]) -> Expr:
        """The two taps of a row come from a pair of neighbours even at its ends, since one gather fetches a pair."""
        row, column = (*element[:2], *(tap.index for tap in taps[:-1])), taps[-1].index
        if not self.reads_pairs:
            return self.x[(*row, column)]
        first, width = self.taps[-1](0, (element[0], *element[2:])).index, self.x.shape[-1]
        left = Lookup(least(first.value, as_int32(minimum(width - 2, FARTHEST))), width - 1, False)
        return where(column.value.eq(left.value), self.x[(*row, left)], self.x[(*row, left + 1)])

    def blended(self, element: Indices, factors: Callable[[Sequence[Tap]], Sequence[Expr]]) -> Expr:
        terms = []
        for which in itertools.product(*(range(side.taps) for side in self.sides)):
            taps = self.corner(element, which)
            value, inside = self.read(element, taps).to(self.dtype), _inside(taps)
            weight = functools.reduce(operator.mul, factors(taps))
            terms.append(where(inside, value, 0) * weight if self.fills else where(inside, value * weight, 0))
        return functools.reduce(operator.add, terms)


def _taps(side: GridSide, coordinates: View) -> Callable[[Ix, Indices], Tap]:
    return lambda k, point: side.tap(coordinates[point], k)


def _tabulated_taps(side: GridSide, coordinates: View) -> Callable[[Ix, Indices], Tap]:
    """Where vectors run along the channels, a kernel before finds the taps with vectors along the points."""

    def table(dtype: torch.dtype, part: Callable[[Tap], Expr]) -> View:
        return computed((side.taps, *coordinates.shape), dtype, lambda i: part(side.tap(coordinates[i[1:]], i[0])))

    index, inside = table(torch.int32, lambda tap: tap.index.value), table(torch.bool, lambda tap: tap.inside)
    weight, slope = table(side.dtype, lambda tap: tap.weight), table(side.dtype, lambda tap: tap.slope)
    return lambda k, point: Tap(
        Lookup(index[(k, *point)], side.extent, False), inside[(k, *point)], weight[(k, *point)], slope[(k, *point)]
    )


def _inside(taps: Sequence[Tap]) -> Expr:
    doubtful = [tap.inside for tap in taps if not isinstance(tap.inside, Const)]
    return functools.reduce(operator.and_, doubtful or [taps[0].inside])


def _order_for_pixels(out: Spec, x: View, grid: View) -> tuple[int, ...] | None:
    """Channels last, if copies in that order pay: a tap then loads a whole pixel, and gathers nothing."""
    points, pixels = hint(product(grid.shape[1:-1])), hint(product(x.shape[2:]))
    pays = hint(x.shape[1]) >= LEAST_CHANNELS and _MOST_PIXELS_A_POINT * points >= pixels
    return (0, *range(2, x.rank), 1) if out.device.type == "cpu" and pays else None


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(out: Spec, x: View, grid: View, *how: Any) -> View:
    order = _order_for_pixels(out, x, grid)
    is_in_order = out.operand_format in (torch.channels_last, torch.channels_last_3d)
    sampler = _Sampler(out, stored(x, order) if order and not is_in_order else x, grid, *how)
    samples = computed(out.shape, out.dtype, lambda i: sampler.blended(i, lambda taps: [tap.weight for tap in taps]))
    return copy_of(stored(samples, order)) if order else samples


@lowers(aten.cudnn_grid_sampler.default)
def cudnn_grid_sample(out: Spec, x: View, grid: View) -> View:
    return grid_sample(out, x, grid, *_AS_CUDNN)


@lowers(aten.cudnn_grid_sampler_backward.default)
def cudnn_grid_sample_backward(outs: Any, x: View, grid: View, grad: View) -> tuple[View | None, View]:
    return grid_sample_backward(outs, grad, x, grid, *_AS_CUDNN)


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(outs: Any, grad: View, x: View, grid: View, mode: int, *how: Any) -> tuple[View | None, View]:
    if grad.dtype != x.dtype:
        raise Rejected("eager refuses a gradient of another type than the image's")
    if order := _order_for_pixels(outs[1], x, grid):
        x, grad = stored(x, order), stored(grad, order)
    sampler = _Sampler(outs[1], x, grid, mode, *how[:2])
    rank, dtype = len(sampler.sides), sampler.dtype

    def share(i: Indices) -> Expr:  # The taps are the first dimensions.
        taps = sampler.corner(i[rank:], i[:rank])
        return where(_inside(taps), functools.reduce(operator.mul, [tap.weight for tap in taps]) * grad[i[rank:]], 0)

    def place(i: Indices) -> Indices:
        return *i[rank : rank + 2], *(tap.index for tap in sampler.corner(i[rank:], i[:rank]))

    def along(dim: int) -> View:
        def term(element: Indices) -> Expr:
            return grad[element] * sampler.blended(
                element, lambda taps: [t.slope if n == dim else t.weight for n, t in enumerate(taps)]
            )

        return computed(
            grid.shape[:-1], dtype, lambda i: reduction("add", x.shape[1:2], lambda c: term((i[0], *c, *i[1:])))
        )

    def moved(i: Indices) -> Expr:
        total: Expr = const(0, dtype)
        for n, dim in enumerate(reversed(range(rank if mode != NEAREST else 0))):
            total = cases(i[-1] - n, sums[dim][i[:-1]] * sampler.coordinate(i[:-1], dim)[1], total)
        return total

    def spread(order: Sequence[int]) -> View:
        shares = computed((*(side.taps for side in sampler.sides), *grad.shape), dtype, share)
        zeros = permuted(filled(x.shape, x.dtype, 0), order)
        return unpermuted(accumulated(outs[0], zeros, shares, lambda i: tuple(place(i)[dim] for dim in order)), order)

    sums = [along(dim) for dim in range(rank)]
    x_grad = outs[0] and (copy_of(spread(order)) if order else spread(range(x.rank)))
    return x_grad, computed(grid.shape, grid.dtype, moved)
