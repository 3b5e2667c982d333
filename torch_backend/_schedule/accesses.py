"""What every pass and tactic asks: where a kernel reads and writes, how fast those places move, and at what cost."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_backend._ir.expr import MATH, Apply, Cases, Check, Load
from torch_backend._ir.kernel import Store
from torch_backend._symbolic.index import Axis, Div, Extent, Ix, Lookup, Pick, bounds, grouped, hint, product, total
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import Node, axes_of, find, walk

Access = Load | Store
SHORT = 8  # An axis up to this extent is unrolled, and a stride up to this is undone by shuffles.
_ANYWHERE = 1 << 40
_DEAR_PLACES = 16  # Instructions. A mere check of an index takes fewer.
_COSTS = {"div": 6, "sqrt": 6, "quot": 24, "rem": 24} | dict.fromkeys(MATH, 20)


def accesses(stores: Sequence[Store]) -> list[Access]:
    return [*stores, *find(Load, *stores)]


def scattered_by(stores: Sequence[Store]) -> list[Lookup]:
    """The indices from data that choose where these stores go."""
    return find(Lookup, *(store.index for store in stores))


def sharing_places(axes: Iterable[Axis], stores: Sequence[Store]) -> list[Axis]:
    """The axes along which gathers repeat places that are dear to compute from data, as a warp's channels do."""
    gathers = [x for x in find(Load, *stores) if any(not lookup.ordered for lookup in find(Lookup, x.index))]
    places = find(Lookup, *gathers)
    is_dear = cost(*places) >= _DEAR_PLACES
    return [axis for axis in axes if is_dear and axis in axes_of(*gathers) - axes_of(*places)]


def repeating(axes: Iterable[Axis], stores: Sequence[Store]) -> list[Axis]:
    """The axes along which a scatter may come back to an element. Their order is eager's only on one thread."""
    places = [grouped(store.index) for store in stores if store.accumulates or scattered_by([store])]
    return [axis for axis in axes if any((axis,) not in place for place in places)]


def footprint(access: Access) -> int:
    """The bytes that it touched in tracing, were every index a different one."""
    return points(axes_of(access.index)) * access.buffer.dtype.itemsize


def bytes_moved(stores: Sequence[Store]) -> Extent:
    spread = {access.buffer: axes_of(access.index) for access in accesses(stores) if access.buffer.length is None}
    return total(product(axis.extent for axis in axes) * buffer.dtype.itemsize for buffer, axes in spread.items())


def bytes_touched(stores: Sequence[Store]) -> Extent:
    """As `bytes_moved`, but lookups that come back to an element count it once."""

    def elements(index: Ix) -> Extent:
        visits, last = product(axis.extent for axis in axes_of(index)), bounds(index)[1]
        return last + 1 if last is not None and find(Lookup, index) and 0 <= hint(last) < hint(visits) else visits

    indices = {access.buffer: access.index for access in accesses(stores) if access.buffer.length is None}
    return total(elements(index) * buffer.dtype.itemsize for buffer, index in indices.items())


def large(items: Sequence[Access]) -> list[Access]:
    """The accesses that set a kernel's speed: not the small operands of a broadcast."""
    most = max((points(axes_of(access.index)) for access in items), default=0)
    return [access for access in items if 2 * points(axes_of(access.index)) > most]


def pace(index: Ix, axis: Axis) -> float:
    """About how many elements `index` moves for a step of `axis`. Only speed may depend on it."""
    if isinstance(index, int) or axis not in index.axes:
        return 0
    if isinstance(index, Axis):
        return 1
    known = index.__dict__.setdefault("paces", {})  # Reshapes share their parts, so the paths to one multiply.
    if axis not in known:
        known[axis] = _find_pace(index, axis)
    return known[axis]


def _find_pace(index: Ix, axis: Axis) -> float:
    match index:
        case Div():
            return pace(index.dividend, axis) / max(hint(index.divisor), 1)
        case Pick():
            return pace(index.then, axis) or pace(index.otherwise, axis)
        case Lookup():
            return 1 if index.ordered else _ANYWHERE
    return abs(sum(hint(factor) * pace(atom, axis) for atoms, factor in grouped(index).items() for atom in atoms))


def unconditional(roots: Iterable[Any]) -> list[Any]:
    """The nodes that are evaluated whichever cases hold, and so may be moved or shared. Children come first."""
    return list(walk(roots, lambda node: (node.condition,) if isinstance(node, Cases) else node.children))


def is_pure(node: Node) -> bool:
    """Whether it can be evaluated at any index, even one outside its case."""
    return not any(isinstance(part, Load | Check) for part in walk([node]))


def cost(*roots: Any) -> int:
    """Vector instructions, roughly."""
    return sum(
        _COSTS.get(node.op, node.op != "cast" or node.dtype != torch.float32) * (2 if node.dtype.itemsize == 8 else 1)
        for node in walk(roots)
        if isinstance(node, Apply)
    )


def node_count(*roots: Any) -> int:
    return sum(1 for _ in walk(roots))
