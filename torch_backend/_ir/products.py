"""Products as expressions. A matrix product, an einsum and a convolution are each a sum of `left * right`."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._ir.expr import Expr, Reduce, apply, cases, const, iota, where
from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.node import axes_of, substitute, walk


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Expr):
    """The sum of `left * right` over the axes `over`, in any order. Both are widened to `dtype`, the accumulator's."""

    over: tuple[Axis, ...]
    left: Expr
    right: Expr
    dtype: torch.dtype

    @property
    def factors(self) -> tuple[Expr, Expr]:
        return self.left, self.right

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        return summary | {"axes": summary["axes"] - set(self.over)}

    @property
    def sides(self) -> tuple[frozenset[Axis], frozenset[Axis]]:
        """The axes of the result that only the left factor moves with, and those that only the right one does."""
        return self.axes - self.right.axes, self.axes - self.left.axes

    @property
    def is_plain(self) -> bool:
        """Whether it may share a kernel with other products."""
        return not isinstance(self, Attention | Window)

    @property
    def meaning(self) -> Expr:
        return Reduce("add", self.over, self.left.to(self.dtype) * self.right.to(self.dtype), None)


@dataclass(frozen=True, eq=False, repr=False)
class GroupedDot(Dot):
    """The last axis of `over` goes through a group, whose int32 sum from `start` joins the total times `scale`.

    Each of those two moves with one side at most. With `nibbles`, `right` is a byte of two unsigned weights: the low
    half for the first four of every eight terms, and the high half for the rest.
    """

    start: Expr
    scale: Expr
    nibbles: bool

    @property
    def meaning(self) -> Expr:
        *groups, term = self.over
        right = nibble(self.right, term // 4 % 2) if self.nibbles else self.right
        group = Reduce("add", (term,), self.left.to(torch.int32) * right.to(torch.int32), None) + self.start
        return Reduce("add", tuple(groups), group.to(self.dtype) * self.scale, None)


def nibble(byte: Expr, half: Ix) -> Expr:
    return (byte >> iota(4 * half, torch.int32)) & 15


class Softmax(enum.Enum):
    """What a row gives in which every score is hidden."""

    NAN = enum.auto()
    ZERO = enum.auto()


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Dot):
    """A chained product over the keys: `left` is a score, which may hold products of its own, and weighs `right`.

    With a `softmax`, the weights are that of the scores. A score is hidden, and has no weight, unless `visible >= 0`.
    Dropout multiplies the softmax's weights by `kept`.
    """

    visible: Ix
    softmax: Softmax | None
    kept: Expr | None

    @property
    def sides(self) -> tuple[frozenset[Axis], frozenset[Axis]]:
        """Queries that share their keys and values, and the elements of a value."""
        keys = [dot.factors[self.key_side(dot)] for dot in products_in(self.left)]
        return self.axes - axes_of(self.right, *keys), self.axes - axes_of(self.left, self.visible, self.kept or 0)

    @property
    def meaning(self) -> Expr:
        if self.softmax is None:
            return Reduce("add", self.over, self.score * self.right, None)
        weight = self.weight if self.kept is None else self.weight * self.kept
        return Reduce("add", self.over, weight * self.right, None) / self.total

    @property
    def score(self) -> Expr:
        return cases(self.visible, self.left, self.hidden)

    @property
    def shift(self) -> Expr:
        return shift_for(Reduce("max", self.over, self.score, None))

    @property
    def weight(self) -> Expr:
        return apply("exp", self.score - self.shift)

    @property
    def total(self) -> Expr:
        return self.divisor(Reduce("add", self.over, self.weight, None))

    @property
    def hidden(self) -> Expr:
        return const(-math.inf if self.softmax else 0, self.dtype)

    def key_side(self, dot: Dot) -> int:
        """Which factor of a product in the score has the keys. The other does not move with them."""
        return int(not dot.right.axes.isdisjoint(self.over))

    def divisor(self, total: Expr) -> Expr:
        return where(total.eq(0), 1, total) if self.softmax is Softmax.ZERO else total

    def can_ride_with(self, other: Dot) -> bool:
        """Whether the kernel of `other` would find the scores of both at once."""
        if type(other) is not Attention or (other.over, other.visible) != (self.over, self.visible):
            return False
        shares_a_product = not set(products_in(self.left)).isdisjoint(products_in(other.left))
        is_alike = self.axes == other.axes and self.sides == other.sides
        return self.softmax is None and other.softmax is None and shares_a_product and is_alike


@dataclass(frozen=True, eq=False, repr=False)
class Normalizer(Attention):
    """One of the two numbers by which a query's weights are `exp(score - shift) / total`. It ignores `right`."""

    is_total: bool

    @property
    def meaning(self) -> Expr:
        return self.total if self.is_total else self.shift

    def can_ride_with(self, other: Dot) -> bool:
        def softmax(dot: Attention) -> tuple[Any, ...]:
            return dot.over, dot.left, dot.visible, dot.softmax

        return isinstance(other, Attention) and softmax(other) == softmax(self)


def shift_for(top: Expr) -> Expr:
    """What a softmax subtracts from scores of which `top` is the largest."""
    return where(top.eq(-math.inf), 0, top)


class WindowForm(enum.Enum):
    """Lowering chooses, since it lays out the weights. But for a depthwise form, they are in panels."""

    DEPTHWISE = enum.auto()  # Or groups that are narrower than a vector, each with as many outputs as inputs.
    DIRECT = enum.auto()
    WINOGRAD = enum.auto()


@dataclass(frozen=True, eq=False, repr=False)
class Window(Dot):
    """A convolution in two dimensions or more. Its `left` is a pixel, which is computed once for all its taps.

    For each dimension, `pixels` and `taps` have an axis (or 0 for an extent of 1), and `positions` the output's index.
    `over` has the taps, and then any input channel. `transformed` is the first of `right`'s 36 Winograd points, if
    those are in memory.
    """

    pixels: tuple[Any, ...]
    taps: tuple[Any, ...]
    positions: tuple[Ix, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    form: WindowForm
    transformed: Expr | None

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        return summary | {"axes": summary["axes"] - set(self.pixels)}

    @property
    def meaning(self) -> Expr:
        each = zip(self.pixels, self.positions, self.strides, self.taps, self.dilations, strict=True)
        left = substitute(self.left, {y: p * stride + tap * gap for y, p, stride, tap, gap in each if y != 0})
        return Reduce("add", self.over, left * self.right, None)


def products_in(*roots: Any) -> list[Dot]:
    """The outermost ones."""
    nodes = walk(roots, lambda node: () if isinstance(node, Dot) else node.children)
    return [node for node in nodes if isinstance(node, Dot)]
