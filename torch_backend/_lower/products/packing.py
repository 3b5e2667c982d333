"""Weights in panels, which register tiles read straight through memory. Live ones are packed by a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_backend._ir.expr import Expr, const, iota, where
from torch_backend._ir.tiles import fastest_tile
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import cpu_of
from torch_backend._ops.weights import WINOGRAD, pack_weight, pack_winograd
from torch_backend._symbolic.index import Extent, Ix, divide_exactly
from torch_backend._symbolic.layout import dense_strides
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

_BALANCED_CORES = 4


def panel_width(columns: Extent, target: CpuTarget) -> int | None:
    """A width in whole vectors that divides `columns`, and that tiles cover well."""
    vectors = (4, 3, 5, 6, 2) if target.registers > 16 else (4, 2, 3)
    widths = (n * target.lanes for n in (*vectors, *[1] * (columns == target.lanes)))
    return next((width for width in widths if columns % width == 0), None) if isinstance(columns, int) else None


def narrow_width(columns: int, target: CpuTarget) -> int:
    """For weights that are always packed, with zeros after the last column.

    Few rows make a task of each panel, so it is the width that leaves the fewest columns and cores idle.
    """
    cores = min(target.cores, _BALANCED_CORES)
    widths = [n * target.lanes for n in ((4, 3, 2) if target.registers > 16 else (4, 2))]

    def waste(width: int) -> tuple[bool, bool, int]:
        return columns % width > 0, width < 3 * target.lanes, -ceil_div(columns, width) % cores * width

    return min(widths, key=waste)


def stored(site: Site, shape: Sequence[Extent], dtype: torch.dtype, at: Callable[[Indices], Expr]) -> View:
    view = computed(shape, dtype, at)
    site.builder.items.append(view)
    site.builder.assign_buffer(view, dense_strides(view.shape), site.device)
    return view


def _frozen(site: Site, pack: Any, node: fx.Node, shape: Sequence[Extent], dtype: torch.dtype, *args: Any) -> View:
    return site.freezer.once(pack, (node, *args), {}, node.meta["val"].new_empty(shape, dtype=dtype))


def by_column(panels: View) -> View:
    """From [panel, *rest, word, column, term] to [column, *rest, input]."""
    count, *rest, words, width, terms = panels.shape
    return panels.reindexed(
        (count * width, *rest, words * terms),
        lambda i: (i[0] // width, *i[1:-1], i[-1] // terms, i[0] % width, i[-1] % terms),
    )


def in_panels(site: Site, weight: View, order: Sequence[int], width: Extent, node: fx.Node | None) -> View:
    """`weight` with its dimensions in `order`, the first being the columns. `node` is given if it is frozen."""
    ordered = permuted(weight, order)
    (columns, *rest, inputs), tile = ordered.shape, fastest_tile(weight.dtype, weight.dtype, cpu_of(site, weight.dtype))
    terms = 1 if divide_exactly(inputs, tile.packed) is None else tile.packed
    shape = (columns // width, *rest, inputs // terms, width, terms)
    if node is not None:
        return by_column(_frozen(site, pack_weight, node, shape, weight.dtype, tuple(order), width, terms))

    def at(i: Indices) -> Expr:
        return ordered[(i[0] * width + i[-2], *i[1:-3], i[-3] * terms + i[-1])]

    return by_column(stored(site, shape, weight.dtype if terms > 1 else torch.float32, at))


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def permuted(x: View, order: Sequence[int]) -> View:
    return x.reindexed([x.shape[dim] for dim in order], lambda i: [i[order.index(dim)] for dim in range(x.rank)])


def winograd_points(site: Site, taps: View, order: Sequence[int], width: int, node: fx.Node | None) -> View:
    """From [output, 3, 3, *inputs] to the first of the 36 points, as [output, *inputs]. The rest is as `in_panels`."""
    outputs, _, _, *inputs = taps.shape
    shape = outputs // width, 6, 6, *inputs, width, 1

    def at(i: Indices) -> Expr:
        panel, down, across, *channel, place, _ = i
        return _point(down, lambda r: _point(across, lambda s: taps[(panel * width + place, r, s, *channel)]))

    if node is None:
        points = stored(site, shape, torch.float32, at)
    else:
        points = _frozen(site, pack_winograd, node, shape, taps.dtype, tuple(order), width)
    return by_column(points).reindexed((outputs, *inputs), lambda i: (i[0], 0, 0, *i[1:]))


def _point(point: Ix, tap: Callable[[int], Expr]) -> Expr:
    def factor(n: int) -> Expr:
        value: Expr = const(0, torch.float32)
        for candidate, factors in enumerate(WINOGRAD):
            value = where(iota(point, torch.int32).eq(candidate), factors[n], value) if factors[n] else value
        return value

    return factor(0) * tap(0) + factor(1) * tap(1) + factor(2) * tap(2)
