"""Use 32-bit indices where every index fits.

Sums and products wrap harmlessly on the way, so only what is used has to fit: addresses, conditions, and the
operands of divisions.
"""

import dataclasses
from typing import Any

from torch_backend._ir.expr import Expr, Iota
from torch_backend._ir.kernel import Store
from torch_backend._schedule.cuda.variant import CudaVariant
from torch_backend._symbolic.index import Div, Extent, Index, Ix, Pick, grouped, hint, is_fixed, product, total
from torch_backend._symbolic.node import walk
from torch_backend._symbolic.ranges import bounds, maximum, nonnegative
from torch_backend._target import CudaTarget

_LIMIT = 2**31 - 2**20  # Leaves room for the constant that tells a thread's elements apart.


def narrow_indices(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    """Narrow them if that sufficed in tracing, for the launches where it still does. A general variant also stays."""
    kernel = variant.kernel
    reaches: dict[Ix, Extent] = {}
    loops = [kernel.outer, *(stage.inner for stage in kernel.stages)]
    needed = [*variant.positions, *(length for _, length in variant.scratch)]
    needed += [product(axis.extent for axis in axes) for axes in loops]
    for node in walk([kernel]):
        if isinstance(node, Index) and not node.fixed:
            reaches[node] = _reach(node, reaches)
        needed += [reaches[x] if x in reaches else _magnitude(x) for x in _used_by(node)]
    room = dict.fromkeys(_LIMIT - extent for extent in needed)
    if any(hint(extent) < 0 for extent in room):
        return [variant]
    requires = variant.requires + tuple(extent for extent in room if not isinstance(extent, int))
    narrow = dataclasses.replace(variant, requires=requires, index_bits=32)
    return [narrow, variant] if variant.is_general and requires else [narrow]


def _used_by(node: Any) -> list[Ix]:
    if isinstance(node, Iota) and node.index.fixed:  # Passed whole, in 64 bits.
        return []
    if isinstance(node, Expr | Store) or (isinstance(node, Div | Pick) and not node.fixed):
        return [child for child in node.children if isinstance(child, int | Index)]
    return []


def _reach(x: Index, known: dict[Ix, Extent]) -> Extent:
    """A bound on |x|, given those of its parts."""

    def of(part: Ix) -> Extent:
        return _magnitude(part) if is_fixed(part) else known[part]

    low, high = bounds(x)
    if low is not None and high is not None:
        return _magnitude(high) if nonnegative(low) else maximum(_magnitude(low), _magnitude(high))
    if isinstance(x, Pick):
        return maximum(of(x.then), of(x.otherwise))
    if isinstance(x, Div):
        return of(x.dividend) // x.divisor + 1
    return total(_magnitude(factor) * product(map(of, atoms)) for atoms, factor in grouped(x).items())


def _magnitude(x: Extent) -> Extent:
    return abs(x) if isinstance(x, int) else maximum(x, -x)
