"""Take a kernel apart into its products, their three kinds of axes, and the epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch_backend._ir.expr import Expr, Load
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.products import Dot, GroupedDot, products_in
from torch_backend._ir.tiles import FLOAT_TILE, Tile, fastest_tile, uint4
from torch_backend._schedule.accesses import footprint, pace
from torch_backend._schedule.order_axes import by_stride, merge_axes
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._symbolic.index import Axis, divide_exactly
from torch_backend._symbolic.node import find, substitute
from torch_backend._target import CpuTarget


@dataclass(frozen=True)
class Term:
    """The factors of `dot` in the types of a `tile`. The axes `over` count words, and `word` goes through one.

    Those of a `GroupedDot` are followed by its start and its scale.
    """

    dot: Dot
    tile: Tile
    word: tuple[Axis, ...]
    over: tuple[Axis, ...]
    factors: tuple[Expr, ...]

    @staticmethod
    def of(dot: Dot, tile: Tile = FLOAT_TILE) -> Term:
        if tile is FLOAT_TILE:
            return Term(dot, tile, (), *split_axes(dot.over, [factor.to(tile.total) for factor in dot.factors]))
        *others, last = dot.over
        words, place = Axis(f"{last.name}w", 0, last.extent // tile.packed), Axis(f"{last.name}p", 0, tile.packed)
        if words.extent == 1 and others and not isinstance(dot, GroupedDot):  # As for a pixel of four channels.
            word, factors = split_axes([last], dot.factors)
            return Term(dot, tile, word, *split_axes(others, factors))
        given = (*dot.factors, dot.start, dot.scale) if isinstance(dot, GroupedDot) else dot.factors
        word, factors = split_axes([place], [substitute(x, {last: words * tile.packed + place}) for x in given])
        return Term(dot, tile, word, *split_axes([*others, words], factors))

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.dot, GroupedDot)

    def word_of(self, side: int) -> tuple[Axis, ...]:
        """The same bytes hold both halves of a word of nibbles."""
        return self.word[1:] if self.tile.types[side] == uint4 else self.word

    def in_order_of(self, side: int) -> Term:
        """With its axes as one factor has them in memory."""
        if self.is_grouped:
            return self
        over, factors = merge_axes(in_memory_order(self.over, self.factors[side]), self.factors)
        return replace(self, over=over, factors=factors)


@dataclass(frozen=True)
class Products:
    """`sides` are the axes of the left factors alone, and of the right ones alone. `stores` still hold the dots."""

    batch: tuple[Axis, ...]
    sides: tuple[tuple[Axis, ...], ...]
    dots: tuple[Dot, ...]
    stores: tuple[Store, ...]

    def terms(self, target: CpuTarget) -> list[tuple[Term, ...]]:
        """The ways to compute them: each in its fastest tile, and all in float32 if their sums are floats."""
        ways = [tuple(Term.of(dot, _tile_for(dot, target)) for dot in self.dots)]
        if all(dot.dtype.is_floating_point and not isinstance(dot, GroupedDot) for dot in self.dots):
            ways.append(tuple(map(Term.of, self.dots)))
        return [*dict.fromkeys(ways)]


def _tile_for(dot: Dot, target: CpuTarget) -> Tile:
    if isinstance(dot, GroupedDot):
        return fastest_tile(dot.left.dtype, uint4 if dot.nibbles else dot.right.dtype, target)
    tile = fastest_tile(dot.left.dtype, dot.right.dtype, target)
    has_whole_words = divide_exactly(dot.over[-1].extent, tile.packed) is not None
    return tile if tile.total == dot.dtype and has_whole_words else FLOAT_TILE


def take_apart(kernel: Kernel) -> Products:
    axes, stores = split_axes(kernel.outer, kernel.stores)
    axes, dots = by_stride(axes, stores), products_in(*stores)
    kinds = [frozenset(axes).difference(*(dot.axes - dot.sides[side] for dot in dots)) for side in (0, 1)]
    kinds[1] -= kinds[0]  # An axis that no factor moves with counts as the left one's.
    groups = []
    for kind, factor in ((frozenset(axes) - kinds[0] - kinds[1], None), *zip(kinds, dots[0].factors)):
        group, stores = merge_axes(in_memory_order([axis for axis in axes if axis in kind], factor), stores)
        groups.append(group)
    return Products(groups[0], tuple(groups[1:]), tuple(products_in(*stores)), stores)


def main_load(value: Expr) -> Load | None:
    """The one that sets the speed of computing `value`."""
    return max(find(Load, value), key=footprint, default=None)


def in_memory_order(axes: Iterable[Axis], value: Expr | None) -> Sequence[Axis]:
    load = main_load(value) if value else None
    return sorted(axes, key=lambda axis: -(pace(load.index, axis) or 1 << 60)) if load else list(axes)
