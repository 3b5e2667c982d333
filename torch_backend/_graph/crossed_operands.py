"""Give the large tensors of a reduction one layout. A transpose on its own is faster than gathers in each pass.

for c: out[c] = sum(x[c, r] * y[r, c] for r)
    =>  for c: for r: copy[c, r] = y[r, c];    for c: out[c] = sum(x[c, r] * copy[c, r] for r)
"""

from collections.abc import Callable, Sequence

import torch

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Buffer, Load, Reduce
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._schedule.accesses import SHORT, Access, large, pace, unconditional
from torch_backend._schedule.remove_divisions import split
from torch_backend._schedule.row_passes import row_axes
from torch_backend._symbolic.index import Axis, Extent, hint, product
from torch_backend._symbolic.layout import flatten, linear_form, points
from torch_backend._symbolic.node import axes_of, find, replace


def align_operands(kernel: Kernel, allocate: Callable[[Extent, torch.dtype], Buffer]) -> list[Kernel]:
    fine = split(kernel)
    reductions = find(Reduce, fine)
    found = large([x for x in unconditional(fine.stores) if isinstance(x, Load | Store)])
    accesses = [x for x in found if points(axes_of(x.index)) >= FUSION.least_part and _is_strided(x)]
    terms = [x for x in find(Load, *reductions) if x in accesses]
    if not terms or any(store.combine for store in fine.stores):
        return [kernel]
    scanned = {x.over[0] for x in reductions if x.upto is not None}
    # Vectors scan several rows at once faster than they scan one, so then the result's layout is the better one.
    models = [x.buffer for x in terms if _in_order(x)[-1] not in scanned]
    models = models or [x.buffer for x in accesses if isinstance(x, Store)] or [x.buffer for x in terms]
    candidates = (_crossed(accesses, buffer, reductions) for buffer in dict.fromkeys(models))
    crossed = min(candidates, key=lambda orders: len({x.buffer for x in orders}))
    if not crossed:
        return [kernel]

    before, after = [], []
    copies: dict[object, Buffer] = {}
    places: dict[Access, Load] = {}
    for x, order in crossed.items():
        extents = tuple(axis.extent for axis in order)
        is_new = (key := (type(x), x.buffer, extents, linear_form(x.index, order))) not in copies
        if is_new:
            copies[key] = allocate(product(extents), x.buffer.dtype)
        copy = places[x] = Load(copies[key], flatten(order, extents))
        if isinstance(x, Store):
            after.append(pointwise_kernel(order, [Store(x.buffer, x.index, copy, None)]))
        elif is_new:
            before.append(pointwise_kernel(order, [Store(copy.buffer, copy.index, x, None)]))
    loads = {x: copy for x, copy in places.items() if isinstance(x, Load)}
    stores = [
        Store(places.get(x, x).buffer, places.get(x, x).index, replace(x.value, loads), None) for x in fine.stores
    ]
    return [*before, pointwise_kernel(fine.outer, stores), *after]


def _is_strided(x: Access) -> bool:
    return linear_form(x.index, [*axes_of(x.index)]) is not None


def _crossed(accesses: Sequence[Access], model: Buffer, reductions: Sequence[Reduce]) -> dict[Access, list[Axis]]:
    """The accesses that are far apart along the vectors of `model`, each with its axes in that one's order."""
    models, row = [_in_order(x) for x in accesses if x.buffer is model], row_axes(*reductions)
    pairs = [(x.over[0], x.upto) for x in reductions if isinstance(x.upto, Axis)]  # A scan's terms, and its results.
    twins = dict([*pairs, *(pair[::-1] for pair in pairs)])
    models += [[twins.get(axis, axis) for axis in order] for order in models]
    orders = {frozenset(order): order for order in models}
    crossed = {}
    for x in accesses:
        order = orders.get(axes_of(x.index))
        if order is None or x.buffer is model or hint(order[-1].extent) <= SHORT or pace(x.index, order[-1]) <= SHORT:
            continue
        # The last stage can transpose its result itself, if the block of rows that it has spans both directions.
        if isinstance(x, Load) or {order[-1], _in_order(x)[-1]} <= row:
            crossed[x] = order
    return crossed


def _in_order(x: Access) -> list[Axis]:
    return sorted(axes_of(x.index), key=lambda axis: (-pace(x.index, axis), axis.name))
