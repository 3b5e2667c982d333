"""Find the stores of 8- and 16-bit elements that can be computed without widening them.

out[w] = u8(i32(a[w]) + i32(b[223 - w]))    =>    out[w : w + 64] = a[w : w + 64] + reversed(b[160 - w : 224 - w])
"""

from collections.abc import Sequence

import torch

from torch_backend._ir.expr import Apply, Expr, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Body, Packed, Span
from torch_backend._symbolic.index import hint, stride_along
from torch_backend._symbolic.node import find

_WRAPPING = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "cast")  # Low bits depend only on low bits.
_WIDEST_BYTES = 64


def packed(span: Span, stores: Sequence[Store]) -> Body:
    """A pass over the span for each store, or nothing unless all stay packed."""
    statements = tuple(Packed(span, store) for store in stores)
    if not all(map(_stays_packed, statements)):
        return ()
    read = {load.buffer for load in find(Load, *stores)}
    return statements if read.isdisjoint(store.buffer for store in stores) else ()  # Registers and passes overlap.


def _stays_packed(statement: Packed) -> bool:
    span, store = statement.span, statement.store
    dtype, axis = store.buffer.dtype, span.axis
    if dtype.itemsize >= 4 or store.combine or stride_along(store.index, axis) != 1:
        return False
    steps = (1, -1) if hint(span.stop - span.start) * dtype.itemsize >= _WIDEST_BYTES else (1,)

    def is_alike(node: Expr) -> bool:
        if dtype.is_floating_point or dtype == torch.bool:
            return node.dtype == dtype
        return not node.dtype.is_floating_point and node.dtype != torch.bool and node.dtype.itemsize >= dtype.itemsize

    def suits(node: Expr) -> bool:
        if axis not in node.axes:
            return is_alike(node) and node.dtype.itemsize <= 4
        if isinstance(node, Load):
            return is_alike(node) and node.dtype.itemsize == dtype.itemsize and stride_along(node.index, axis) in steps
        return is_alike(node) and isinstance(node, Apply) and node.op in _WRAPPING

    return all(map(suits, statement.nodes))
