"""A team of threads takes each row through the kernel's stages.

    along rows    a team's threads are adjacent, from part of a warp to a whole block, and load vectors of the row
    across rows   adjacent threads take adjacent rows, up to a cache line of them; a small window has a team of one
    both          when some accesses run along and others across, a warp is a patch that fills whole sectors either way

A row that fits the team's registers is unrolled, and later stages reuse what earlier ones loaded and computed.
"""

import dataclasses
from collections.abc import Sequence

import torch

from torch_backend._ir.expr import Load, identity
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._schedule.accesses import SHORT, Access, accesses, footprint, large, pace
from torch_backend._schedule.cuda.guards import guarded_stores
from torch_backend._schedule.cuda.plan import THREADS, WARP, Plan, combined, most_points, power_of_two_above, streams
from torch_backend._schedule.cuda.program import Body, Define, Exchange, Program, Team, Update, Variable, Write
from torch_backend._schedule.cuda.rows import IN_A_PASS, IN_REGISTERS, ROW, Rows, Shape, length_of, tree
from torch_backend._schedule.cuda.scan import scan
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import replace
from torch_backend._target import CudaTarget

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_MOST_THREADS = 512  # Leaves each 128 registers.
_BUSY_THREADS = 1024  # A multiprocessor.
_FLOAT_PASSES = 16  # A longer running sum is kept in float64.
_ONCE = Axis("once", 0, 1)  # Leaves a stage without axes to the team's first thread.


def reduce(kernel: Kernel, target: CudaTarget, vectors: bool) -> list[Program]:
    if len(kernel.stages) == 1:
        return []
    items = large([item for item in accesses(kernel.stores) if item.buffer.length is None])
    guide = max(items, key=lambda item: (footprint(item), isinstance(item, Load)))
    outer = sorted(kernel.outer, key=lambda axis: -(pace(guide.index, axis) or float("inf")))
    kernel = Kernel(tuple(outer), kernel.stages)
    longest = max(kernel.stages, key=lambda stage: points(stage.inner))
    length = length_of(longest)
    shape = _shape(Plan(vectors), kernel, items, hint(length), target)
    shape = dataclasses.replace(shape, shares=_shares(kernel, shape, target))
    programs = [_program(Rows(Plan(vectors), kernel, shape))]
    if not vectors and not isinstance(length, int) and shape.team.size < THREADS // 2:  # Rows may grow.
        plan, roomy = Plan(vectors), _shape(Plan(vectors), kernel, items, 8192, target)
        plan.require(length - max(1024, 4 * hint(length)))
        programs.insert(0, _program(Rows(plan, kernel, dataclasses.replace(roomy, shares=shape.shares))))
    return programs


