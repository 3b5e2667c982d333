"""Primitives for reductions. They change the order or the precision of a sum, and so its last bits."""

from collections.abc import Collection
from typing import Any

import torch

from torch_backend._ir.expr import Buffer, Load, identity
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Space, Statement, allocated, assign, block, each_loop, stores_in, updated
from torch_backend._symbolic.index import Axis
from torch_backend._symbolic.node import axes_of, replace, rewrite


def accumulate(nest: Statement, axis: Axis, totals: Collection[Buffer]) -> Statement:
    """for r: s[0] += x[r]  =>  part[0] = 0;  for r: part[0] += x[r];  s[0] += part[0]

    The loop must update one element of each of `totals`, and not read it.
    """

    def in_parts(loop: For) -> Statement:
        updates = [store for store in stores_in(loop) if store.buffer in totals]
        assert all(store.combine and axis not in axes_of(store.index) for store in updates)
        parts = {store.buffer: Buffer(f"{store.buffer.name}_part", store.buffer.dtype, 1) for store in updates}
        one_each = {store.buffer: store for store in updates}.values()
        starts = [Store(parts[s.buffer], 0, identity(str(s.combine), s.buffer.dtype), None) for s in one_each]
        steps = replace(loop, {s: Store(parts[s.buffer], 0, s.value, s.combine) for s in updates})
        ends = [Store(s.buffer, s.index, Load(parts[s.buffer], 0), s.combine) for s in one_each]
        return allocated([*parts.values()], Space.REGISTERS, block(assign(starts), steps, assign(ends)))

    return each_loop(nest, axis, in_parts)


def in_float64(nest: Statement, accumulators: Collection[Buffer]) -> Statement:
    """Keep these in float64. What reads one gets its value rounded."""
    wider = {old: Buffer(old.name, torch.float64, old.length) for old in accumulators}
    results = {updated(store): store for store in stores_in(nest) if store.combine and store.buffer in wider}

    def widened(node: Any) -> Any:
        if node in results:  # A scan's result so far.
            return updated(widened(results[node])).to(node.dtype)
        if isinstance(node, Store) and node.buffer in wider:
            return Store(wider[node.buffer], node.index, node.value.to(torch.float64), node.combine)
        if isinstance(node, Load) and node.buffer in wider:
            return Load(wider[node.buffer], node.index).to(node.dtype)
        return wider.get(node)

    return rewrite(nest, widened, again=True)
