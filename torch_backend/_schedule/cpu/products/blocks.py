"""Several axes as one flat dimension of a product, cut into blocks.

n in 0..2, h in 0..56, w in 0..56, in blocks of 112    =>    for n: for hb in 0..28: { for hi in 0..2: for w: ... }
"""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

from torch_backend._ir.loops import For, band, block, loop_over
from torch_backend._schedule.primitives.restructure import split
from torch_backend._symbolic.index import Axis, Extent, Ix, divide_exactly, hint, product, stride_along
from torch_backend._symbolic.layout import flatten, points
from torch_backend._symbolic.node import axes_of, substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide, minimum

T = TypeVar("T")


class Blocks:
    """A block has whole inner axes and a part of the next, with at most `most` indices if sizes are as traced.

    `outer` are the axes that choose a block, and `loops` run through one. `indices` give the old axes by those.
    `position` is the flat index in a block, which has `count` of them, and at most `longest`.
    """

    def __init__(self, axes: Sequence[Axis], most: int) -> None:
        self.axes, self.outer = tuple(axes), list(axes)
        self.loops: list[For] = []
        self.indices: dict[Axis, Ix] = {}
        while self.outer and most > 1:
            axis = self.outer.pop()
            extent = max(hint(axis.extent), 1)
            if extent > most or not (isinstance(axis.extent, int) or (self.outer and 2 * extent <= most)):
                self._split(axis, most)
                break
            self.loops.insert(0, loop_over(axis, block()))
            most //= extent
        self._measure()

    def _measure(self) -> None:
        self.inner = [loop.axis for loop in self.loops]
        self.position = flatten(self.inner, [loop.longest for loop in self.loops])
        self.count = product(loop.length for loop in self.loops)
        self.longest = product(loop.longest for loop in self.loops)
        self.total, self.number = (
            max(points(self.axes), 1),
            max(points(self.outer), 1),
        )  # Indices and blocks, as traced.
        self.size = max(min(hint(self.count), self.total), 1)

    def _split(self, axis: Axis, size: int) -> None:
        """The inner loop counts from 0, so that local buffers and the tactics that fill them see only a block."""
        nest, blocks = split(loop_over(axis, block()), axis, size)
        part, within = band(nest)[0][-1], Axis(f"{axis.name}i", 0, size)
        self.outer += blocks
        self.loops.insert(0, loop_over(within, block()).between(0, minimum(size, axis.extent - part.start)))
        self.indices[axis] = part.start + within

    @property
    def counts(self) -> set[int] | None:
        """How many indices a block may have, if that is known."""
        (last,) = [substitute(self.count, {axis: axis.stop - 1 for axis in self.outer})]
        return {self.longest, last} if isinstance(self.longest, int) and isinstance(last, int) else None

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """As traced: each size of block, and how many have it."""
        rounds = max(points(self.outer[:-1]), 1)
        last = self.total // rounds - (self.number // rounds - 1) * self.size
        return [(self.size, self.number - rounds), (last, rounds)]

    def without_last(self) -> "Blocks":
        """The same blocks of all but the innermost axis, which must be whole in each."""
        rest = copy.copy(self)
        rest.axes, rest.loops = self.axes[:-1], self.loops[:-1]
        rest._measure()
        return rest

    def fills(self, lanes: int) -> bool:
        return all(divide_exactly(count, lanes) is not None for count in self.counts or [self.count])

    def stride(self, index: Ix) -> Extent | None:
        """How far `index` moves for each step of `position`, if all steps are alike."""
        strides: list[Any] = [stride_along(index, axis) for axis in self.inner]
        if None in strides or any(a != b * x.longest for a, b, x in zip(strides, strides[1:], self.loops[1:])):
            return None
        return strides[-1] if strides else 0


def within(value: T, *blocks: Blocks) -> T:
    """`value` in terms of the blocks' axes."""
    return substitute(value, {axis: index for each in blocks for axis, index in each.indices.items()})


def corner(value: T, *blocks: Blocks) -> T:
    """`value` at the first index of the blocks."""
    return substitute(value, {axis: 0 for each in blocks for axis in each.inner if axis in axes_of(value)})


def whole(axes: Sequence[Axis]) -> Blocks:
    """One block, whatever the sizes."""
    return through([loop_over(axis, block()) for axis in axes])


def through(loops: Sequence[For]) -> Blocks:
    """One block, which these loops run through."""
    blocks = Blocks([], 1)
    blocks.axes, blocks.loops = tuple(loop.axis for loop in loops), [*loops]
    blocks._measure()
    return blocks


def even_size(axes: Sequence[Axis], most: int, unit: int) -> int:
    """The size, up to `most`, that gives blocks of about equal size, in multiples of `unit` where one axis is split."""
    inner = 1
    for axis in reversed(axes):
        extent, room = max(hint(axis.extent), 1), most // inner
        if extent > room:
            if not isinstance(axis.extent, int):
                return most
            share = ceil_div(extent, ceil_div(extent, room))
            return inner * min(rounded_up(share, unit if inner == 1 and unit <= room else 1), room)
        inner *= extent
    return most


def rounded_up(length: Any, unit: int) -> Any:
    return ceil_divide(length, unit) * unit
