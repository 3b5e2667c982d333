"""Take a kernel apart into its products, their three kinds of axes, and the epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_backend._ir.expr import Expr, Load
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.products import Dot, products_in
from torch_backend._schedule.accesses import footprint, pace
from torch_backend._schedule.order_axes import by_stride, merge_axes
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._symbolic.index import Axis
from torch_backend._symbolic.node import find


@dataclass(frozen=True)
class Term:
    """The factors of `dot` over its axes, once those are split and ordered."""

    dot: Dot
    over: tuple[Axis, ...]
    factors: tuple[Expr, ...]

    @staticmethod
    def of(dot: Dot) -> Term:
        return Term(dot, *split_axes(dot.over, (dot.left, dot.right)))

    def in_order_of(self, side: int) -> Term:
        """With its axes as one factor has them in memory."""
        return Term(self.dot, *merge_axes(in_memory_order(self.over, self.factors[side]), self.factors))


@dataclass(frozen=True)
class Products:
    """`sides` are the axes of the left factors alone, and of the right ones alone. `stores` still hold the dots."""

    batch: tuple[Axis, ...]
    sides: tuple[tuple[Axis, ...], ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]


def take_apart(kernel: Kernel) -> Products:
    axes, stores = split_axes(kernel.outer, kernel.stores)
    axes, dots = by_stride(axes, stores), products_in(*stores)
    kinds = [frozenset(axes).difference(*(dot.axes - dot.sides[side] for dot in dots)) for side in (0, 1)]
    kinds[1] -= kinds[0]  # An axis that no factor moves with counts as the left one's.
    groups = []
    for kind, factor in ((frozenset(axes) - kinds[0] - kinds[1], None), *zip(kinds, dots[0].children)):
        group, stores = merge_axes(in_memory_order([axis for axis in axes if axis in kind], factor), stores)
        groups.append(group)
    return Products(groups[0], tuple(groups[1:]), tuple(map(Term.of, products_in(*stores))), stores)


def main_load(value: Expr) -> Load | None:
    """The one that sets the speed of computing `value`."""
    return max(find(Load, value), key=footprint, default=None)


def in_memory_order(axes: Iterable[Axis], value: Expr | None) -> Sequence[Axis]:
    load = main_load(value) if value else None
    return sorted(axes, key=lambda axis: -(pace(load.index, axis) or 1 << 60)) if load else list(axes)