def _shape(plan: Plan, kernel: Kernel, items: Sequence[Access], length: int, target: CudaTarget) -> Shape:
    across = [item for item in items if kernel.outer and 0 < pace(item.index, kernel.outer[-1]) <= SHORT]
    lasts = [stage.inner[-1] for stage in kernel.stages if stage.inner and hint(stage.inner[-1].extent) > SHORT]
    along = [item for item in items if item not in across and any(0 < pace(item.index, a) <= 2 for a in lasts)]
    budget, rows = most_points(kernel), points(kernel.outer)
    itemsize = min((item.buffer.dtype.itemsize for item in across), default=1)

    def team_size(least: int, row_lanes: int, inner_lanes: int) -> int:
        """Enough threads for one pass over the row, and more if the rows are too few to fill the device."""
        size = max(least, power_of_two_above(-(-length * row_lanes // IN_A_PASS)))
        while size * rows < target.multiprocessors * _BUSY_THREADS * row_lanes and size * inner_lanes < length:
            size *= 2
        return size

    if across and not along:
        lanes = plan.lanes(kernel.outer, streams(across, kernel.outer[-1]), min(4, max(budget // 4, 1)))
        size = team_size(1, lanes, 1) if length > IN_REGISTERS else 1
        run = min(
            max(_MOST_THREADS // size, 2 * _SECTOR_BYTES // (lanes * itemsize)), _LINE_BYTES // (lanes * itemsize)
        )
        step = min(WARP, run, power_of_two_above(hint(kernel.outer[-1].extent) // lanes))
        return Shape(Team(step, min(size, _MOST_THREADS // step)), lanes, 1, "across rows")
    step = _SECTOR_BYTES // itemsize if across else 1
    lanes = min((_inner_lanes(plan, stage, budget) for stage in kernel.stages if stage.inner), default=1)
    size = team_size(min(WARP // step, max(WARP // lanes, 1), power_of_two_above(-(-length // lanes))), 1, lanes)
    return Shape(Team(step, min(size, _MOST_THREADS // step)), 1, lanes, f"along {'and across ' * bool(across)}rows")


def _shares(kernel: Kernel, shape: Shape, target: CudaTarget) -> int:
    """A short reduction that is broadcast far is worth repeating in many blocks, if none can see another's stores."""
    *early, last = kernel.stages
    written = {store.buffer for store in kernel.stores if not store.combine}
    if any(stage.scans for stage in early) or any(load.buffer in written for load in kernel.loads):
        return 1
    repeated = max(sum(points(stage.inner) for stage in early), shape.team.size * IN_A_PASS)
    threads = max(points(kernel.outer) * shape.team.size // shape.row_lanes, THREADS)
    wanted = 4 * target.multiprocessors * _BUSY_THREADS // threads
    return max(min(wanted, points(last.inner) // (2 * repeated)), 1)


def _inner_lanes(plan: Plan, stage: Stage, most: int) -> int:
    moving = streams(accesses(stage.stores), stage.inner[-1])
    stores = [item for item in moving if isinstance(item, Store)]
    if not moving:  # It has no vectors of its own, and can follow the other stages'.
        return max(n for n in (1, 2, 4, 8) if n <= most and plan.divides(n, length_of(stage))) if plan.vectors else 1
    return plan.lanes(stage.inner, stores or [max(moving, key=footprint)], most)


def _program(rows: Rows) -> Program:
    kernel = rows.kernel
    totals = {store.buffer for stage in kernel.stages if not stage.scans for store in stage.stores if store.combine}
    registers = {load: Variable(load.buffer.name, load.dtype, ROW) for load in kernel.loads if load.buffer in totals}
    stages = [Stage(stage.inner or (_ONCE,), stage.stores) for stage in replace(kernel, registers).stages]
    body: Body = ()
    while stages:
        stage, *stages = stages
        if stage.scans:
            statements, stages = scan(rows, stage, stages)
        elif stage.stores[0].combine:
            statements = _reduction(rows, stage)
        else:
            statements = _stores(rows, stage, 1 if stages else rows.shape.shares)
        body += statements
    size = rows.shape.team.size
    return rows.plan.program("reduce", f"{rows.shape.reason}, with {size} thread{'s' * (size > 1)} a row", body)


def _stores(rows: Rows, stage: Stage, shares: int) -> Body:
    passes = rows.passes(stage, shares)
    puts = guarded_stores(stage.stores, [*rows.kernel.outer, ROW, *stage.inner])
    return passes.around([Write(rows.plan.puts(puts, combined(rows.points, passes.points)))])


def _reduction(rows: Rows, stage: Stage) -> Body:
    """Each pass is summed as a tree, and so is the team, which keeps the error near eager's."""
    passes = rows.passes(stage)
    long = not isinstance(passes.count, int) or passes.count > _FLOAT_PASSES
    starts, updates, totals = [], [], []
    for row, values in enumerate(rows.values(stage, passes)):
        for store, terms in zip(stage.stores, zip(*values, strict=True), strict=True):
            assert store.combine
            op, name, dtype = store.combine, store.buffer.name, store.buffer.dtype
            part = tree(op, terms)
            if passes.count != 1:
                precise = long and (op, dtype) == ("add", torch.float32)
                running = Variable(f"{name}_so_far", torch.float64 if precise else dtype, row)
                starts.append(Define(running, identity(op, running.dtype)))
                updates.append(Update(running, op, part.to(running.dtype)))
                part = running.to(dtype)
            elif op == "add":
                part += 0  # A sum starts from 0, so that of -0.0 is 0.0.
            totals.append(Exchange(Variable(name, dtype, row), op, part, rows.shape.team))
    return (*starts, *passes.around(updates), *totals)
