"""Compute values into local buffers first: a table, a block, a register tile or a tile in shared memory.

for h: for w: out[h, w] = x[h, source(w)]
    =>  for w: table[w] = source(w);  for h: for w: out[h, w] = x[h, table[w]]
"""

from collections.abc import Callable, Sequence

from torch_backend._ir.expr import Buffer, Expr, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Space, Statement, allocated, assign, block, each_loop, loop_over, loops_in, nested
from torch_backend._symbolic.index import Axis, product
from torch_backend._symbolic.layout import flatten
from torch_backend._symbolic.node import axes_of, find, replace, substitute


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
        shape = [loop.longest + padding * (loop is loops[-1]) for loop in loops]
        index = flatten([axis - inner[axis].start for axis in over], shape)
        taken = sum(buffer.name.startswith(name) for buffer in find(Buffer, readers))
        buffers = [Buffer(f"{name}{taken + n}", value.dtype, product(shape)) for n, value in enumerate(values)]
        stores = substitute(assign([Store(b, index, value, None) for b, value in zip(buffers, values)]), indices)
        assert stores.axes & inner.keys() <= {loop.axis for loop in loops}, "a value depends on a loop not in `over`"
        readers = replace(readers, {value: Load(buffer, index) for buffer, value in zip(buffers, values)})
        return allocated(buffers, space, block(fill(nested(loops, stores)), readers))

    if not values:
        return nest
    return staged(nest) if at is None else each_loop(nest, at, staged)
