"""Ops that only move indices: every element of the result is one element of the operand."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch_backend._ir.view import Indices, View, in_memory
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import Extent, Ix, product
from torch_backend._symbolic.layout import Shape, flatten, unflatten
from torch_backend._symbolic.ranges import floor_divide, maximum, pick


def from_front(position: Extent, extent: Extent) -> Extent:
    """A position that counts from the end if it is negative."""
    return pick(position, position, position + extent)


def modulo(x: Ix, divisor: Extent) -> Ix:
    """`x % divisor`, which does not raise for the extent of an empty tensor."""
    return x - floor_divide(x, divisor) * divisor


def without(items: Sequence[Any], *positions: int) -> tuple[Any, ...]:
    return tuple(item for n, item in enumerate(items) if n not in positions)


def narrowed(x: View, dim: int, start: Extent, extent: Extent, step: Extent = 1) -> View:
    return x.reindexed(with_item(x.shape, dim, extent), lambda i: with_item(i, dim, start + i[dim] * step))


def selected(x: View, dim: int, position: Extent) -> View:
    return x.reindexed(without(x.shape, dim), lambda i: (*i[:dim], position, *i[dim:]))


def permuted(x: View, dims: Sequence[int]) -> View:
    places = [list(dims).index(dim) for dim in range(x.rank)]
    return x.reindexed([x.shape[dim] for dim in dims], lambda i: [i[place] for place in places])


def unpermuted(x: View, dims: Sequence[int]) -> View:
    return permuted(x, [list(dims).index(dim) for dim in range(x.rank)])


def stored(x: View, order: Sequence[int]) -> View:
    """A copy with its dimensions in `order` in memory."""
    return unpermuted(in_memory(permuted(x, order)), order)


def reshaped(x: View, shape: Sequence[Extent]) -> View:
    if x.shape == tuple(shape):
        return x
    if 0 in shape or 0 in x.shape:
        return x.reindexed(shape, lambda i: [0] * x.rank)
    old, new = (tuple(extent for extent in extents if extent != 1) for extents in (x.shape, shape))
    groups = _groups(old, new)

    def index(i: Indices) -> list[Ix]:
        given = iter([k for k, extent in zip(i, shape, strict=True) if extent != 1])
        found = iter([k for was, now in groups for k in unflatten(flatten([next(given) for _ in now], now), was)])
        return [0 if extent == 1 else next(found) for extent in x.shape]

    return x.reindexed(shape, index)


def _groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest runs of dimensions that hold the same elements before and after a reshape.

    Equal symbolic products may be spelled differently, so a match on either side of a boundary proves it.
    """
    for a in range(1, len(old)):
        for b in range(1, len(new)):
            if product(old[:a]) == product(new[:b]) or product(old[a:]) == product(new[b:]):
                return _groups(old[:a], new[:b]) + _groups(old[a:], new[b:])
    return [(old, new)]


@lowers(aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, aten.lift_fresh, aten.lift_fresh_copy)
def alias(out: Spec, x: View) -> View:
    return x


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten._reshape_alias, aten._reshape_copy)
@lowers(aten.reshape, aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy)
def reshape(out: Spec, x: View, *_: Any) -> View:
    return reshaped(x, out.shape)


@lowers(aten.expand, aten.expand_copy)
def expand(out: Spec, x: View, size: Shape, implicit: bool = False) -> View:
    return x.broadcast(out.shape)


@lowers(aten.permute, aten.permute_copy)
def permute(out: Spec, x: View, dims: Sequence[int]) -> View:
    return permuted(x, [dim_of(dim, x.rank) for dim in dims])


