"""End a loop at a length that is read from memory, as a bag's is.

for r in 0..1000: s[0] += x[r] if r < length[b] else 0    =>    for r in 0..length[b]: s[0] += x[r]
"""

from collections.abc import Sequence

from torch_backend._ir.expr import Cases, Expr, identity
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Statement, each_loop, stores_in
from torch_backend._symbolic.index import Axis, Ix, stride_along
from torch_backend._symbolic.node import replace
from torch_backend._symbolic.ranges import nonnegative


def ragged_length(op: str | None, value: Expr, axis: Axis) -> Ix | None:
    """The index from which terms that are combined by `op` change nothing, if memory holds it."""
    if op is None or not isinstance(value, Cases) or not value.condition.reads:
        return None
    if stride_along(value.condition, axis) != -1 or value.otherwise is not identity(op, value.dtype):
        return None
    length = value.condition + axis + 1
    return length if nonnegative(axis.stop - length) else None


def ragged_lengths(stores: Sequence[Store], axes: Sequence[Axis]) -> dict[Axis, Ix]:
    """Those on which all the stores agree."""
    found = {axis: {ragged_length(store.combine, store.value, axis) for store in stores} for axis in axes}
    return {axis: length for axis, (length, *others) in found.items() if length is not None and not others}


def shorten(nest: Statement, axis: Axis) -> Statement:
    """The loops on which the length depends must lie outside."""

    def shortened(loop: For) -> Statement:
        stores = stores_in(loop)
        length = ragged_lengths(stores, [axis]).get(axis)
        if length is None:
            return loop
        terms = {store.value: store.value.then for store in stores if isinstance(store.value, Cases)}
        return loop.around(replace(loop.body, terms)).between(loop.start, length)

    return each_loop(nest, axis, shortened)
