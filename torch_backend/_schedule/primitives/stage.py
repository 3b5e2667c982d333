"""Compute values into local buffers first: a table, a block, a register tile or a tile in shared memory.

for h: for w: out[h, w] = x[h, source(w)]
    =>  for w: table[w] = source(w);  for h: for w: out[h, w] = x[h, table[w]]
"""

from collections.abc import Callable, Sequence

from torch_backend._ir.expr import Buffer, Expr, Load, iota
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import (
    For,
    Space,
    Statement,
    allocated,
    assign,
    block,
    each_loop,
    if_unequal,
    loop_over,
    loops_in,
    nested,
)
from torch_backend._symbolic.index import Axis, Extent, Ix, Lookup, product
from torch_backend._symbolic.layout import flatten
from torch_backend._symbolic.node import axes_of, find, replace, substitute


def local_copy(value: Expr, name: str, rows: Sequence[For], row: Sequence[For], pitch: Extent | None = None) -> Store:
    """The store that puts `value` in a new local buffer. The loops `rows` choose a row, and `row` go through it.

    Rows lie `pitch` elements apart, and by default follow each other.
    """

    def position(loops: Sequence[For]) -> Ix:
        return flatten([loop.axis - loop.start for loop in loops], [loop.longest for loop in loops])

    pitch = product(loop.longest for loop in row) if pitch is None else pitch
    buffer = Buffer(name, value.dtype, product(loop.longest for loop in rows) * pitch)
    return Store(buffer, position(rows) * pitch + position(row), value, None)


def refilled(fill: Statement, axes: Sequence[Axis], memo: Buffer) -> Statement:
    """`fill`, unless its last run was for the same indices of `axes`. `memo` is an int64 that starts at 0."""
    extents = [axis.extent for axis in axes]
    key, last_key = flatten(axes, extents) + 1, Lookup(Load(memo, 0), product(extents) + 1, False)
    return if_unequal(key, last_key, block(fill, assign([Store(memo, 0, iota(key), None)])))


def stage(
    nest: Statement,
    values: Sequence[Expr],
    name: str,
    over: Sequence[Axis],
    at: Axis | None = None,
    space: Space = Space.SCRATCH,
    padding: int = 0,
    fill: Callable[[Statement], Statement] = lambda loops: loops,
) -> Statement:
    """Compute `values` for each index of the loops `over`, just before the loop `at`, or else before all of `nest`.

    A buffer's dimensions are in the order of `over`, with `padding` elements after each row. `fill` schedules the loops
    that fill the buffers, which have axes of their own. The values must be valid at every index of those loops.
    """

    def staged(readers: Statement) -> Statement:
        inner = {loop.axis: loop for loop in reversed(loops_in(readers))}
        loops, indices = [], {}
        for loop in map(inner.__getitem__, over):
            if axes_of(loop.start, loop.stop).isdisjoint(inner):
                indices[loop.axis] = own = Axis(f"{loop.axis.name}s", loop.axis.start, loop.axis.stop)
                loops.append(loop_over(own, block()).between(loop.start, loop.stop, loop.longest))
            else:  # One filling serves all the blocks of a split loop.
                loops.append(loop_over(own := Axis(f"{loop.axis.name}s", 0, loop.longest), block()))
                indices[loop.axis] = loop.start + own  # type: ignore[assignment]
        rows, row = [inner[axis] for axis in over[:-1]], [inner[axis] for axis in over[-1:]]
        pitch = product(loop.longest for loop in row) + padding
        taken = sum(buffer.name.startswith(name) for buffer in find(Buffer, readers))
        copies = [local_copy(x, f"{name}{n}", rows, row, pitch) for n, x in enumerate(values, taken)]
        stores, buffers = substitute(assign(copies), indices), [copy.buffer for copy in copies]
        assert stores.axes & inner.keys() <= {loop.axis for loop in loops}, "a value depends on a loop not in `over`"
        readers = replace(readers, {copy.value: copy.place for copy in copies})
        return allocated(buffers, space, block(fill(nested(loops, stores)), readers))

    if not values:
        return nest
    return staged(nest) if at is None else each_loop(nest, at, staged)
