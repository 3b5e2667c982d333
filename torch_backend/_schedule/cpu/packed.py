"""Find the stores of 8- and 16-bit elements that can be computed without widening them.

out[w] = u8(i32(a[w]) + i32(b[223 - w]))    =>    out[w : w + 64] = a[w : w + 64] + reversed(b[160 - w : 224 - w])
"""

import torch

from torch_backend._ir.expr import Apply, Expr, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, stores_in
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, hint, stride_along
from torch_backend._symbolic.node import find, walk

_WRAPPING = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "cast")  # Low bits depend only on low bits.


def stays_packed(loop: For) -> bool:
    """Whether each store can be a pass of its own over the loop, a whole register at a time."""
    stores = stores_in(loop)
    if not all(_fits(store, loop) for store in stores):
        return False
    # A pass's last register overlaps the one before, so it must not read what it writes.
    return {load.buffer for load in find(Load, *stores)}.isdisjoint(store.buffer for store in stores)


def packed_nodes(value: Expr, axis: Axis) -> list[Expr]:
    """The value's operands and then itself, down to loads and to what stays the same along `axis`."""
    return list(walk([value], lambda x: x.args if isinstance(x, Apply) and axis in x.axes else ()))


def _fits(store: Store, loop: For) -> bool:
    dtype, axis = store.buffer.dtype, loop.axis
    if dtype.itemsize >= 4 or store.combine or stride_along(store.index, axis) != 1:
        return False
    steps = (1, -1) if hint(loop.length) * dtype.itemsize >= TUNING.least_reversed_bytes else (1,)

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

    return all(map(suits, packed_nodes(store.value, axis)))
