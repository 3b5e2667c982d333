"""Products in register tiles.

for m: for n: out[m, n] = f(sum(a[m, k] * b[k, n] for k))
    =>  for each block of m: { hold a's block }  for each block of n:
            for each slab of k: { stage b's slab;  tiles add to sums }
            out[m, n] = f(sums[m, n])

An operand that is already in a layout that tiles can read is not staged.
"""

from collections.abc import Sequence

from torch_backend._ir.expr import Expr, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Statement, block, nested
from torch_backend._ir.products import Dot, products_in
from torch_backend._schedule.accesses import large
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, whole, within
from torch_backend._schedule.cpu.products.register_tile import tile_for, tiles
from torch_backend._schedule.cpu.products.staging import Scratch
from torch_backend._schedule.cpu.products.terms import Products, main_load
from torch_backend._schedule.cpu.products.tiling import Reading, Tiling, fits_l2
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Ix, hint, total
from torch_backend._symbolic.node import substitute, walk
from torch_backend._symbolic.ranges import nonnegative
from torch_backend._target import CpuTarget


def multiply(products: Products, numbers: Tiling, target: CpuTarget) -> Plan:
    panel, scratch = numbers.panel, Scratch(target)
    rows, columns = Blocks(products.sides[1 - panel], numbers.rows), Blocks(products.sides[panel], numbers.columns)
    first, second = (rows, columns) if numbers.rows_outside else (columns, rows)
    outer = [*products.batch, *first.outer, *second.outer]
    held: dict[object, tuple[Load, Statement]] = {}  # Products that share an operand share its copy.
    steps: list[Statement] = []
    results: dict[Expr, Expr] = {}
    stores = [within(store, rows, columns) for store in products.stores]

    def staged(value: Expr, reading: Reading, side: Blocks, depth: Blocks) -> tuple[Load, Statement]:
        slow, fast = (side, depth) if reading is Reading.ALONG_DEPTH else (depth, side)
        return scratch.stage("panel" if side is columns else "block", value, slow, fast, pads=side is columns)

    def operand(value: Expr, reading: Reading, side: Blocks, depth: Blocks) -> tuple[Load, Statement]:
        value = within(value, side)
        if reading is Reading.IN_PLACE:
            assert isinstance(value, Load)
            return within(value, depth), block()
        if side is not first or not fits_l2(side.size * depth.total, target):
            return staged(within(value, depth), reading, side, depth)
        if (key := (value, reading, depth.axes)) not in held:
            held[key] = staged(value, reading, side, whole(depth.axes))
        return within(held[key][0], depth), block()

    for term, slabs in zip(products.terms, numbers.slabs, strict=True):
        term = term.in_order_of(slabs.order)
        depth, pitch = Blocks(term.over, slabs.depth), scratch.pitch(columns.longest)
        lying, fill_lying = operand(term.factors[1 - panel], slabs.lying, rows, depth)
        packed, fill_panel = operand(term.factors[panel], slabs.panel, columns, depth)
        buffer = scratch.new("sums", (rows.longest + TUNING.most_tile_rows) * pitch)
        sums = results[within(term.dot, rows, columns)] = Load(buffer, rows.position * pitch + columns.position)
        earlier: Ix = total(depth.outer)
        if not all(nonnegative(axis.extent - 1) for axis in term.over):  # A sum of no terms would leave them unset.
            earlier = 1
            steps.append(scratch.compute([*rows.loops, *columns.loops], sums, const(0, sums.dtype)))
        # The operand to prefetch is the one with more to come from beyond L2.
        passes = 1 if fits_l2(second.total * depth.total, target) else first.number
        moving = second if second.outer and second.total * passes >= first.total else first
        repeats = second if moving is first and second.outer else None
        soon = _upcoming(term.factors[panel if moving is columns else 1 - panel], moving, depth, repeats)
        later = _later(stores, within(term.dot, rows, columns), rows, columns)
        shape = tile_for(rows, columns, depth.size, target)
        step = tiles(sums, (lying, packed), (rows, columns, depth), earlier, shape, target.lanes, soon, later)
        steps.append(nested(depth.outer, block(fill_lying, fill_panel, step)))

    if held:
        fills = block(*(fill for _, fill in held.values()))
        steps.insert(0, scratch.held(fills, [*products.batch, *first.outer]) if second.outer else fills)
    steps.append(scratch.epilogue(stores, results, [*rows.loops, *columns.loops]))
    reason = f"blocks of {rows.size} x {columns.size} sums, in register tiles of {shape.rows} x {shape.vectors} vectors"
    return Plan("product", reason, numbers, scratch.around(outer, block(*steps)), outer)


def _upcoming(value: Expr, side: Blocks, depth: Blocks, repeats: Blocks | None) -> tuple[Load, Ix, Ix] | None:
    """The part of an operand to prefetch during a slab, if its blocks follow each other in memory.

    Each block of `repeats` reads the same block of the operand, and fetches a share of the next.
    """
    load = main_load(value)
    if load is None or (not isinstance(load.index, int) and load.index.reads):
        return None
    start = substitute(corner(within(load.index, side), side), dict.fromkeys(depth.axes, 0))
    following = {axis: axis + 1 for axis in side.outer[-1:]}
    step = hint(substitute(start, following)) - hint(start) if following else side.size * depth.total
    itemsize, row = load.dtype.itemsize, depth.stride(within(load.index, depth))
    if 0 < step <= side.size and row:  # Each block has a piece of every row.
        each, turn = (-(-step // repeats.number), whole(repeats.outer).position) if repeats else (step, 0)
        place = corner(within(load.index, side, depth), side, depth) + step + each * turn
        return Load(load.buffer, place), each * itemsize, row * itemsize
    if not depth.total <= step <= side.size * depth.total:
        return None
    each, done = step // depth.total, corner(within(whole(depth.axes).position, depth), depth)
    if repeats:
        each, done = -(-each // repeats.number), whole(repeats.outer).position * depth.total + done
    elif abs(hint(row or 0)) == each:  # As packed weights lie: slab after slab.
        step = each * depth.size
    return Load(load.buffer, start + step + each * done), each * depth.count * itemsize, 0


def _later(stores: Sequence[Store], dot: Expr, rows: Blocks, columns: Blocks) -> list[Load]:
    """The large outputs and addends of a product's epilogue that run along its columns."""
    own = [store for store in stores if dot in products_in(store)]
    reads = walk(own, lambda node: () if isinstance(node, Dot) else node.children)
    places = [Load(x.buffer, x.index) for x in large([x for x in reads if isinstance(x, Load | Store)])]
    along = [x for x in dict.fromkeys(places) if columns.stride(x.index) == 1 and rows.stride(x.index)]
    return [x for x in along if isinstance(x.index, int) or not x.index.reads][: TUNING.most_later]
