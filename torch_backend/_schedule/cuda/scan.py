"""Scans: each thread combines its adjacent elements, the team scans those totals, and a carry links the passes."""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Expr, Load, apply, identity
from torch_backend._ir.kernel import Stage, Store
from torch_backend._schedule.accesses import pace
from torch_backend._schedule.cuda.guards import guarded_stores
from torch_backend._schedule.cuda.plan import combined
from torch_backend._schedule.cuda.program import (
    Barrier,
    Body,
    Define,
    Exchange,
    Live,
    Statement,
    Variable,
    Write,
    every,
)
from torch_backend._schedule.cuda.rows import ROW, Rows, length_of, tree
from torch_backend._symbolic.index import Axis, product
from torch_backend._symbolic.layout import flatten
from torch_backend._symbolic.node import find, replace, rewrite

_POINT = Axis("point", 0, 1 << 20)  # Which of a thread's points in a pass.


def scan(rows: Rows, stage: Stage, later: Sequence[Stage]) -> tuple[Body, list[Stage]]:
    """The scan's statements, and the stages left. The next one joins it, if that reads each result in its place."""
    place, length = stage.stores[0].index, length_of(stage)
    stage = Stage(tuple(sorted(stage.inner, key=lambda axis: -pace(place, axis))), stage.stores)  # If it was split.
    results = {Load(s.buffer, place): Variable(s.buffer.name, s.buffer.dtype, _POINT) for s in stage.stores}
    buffers = {store.buffer for store in stage.stores}
    reads = [(reader, load) for reader in later for load in find(Load, reader) if load.buffer in buffers]
    follows = set(later[0].inner) == set(stage.inner) and not later[0].stores[0].combine
    if follows and all(reader is later[0] and load in results for reader, load in reads):
        return _passes(rows, stage, replace(later[0], results).stores), list(later[1:])

    extents = [*(axis.extent for axis in rows.kernel.outer), length]
    start = flatten((*rows.kernel.outer, 0), extents)
    scratch = {store.buffer: Buffer(f"{store.buffer.name}_rows", store.buffer.dtype, None) for store in stage.stores}
    rows.plan.scratch |= dict.fromkeys(scratch.values(), product(extents))
    rows.plan.positions[product(extents)] = None

    def from_scratch(node: Any) -> Load | None:
        if isinstance(node, Load) and node.buffer in scratch:
            return Load(scratch[node.buffer], start + rewrite(node.index, from_scratch))
        return None

    stores = [Store(scratch[load.buffer], start + place, value, None) for load, value in results.items()]
    return (*_passes(rows, stage, stores), Barrier()), [rewrite(reader, from_scratch) for reader in later]


def _passes(rows: Rows, stage: Stage, stores: Sequence[Store]) -> Body:
    passes = rows.passes(stage)
    starts: list[Statement] = []
    steps: list[Statement] = []
    for row, values in enumerate(rows.values(stage, passes)):
        for store, terms in zip(stage.stores, zip(*values, strict=True), strict=True):
            assert store.combine
            op, name, dtype = store.combine, store.buffer.name, store.buffer.dtype
            carry = Variable(f"{name}_carry", dtype, row)
            starts.append(Define(carry, identity(op, dtype)))
            for first in range(0, len(terms), passes.lanes):
                mine, number = terms[first : first + passes.lanes], row * len(terms) + first
                before = Variable(f"{name}_before", dtype, number)
                steps.append(Exchange(before, op, tree(op, mine), rows.shape.team, carry))
                so_far: Expr = before
                for lane, term in enumerate(mine):
                    so_far = apply(op, so_far, term)
                    steps.append(Define(Variable(name, dtype, number + lane), so_far))
    points = [
        point | {_POINT: n, Live(_POINT): every(point[Live(ROW)], point[Live(stage.inner[0])])}
        for n, point in enumerate(combined(rows.points, passes.points))
    ]
    puts = guarded_stores(stores, [*rows.kernel.outer, _POINT])
    return (*starts, *passes.around([*steps, Write(rows.plan.puts(puts, points))]))
