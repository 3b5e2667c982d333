"""Primitives that change which loops there are, and in which order."""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Expr, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import (
    Allocate,
    Assign,
    Block,
    For,
    Space,
    Statement,
    assign,
    band,
    block,
    each_loop,
    loop_over,
    loops_in,
    map_children,
    nested,
    updated,
)
from torch_backend._symbolic.index import Axis
from torch_backend._symbolic.node import axes_of, replace, rewrite, substitute
from torch_backend._symbolic.ranges import ceil_divide, maximum, minimum


def split(nest: Statement, axis: Axis, size: int, peel: bool = False) -> tuple[Statement, list[Axis]]:
    """for i in 0..100  =>  for b in 0..4: for i in 32 * b..min(32 * b + 32, 100)

    Also returns the axis of the blocks, unless one block is enough. With `peel` every block is full, and the rest of
    the indices follow in a loop of their own.
    """
    longest = next(loop.longest for loop in loops_in(nest) if loop.axis is axis)
    if isinstance(longest, int) and longest <= size:
        return nest, []
    blocks = Axis(f"{axis.name}b{size}", 0, longest // size if peel else ceil_divide(longest, size))

    def blocked(loop: For) -> Statement:
        count = loop.length // size if peel else ceil_divide(loop.length, size)
        start = loop.start + blocks * size
        inner = loop.between(start, start + size if peel else minimum(start + size, loop.stop), size)
        rest = loop.between(maximum(loop.start + count * size, loop.start), loop.stop, size)
        whole = loop_over(blocks, inner).between(0, count)
        return block(whole, rest) if peel and rest.length != 0 else whole

    return each_loop(nest, axis, blocked), [blocks]


def merge(nest: Statement, outer: Axis, inner: Axis) -> tuple[Statement, Axis]:
    """for i in 0..4: for j in 0..7: f(i, j)  =>  for k in 0..28: f(k // 7, k % 7)"""
    longest = next(loop.longest for loop in loops_in(nest) if loop.axis is outer)
    both = Axis(f"{inner.name}m", 0, longest * inner.extent)

    def merged(loop: For) -> Statement:
        assert isinstance(loop.body, For) and loop.body.axis is inner and loop.body.is_whole
        indices = {outer: loop.start + both // inner.extent, inner: inner.start + both % inner.extent}
        return loop_over(both, substitute(loop.body.body, indices)).between(0, loop.length * inner.extent)

    return each_loop(nest, outer, merged), both


def reorder(nest: Statement, order: Sequence[Axis]) -> Statement:
    """Put perfectly nested loops in `order`, from the outermost. Their iterations must be independent."""
    if not (isinstance(nest, For) and nest.axis in order):
        return map_children(nest, lambda statement: reorder(statement, order))
    found = band(nest)[0][: len(order)]
    loops = sorted(found, key=lambda loop: order.index(loop.axis))
    assert all(axes_of(loop.start, loop.stop).isdisjoint(order[n:]) for n, loop in enumerate(loops))
    return nested(loops, found[-1].body)


def distribute(nest: Statement, axis: Axis, in_lanes: bool) -> Statement:
    """for i: { t[0] = a(i);  b(t[0]) }  =>  for i: t[i] = a(i);  for i: b(t[i])

    The iterations must be independent. Each gets its own part of the local buffers: a stretch, or with `in_lanes`,
    one of every so many elements, so that a vector along `axis` is contiguous.
    """

    def apart(loop: For) -> Statement:
        if isinstance(loop.body, Block):
            return block(*map(loop.around, loop.body.statements))
        if not isinstance(loop.body, Allocate):
            return loop
        old, position = loop.body.buffer, axis - loop.start
        assert old.length is not None
        length, new = old.length, Buffer(old.name, old.dtype, old.length * loop.longest)

        def expanded(node: Any) -> Any:
            if not isinstance(node, Load | Store) or node.buffer is not old:
                return None
            index = node.index * loop.longest + position if in_lanes else position * length + node.index
            return node.rebuilt([new, index, *node.children[2:]])

        return Allocate(new, Space.SCRATCH, apart(loop.around(rewrite(loop.body.body, expanded, again=True))))

    return each_loop(nest, axis, apart)


def sink(nest: Statement, axis: Axis) -> Statement:
    """Make `axis` the innermost loop everywhere. Its iterations must be independent."""

    def sunk(loop: For) -> Statement:
        if isinstance(loop.body, For):
            return sink(reorder(loop, [loop.body.axis, axis]), axis)
        return sink(distribute(loop, axis, in_lanes=True), axis) if isinstance(loop.body, Allocate | Block) else loop

    return each_loop(nest, axis, sunk)


def unroll(nest: Statement, axis: Axis) -> Statement:
    """for i in 0..2: s[0] += x[i]  =>  s[0] = s[0] + x[0] + x[1]

    Loops of unknown length stay. Copies of one assignment become one, in which a later copy takes an earlier one's
    value in place of loading it. So the copies must reach an element that they store to by one and the same index.
    """

    def copied(loop: For) -> Statement:
        if not isinstance(loop.length, int):
            return loop
        copies: list[Any] = [substitute(loop.body, {axis: loop.start + n}) for n in range(loop.length)]
        if len(copies) == 1 or not isinstance(loop.body, Assign):
            return block(*copies)
        stored: dict[Load, Expr] = {}
        for copy in copies:
            plain = Assign(tuple(Store(s.buffer, s.index, updated(s), None) for s in copy.stores))
            stored |= {Load(s.buffer, s.index): s.value for s in replace(plain, stored).stores}
        return assign([Store(place.buffer, place.index, value, None) for place, value in stored.items()])

    return each_loop(nest, axis, copied)
