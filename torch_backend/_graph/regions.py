"""Find the part of a view that is read, so that no more of it is computed.

rows = resize(x);  out = rows[16:240]    =>    only the rows 16 to 240 are stored
"""

from collections.abc import Iterable
from typing import Any

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.interpreter import evaluate
from torch_backend._ir.view import Indices, Read, View
from torch_backend._symbolic.index import Axis, Extent, Ix, Lookup, Size, bounds, hint, product
from torch_backend._symbolic.layout import indices_over
from torch_backend._symbolic.node import find, rewrite


def indices_read(view: View, reads: Iterable[Read]) -> Indices:
    """Indices over a box that holds all of `reads`: the view's own, unless the box is clearly smaller."""
    boxes = [_range(extent, indices) for extent, *indices in zip(view.shape, *(read.indices for read in reads))]
    starts, extents = [start for start, _ in boxes], [extent for _, extent in boxes]
    if not 0 < hint(product(extents)) <= FUSION.most_of_a_region * hint(view.numel):
        return view.own_indices
    return tuple(start + index for start, index in zip(starts, indices_over(extents, "i"), strict=True))


def _range(extent: Extent, indices: Iterable[Ix]) -> tuple[int, Extent]:
    if not isinstance(extent, int):
        return 0, extent
    ends: list[Any] = [end for index in indices for end in bounds(rewrite(index, _values_of))]
    if not ends or not all(isinstance(end, int) for end in ends):
        return 0, extent
    start = max(min(ends), 0)
    return start, max(min(max(ends) + 1, extent) - start, 0)


def _values_of(node: Any) -> Any:
    """A resize's lookup stays between the values that it has for static sizes, give or take a rounding."""
    if not isinstance(node, Lookup):
        return None
    if not node.ordered or node.value.reads or find(Size, node) or not isinstance(node.within, int):
        return node
    values = evaluate(node, list(node.axes), {})
    return (
        Axis(f"lookup{node.key}", max(int(values.min()) - 1, 0), min(int(values.max()) + 2, node.within))
        if values.size
        else node
    )
