"""A GPU thread has no room for a scan's row of results, so each is used at once or goes to global memory.

for r: row[r] += x[r] so far;  for r: out[r] = 2 * row[r]  =>  for r: { s[0] += x[r];  out[r] = 2 * (s[0] + x[r]) }
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Expr, Load
from torch_backend._ir.kernel import Stage, Store
from torch_backend._ir.loops import updated
from torch_backend._schedule.accesses import pace
from torch_backend._symbolic.index import Axis, Extent, product
from torch_backend._symbolic.layout import flatten
from torch_backend._symbolic.node import find, replace, rewrite


def fuse_scan(stages: Sequence[Stage]) -> list[Stage] | None:
    """Join the first stage, a scan, with the next, if that alone reads the results, each in its own place."""
    scan, following, *rest = stages
    inner, updates, results = _accumulated(scan)
    buffers = {store.buffer for store in scan.stores}
    reads = [(reader, load) for reader in stages[1:] for load in find(Load, reader) if load.buffer in buffers]
    if set(following.inner) != set(inner) or following.stores[0].combine:
        return None
    if not all(reader is following and load in results for reader, load in reads):
        return None
    return [Stage(inner, (*updates, *replace(following, results).stores)), *rest]


def spill_scan(stages: Sequence[Stage], outer: Sequence[Axis]) -> tuple[list[Stage], dict[Buffer, Extent]]:
    """Keep the results of the first stage in global buffers. Also returns those, with their lengths."""
    scan, *later = stages
    inner, updates, results = _accumulated(scan)
    extents = [*(axis.extent for axis in outer), product(axis.extent for axis in inner)]
    start = flatten((*outer, 0), extents)
    spills = {store.buffer: Buffer(f"{store.buffer.name}_rows", store.buffer.dtype, None) for store in scan.stores}

    def spilled(node: Any) -> Load | None:
        if isinstance(node, Load) and node.buffer in spills:
            return Load(spills[node.buffer], start + rewrite(node.index, spilled))
        return None

    stores = [Store(spills[load.buffer], start + load.index, value, None) for load, value in results.items()]
    stages = [Stage(inner, (*updates, *stores)), *(rewrite(reader, spilled) for reader in later)]
    return stages, dict.fromkeys(spills.values(), product(extents))


def _accumulated(scan: Stage) -> tuple[tuple[Axis, ...], list[Store], dict[Load, Expr]]:
    """Its axes in the order of the scan, the updates of its accumulators, and the value of each result."""
    place = scan.stores[0].index
    updates = [Store(Buffer(s.buffer.name, s.buffer.dtype, 1), 0, s.value, s.combine) for s in scan.stores]
    results = {Load(store.buffer, place): updated(update) for store, update in zip(scan.stores, updates, strict=True)}
    return tuple(sorted(scan.inner, key=lambda axis: -pace(place, axis))), updates, results
