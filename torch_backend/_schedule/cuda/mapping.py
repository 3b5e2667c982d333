"""The steps from which tactics map loops to blocks, threads and vectors.

for h in 0..9: for w in 0..64: f(h, w)
    =>  for k in 0..144: h = k // 16;  v = k % 16;  vector for w in 4v..4v + 4: f(h, w)      coalesce
    =>  block for b in 0..2: thread for k in 128b..min(128b + 128, 144): ...                 to_grid
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_backend._ir.loops import For, Kind, Statement, loop_over, nested
from torch_backend._schedule.cuda.variant import Assumptions
from torch_backend._schedule.primitives.mark import bind
from torch_backend._schedule.primitives.restructure import split
from torch_backend._symbolic.index import Axis, Extent, Ix, product
from torch_backend._symbolic.layout import unflatten
from torch_backend._symbolic.node import substitute
from torch_backend._symbolic.ranges import minimum


@dataclass(frozen=True, eq=False, repr=False)
class Position(Axis):
    """An axis that instruction selection replaces by its value, so that its terms can cancel in an address."""


@dataclass(frozen=True, eq=False, repr=False)
class Innermost(Position):
    """An axis whose index is valid only where all the loops and conditions around it hold."""


def coalesce(assumed: Assumptions, axes: Sequence[Axis], lanes: int, body: Statement) -> For:
    """The loops over `axes` as one loop over their vectors of `lanes`. A last, partial vector is left out.

    Unlike `merge` it keeps the axes as variables, whose ranges then still simplify divisions and conditions.
    """
    name, extents = axes[-1].name if axes else "only", [axis.extent for axis in axes]
    if lanes > 1 and assumed.assume_divides(lanes, extents[-1]):
        axes = [*axes[:-1], vector := Axis(f"{name}v", 0, extents[-1] // lanes)]
        body = _vector_loop(Axis(name, 0, extents[-1]), vector, lanes, body)
    elif lanes > 1:  # A vector may cross from one row into the next.
        element = Position(f"{name}m", 0, product(extents))
        body = substitute(body, dict(zip(axes, unflatten(element, extents), strict=True)))
        axes = [vector := Axis(f"{name}v", 0, element.extent // lanes)]
        body = _vector_loop(element, vector, lanes, body)
    chunk = Position(f"{name}k", 0, product(axis.extent for axis in axes))
    return loop_over(chunk, unflattened(chunk, axes, body))


def _vector_loop(axis: Axis, vector: Axis, lanes: int, body: Statement) -> For:
    return For(axis, vector * lanes, (vector + 1) * lanes, lanes, Kind.VECTOR, lanes, body)


def unflattened(position: Ix, axes: Sequence[Axis], body: Statement) -> Statement:
    """`body` at the point of `axes` that has this position in their row-major order."""
    values = unflatten(position, [axis.extent for axis in axes])
    if all(axis.extent == 1 for axis in axes):  # Still 0, but no thread past the end then counts as having the point.
        values = (position,) * len(axes)
    return nested([let(axis, value, body) for axis, value in zip(axes, values, strict=True)], body)


def let(axis: Axis, value: Ix, body: Statement) -> For:
    return For(axis, value, value + 1, 1, Kind.LET, 1, body)


def pin(loop: For, position: Ix) -> For:
    """Only that iteration of a loop from 0, if it has one. The loops around must reach each position once."""
    return let(loop.axis, position, loop.body).between(position, minimum(position + 1, loop.stop))


def to_grid(loop: For, threads: int) -> Statement:
    """Give each iteration a thread of its own, in blocks of `threads`."""
    nest, blocks = split(loop, loop.axis, threads)
    if not blocks:
        blocks = [Axis("block", 0, 1)]
        nest = nested(blocks, loop.between(loop.start, loop.stop, threads))
    return bind(bind(nest, blocks[0], Kind.GPU_BLOCK), loop.axis, Kind.GPU_THREAD)


def counter(name: str, count: Extent) -> Ix:
    """The index of a loop for `looped`, which needs no loop if `count` is 1."""
    return 0 if count == 1 else Axis(name, 0, count)


def looped(kinds: Sequence[tuple[Ix, Kind]], body: Statement) -> Statement:
    """`body` in a loop over each index that is an axis, outermost first."""
    return nested([For(x, x.start, x.stop, x.extent, kind, 1, body) for x, kind in kinds if isinstance(x, Axis)], body)
