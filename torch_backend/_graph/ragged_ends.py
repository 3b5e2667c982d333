"""Give the last few elements of each row a kernel of their own, so that a division can be removed from the rest.

for w in 0..177: out[w] = x[w // 2]    =>    for w in 0..176: out[w] = x[w // 2];    out[176] = x[88]
"""

import math

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Kernel, pointwise_kernel
from torch_backend._schedule.accesses import SHORT, pace, scattered_by
from torch_backend._schedule.remove_divisions import period_of, split
from torch_backend._symbolic.guesses import Guess
from torch_backend._symbolic.index import Axis, Div, Extent, Lookup, hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import find, substitute, walk


def split_ragged_end(kernel: Kernel) -> list[Kernel]:
    """For a kernel with no reductions."""
    if points(kernel.outer) < FUSION.least_part or not find(Div, kernel) or scattered_by(kernel.stores):
        return [kernel]
    updates = {store.buffer for store in kernel.stores} & {load.buffer for load in kernel.loads}
    if updates or find(Guess, kernel):  # `verify` needs an update's old values, and a guess may remove the division.
        return [kernel]
    fine = split(kernel)
    long = [axis for axis in fine.outer if hint(axis.extent) > SHORT and pace(fine.stores[0].index, axis)]
    row = min(long, key=lambda axis: pace(fine.stores[0].index, axis), default=None)
    if row is None or not 1 < (period := _period(fine, row)) <= SHORT or hint(row.extent) < period * 2 * SHORT:
        return [kernel]
    whole = row.extent // period * period

    def part(axis: Axis, start: Extent) -> Kernel:
        stores = [substitute(store, {row: start + axis}) for store in fine.stores]
        return pointwise_kernel([axis if old is row else old for old in fine.outer], stores)

    return [part(Axis(row.name, 0, whole), 0), part(Axis(row.name, 0, row.extent - whole), whole)]


def _period(kernel: Kernel, row: Axis) -> int:
    """Of the divisions in addresses, which make vector loads into gathers. Those behind a lookup go in a table."""
    addresses = [load.index for load in find(Load, kernel)]
    parts = walk(addresses, lambda x: () if isinstance(x, Lookup) else x.children)
    return math.lcm(*(n for x in parts if isinstance(x, Div) and isinstance(n := period_of(x, row), int)))