@lowers(aten.transpose, aten.transpose_copy, aten.t, aten.t_copy)
def transpose(out: Spec, x: View, a: int = 0, b: int = -1) -> View:
    a, b = dim_of(a, x.rank), dim_of(b, x.rank)
    return permuted(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


@lowers(aten.slice, aten.slice_copy)
def slice_(
    out: Spec, x: View, dim: int = 0, start: Extent | None = None, end: Extent | None = None, step: Extent = 1
) -> View:
    dim = dim_of(dim, x.rank)
    return narrowed(x, dim, maximum(from_front(start or 0, x.shape[dim]), 0), out.shape[dim], step)


@lowers(aten.narrow.default, aten.narrow_copy)
def narrow(out: Spec, x: View, dim: int, start: Extent, length: Extent) -> View:
    return slice_(out, x, dim, start)


@lowers(aten.select, aten.select_copy)
def select(out: Spec, x: View, dim: int, position: Extent) -> View:
    return selected(x, dim_of(dim, x.rank), from_front(position, x.shape[dim]))


@lowers(aten.split, aten.split_copy, aten.unsafe_split)
@lowers(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
def split(outs: Sequence[Spec], x: View, sizes: Any, dim: int = 0) -> tuple[View, ...]:
    dim = dim_of(dim, x.rank)
    extents = [out.shape[dim] for out in outs]
    starts = accumulate(extents, initial=0)
    return tuple(narrowed(x, dim, start, extent) for extent, start in zip(extents, starts, strict=False))


@lowers(aten.unbind, aten.unbind_copy)
def unbind(outs: Sequence[Spec], x: View, dim: int = 0) -> tuple[View, ...]:
    return tuple(selected(x, dim_of(dim, x.rank), position) for position in range(len(outs)))


@lowers(aten.repeat)
def repeat(out: Spec, x: View, repeats: Shape) -> View:
    added = len(out.shape) - x.rank
    return x.reindexed(
        out.shape,
        lambda i: [
            k if times == 1 else modulo(k, extent)
            for k, times, extent in zip(i[added:], repeats[added:], x.shape, strict=True)
        ],
    )


@lowers(aten.flip)
def flip(out: Spec, x: View, dims: Sequence[int]) -> View:
    flipped = {dim_of(dim, x.rank) for dim in dims}
    return x.reindexed(x.shape, lambda i: [x.shape[d] - 1 - k if d in flipped else k for d, k in enumerate(i)])


@lowers(aten.rot90)
def rot90(out: Spec, x: View, turns: int = 1, dims: Sequence[int] = (0, 1)) -> View:
    for _ in range(turns % 4):
        x = transpose(out, flip(out, x, dims[1:]), *dims)
    return x


@lowers(aten.roll)
def roll(out: Spec, x: View, shifts: Shape, dims: Sequence[int] = ()) -> View:
    if not dims or not x.rank:
        return reshaped(_rolled(reshaped(x, [x.numel]), 0, shifts[0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _rolled(x, dim_of(dim, x.rank), shift)
    return x


def _rolled(x: View, dim: int, shift: Extent) -> View:
    n = x.shape[dim]
    shift = modulo(shift, n)
    return x.reindexed(x.shape, lambda i: with_item(i, dim, pick(k := i[dim] - shift, k, k + n, n)))


@lowers(aten.unfold, aten.unfold_copy)
def unfold(out: Spec, x: View, dim: int, size: Extent, step: Extent) -> View:
    if not x.rank:
        return x.broadcast(out.shape)
    dim = dim_of(dim, x.rank)
    return x.reindexed(out.shape, lambda i: with_item(i[:-1], dim, i[dim] * step + i[-1]))


@lowers(aten.diagonal, aten.diagonal_copy)
def diagonal(out: Spec, x: View, offset: Extent = 0, rows: int = 0, columns: int = 1) -> View:
    starts = {dim_of(rows, x.rank): maximum(-offset, 0), dim_of(columns, x.rank): maximum(offset, 0)}

    def index(i: Indices) -> list[Ix]:
        others = iter(i)
        return [starts[dim] + i[-1] if dim in starts else next(others) for dim in range(x.rank)]

    return x.reindexed(out.shape, index)


@lowers(aten.pixel_shuffle)
def pixel_shuffle(out: Spec, x: View, r: int) -> View:
    def index(i: Indices) -> Indices:
        *batch, c, h, w = i
        return *batch, (c * r + h % r) * r + w % r, h // r, w // r

    return x.reindexed(out.shape, index)


@lowers(aten.pixel_unshuffle)
def pixel_unshuffle(out: Spec, x: View, r: int) -> View:
    def index(i: Indices) -> Indices:
        *batch, c, h, w = i
        return *batch, c // (r * r), h * r + c // r % r, w * r + c % r

    return x.reindexed(out.shape, index)


@lowers(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(out: Spec, x: View, groups: Extent) -> View:
    members = x.shape[1] // groups
    return x.reindexed(out.shape, lambda i: with_item(i, 1, i[1] % groups * members + i[1] // groups))
