"""What fusion must know about a kernel with products: where a read is, how often it is done, and what may join."""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.products import Attention, Dot, Window, WindowForm
from torch_backend._ir.view import Multiplied, Read, View
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._symbolic.index import Axis, Lookup, hint, nonnegative
from torch_backend._symbolic.layout import only_axes, points
from torch_backend._symbolic.node import axes_of, find, walk
from torch_backend._target import CpuTarget, Target


class Place(enum.Enum):
    OUTSIDE = enum.auto()  # Of every product.
    SCORE = enum.auto()  # Attention's, which may hold a product of its own.
    PIXEL = enum.auto()  # A depthwise convolution's, which may too.
    FACTOR = enum.auto()


def placed_reads(root: Any, place: Place) -> Iterator[tuple[Read, Place]]:
    for node in walk([root], lambda node: () if isinstance(node, Dot) else node.children):
        if isinstance(node, Read):
            yield node, place
        for child in node.children if isinstance(node, Dot) else ():
            yield from placed_reads(child, _place_of_left(node) if child is node.left else Place.FACTOR)
            if isinstance(node, Attention) and child is node.right:  # Which may be the same node as the score.
                yield from placed_reads(child, Place.FACTOR)


def _place_of_left(dot: Dot) -> Place:
    is_depthwise = isinstance(dot, Window) and dot.form is WindowForm.DEPTHWISE
    return Place.SCORE if isinstance(dot, Attention) else Place.PIXEL if is_depthwise else Place.FACTOR


def can_expand(window: Dot, view: Multiplied, read: Read) -> bool:
    """Whether the product gives a depthwise convolution's pixels from the same pixels of a narrower map."""
    channel = [axis for axis in window.right.axes if axis not in window.over]
    if not (isinstance(window, Window) and window.over == only_axes(window.taps) and _is_shallow(view.element)):
        return False
    for index, extent in zip(read.indices, view.shape, strict=True):
        if axes_of(index) & {*channel} and not (nonnegative(index) and nonnegative(extent - 1 - index)):
            return False  # Under a pad or a cat of channels. The weights are staged with no guard.
    dot: Any = view.at(read.indices)
    is_by_channel = dot.right.axes - {*dot.over} == {*channel} and dot.left.axes.isdisjoint(channel)
    return is_by_channel and dot.dtype == window.dtype and not find(Lookup, *read.indices)


def is_worth_expanding(view: Multiplied, target: Target) -> bool:
    """Blocks compute their margins again. That costs more than a trip through the last cache, and less than memory."""
    if not (isinstance(target, CpuTarget) and _is_shallow(view.element)):
        return False
    return hint(view.numel) * view.dtype.itemsize > FUSION.near_share * target.last_cache_bytes


def _is_shallow(dot: Any) -> bool:
    is_one_run = type(dot) is Dot and len(dot.over) == 1 and isinstance(dot.over[0].extent, int)
    return is_one_run and points(dot.over) <= FUSION.deepest_expansion


def evaluations_inside(read: Read, place: Place, products: Sequence[Dot], guarded: bool = False) -> float:
    if place is Place.SCORE:
        return points(products[0].axes - products[0].sides[1]) * points(products[0].over)
    stagings = 1 if any(isinstance(dot, Window) for dot in products) else FUSION.stagings
    return min(points(read.axes), hint(read.view.numel) if guarded else math.inf) * stagings


def _sides(axes: Sequence[Axis], dots: Sequence[Any]) -> list[tuple[frozenset[Axis], ...]]:
    """For each product: its batch axes and its two sides, once divisions are split away."""
    fine, dots = split_axes(axes, dots)
    return [(frozenset(fine).difference(*dot.sides), *dot.sides) for dot in dots]


def can_join(axes: Sequence[Axis], present: Sequence[Dot], view: Multiplied, reads: Sequence[Read]) -> bool:
    """Whether a kernel over `axes` could compute these reads with the reuse that the product has by itself."""
    dots: list[Any] = [view.at(read.indices) for read in reads]
    every = [*present, *dots]
    if len(every) > (FUSION.most_products if all(dot.is_plain for dot in every) else 1):
        return False
    if (
        len(reads) * points(axes) > hint(view.numel)
        or min(len({dot.left for dot in dots}), len({dot.right for dot in dots})) > 1
    ):
        return False
    if isinstance(dots[0], Window):  # Its tactics cut the map into rectangles.
        used = only_axes(reads[0].indices)
        extents = [index.extent if isinstance(index, Axis) else 1 if index == 0 else None for index in reads[0].indices]
        return extents == list(view.shape) and len(used) == len(axes) and set(used) == set(axes)
    (own,), found = _sides(only_axes(view.own_indices), [view.element]), _sides(axes, every)
    return len(set(found)) == 1 and points(found[0][0]) <= points(own[0])


def attention_of(view: View) -> Attention | None:
    return view.element if isinstance(view, Multiplied) and isinstance(view.element, Attention) else None


def can_score(axes: Sequence[Axis], attention: Dot, view: Multiplied, read: Read) -> bool:
    """Whether the product is one of queries and keys, each of which attention would compute once."""
    dot, key = view.at(read.indices), attention.over[-1]
    if type(dot) is not Dot or dot.dtype != attention.dtype or (key in dot.left.axes) == (key in dot.right.axes):
        return False
    (own,), (found,) = _sides(only_axes(view.own_indices), [view.element]), _sides(axes, [dot])
    queries = 1 if key in dot.right.axes else 2
    is_once = evaluations_inside(read, Place.SCORE, [attention]) <= hint(view.numel)
    return is_once and points(found[queries]) >= points(own[queries])
