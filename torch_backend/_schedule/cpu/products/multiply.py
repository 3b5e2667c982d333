"""Products in register tiles.

for m: for n: out[m, n] = f(sum(a[m, k] * b[k, n] for k))
    =>  for each block of m: { hold a's block }  for each block of n:
            for each slab of k: { stage b's slab;  tiles add to sums }
            out[m, n] = f(sums[m, n])

An operand that is already in a layout that tiles can read is not staged.
"""

from collections.abc import Sequence

from torch_backend._ir.expr import Const, Expr, Load, const
from torch_backend._ir.loops import Statement, block, nested
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, whole, within
from torch_backend._schedule.cpu.products.prefetches import epilogue_prefetches, operand_prefetch
from torch_backend._schedule.cpu.products.register_tile import Slab, is_table, tiles
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.terms import Products, Term
from torch_backend._schedule.cpu.products.tiling import Reading, Tiling, fits_l2
from torch_backend._symbolic.index import Axis, Ix, total
from torch_backend._symbolic.ranges import nonnegative
from torch_backend._target import CpuTarget


def multiply(products: Products, terms: Sequence[Term], numbers: Tiling, target: CpuTarget) -> Plan:
    panel = numbers.panel
    rows, columns = Blocks(products.sides[1 - panel], numbers.rows), Blocks(products.sides[panel], numbers.columns)
    first, second = (rows, columns) if numbers.rows_outside else (columns, rows)
    task = Task(target, [*products.batch, *first.outer, *second.outer], [*products.batch, *first.outer])

    def operand(
        value: Expr, word: Sequence[Axis], reading: Reading, side: Blocks, depth: Blocks
    ) -> tuple[Load, Statement]:
        """Where tiles read a slab of it, and what brings it there."""
        value, name, pads = within(value, side), "panel" if side is columns else "operand", side is columns
        if reading is Reading.IN_PLACE:
            assert isinstance(value, Load)
            return within(value, depth), block()
        if side is first and fits_l2(side.size * depth.total, target):
            return within(task.hold(name, value, *reading.layout(side, whole(depth.axes)), word, pads), depth), block()
        return task.stage(name, within(value, depth), *reading.layout(side, depth), word, pads)

    def table(value: Expr, groups: Blocks) -> tuple[Expr, Statement]:
        """The same for a start or a scale of each group."""
        if isinstance(value, Const):
            return value, block()
        side = rows if value.axes.isdisjoint(columns.axes) else columns
        in_place = is_table(within(value, side, groups), side, groups, target.lanes if side is columns else 0)
        return operand(value, (), Reading.IN_PLACE if in_place else Reading.ALONG_SIDE, side, groups)

    steps: list[Statement] = []
    results: dict[Expr, Expr] = {}
    for term, slabs in zip(terms, numbers.slabs, strict=True):
        term = term.in_order_of(slabs.order)
        depth = Blocks(term.over, slabs.depth)
        broadcast, fill_broadcast = operand(term.factors[1 - panel], term.word, slabs.broadcast, rows, depth)
        vectors, fill_panel = operand(term.factors[panel], term.word_of(panel), slabs.panel, columns, depth)
        sums = results[term.dot] = task.sums("sums", rows, columns, term.dot.dtype)
        accumulate: Ix = total(depth.outer)
        if not all(nonnegative(axis.extent - 1) for axis in term.over):  # A sum of no terms would leave them unset.
            accumulate = 1
            steps.append(task.compute([*rows.loops, *columns.loops], sums, const(0, sums.dtype)))
        tables = [table(value, depth.without_last()) for value in term.factors[2:]]
        slab = Slab(
            sums, broadcast, vectors, rows, columns, depth, term.tile, term.word, [place for place, _ in tables]
        )
        shape = slab.best_shape(target)
        upcoming = operand_prefetch(term, panel, slab, shape, (first, second), target)
        later = epilogue_prefetches(products.stores, term.dot, rows, columns)
        step = tiles(slab, accumulate, shape, target, upcoming, later)
        steps.append(nested(depth.outer, block(fill_broadcast, fill_panel, *(fill for _, fill in tables), step)))

    reason = f"blocks of {rows.size} x {columns.size} sums, in register tiles of {shape.rows} x {shape.vectors} vectors"
    return task.plan("product", reason, numbers, *steps, task.epilogue(products.stores, results, rows, columns))
