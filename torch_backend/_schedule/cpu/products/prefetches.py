"""What register tiles fetch while they multiply: the next part of an operand, and the rows of the epilogue."""

from collections.abc import Sequence

from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.products import Dot, products_in
from torch_backend._schedule.accesses import large
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, whole, within
from torch_backend._schedule.cpu.products.register_tile import OperandPrefetch, Slab, TileShape
from torch_backend._schedule.cpu.products.terms import Term, main_load
from torch_backend._schedule.cpu.products.tiling import fits_l2
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import axes_of, substitute, walk
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import LINE_BYTES, PAGE_BYTES, CpuTarget


def operand_prefetch(
    term: Term, panel: int, slab: Slab, shape: TileShape, order: tuple[Blocks, Blocks], target: CpuTarget
) -> OperandPrefetch | None:
    """For the operand with more to come from beyond L2, if its blocks follow each other in memory.

    `order` has the side whose blocks are the outer loop, and then the other.
    """
    (first, second), depth = order, slab.depth
    passes = 1 if fits_l2(second.total * depth.total, target) else first.number
    side = second if second.outer and second.total * passes >= first.total else first
    repeats = second if side is first and second.outer else None  # Each of these blocks fetches a share of the next.
    load = main_load(term.factors[panel if side is slab.columns else 1 - panel])
    if load is None or (not isinstance(load.index, int) and load.index.reads):
        return None
    packed = points([axis for axis in term.word if axis in axes_of(load.index)])
    index, word_bytes = substitute(load.index, dict.fromkeys(term.word, 0)), packed * load.dtype.itemsize
    start = substitute(corner(within(index, side), side), dict.fromkeys(depth.axes, 0))
    following = {axis: axis + 1 for axis in side.outer[-1:]}
    step = (hint(substitute(start, following)) - hint(start)) // packed if following else side.size * depth.total
    row = depth.stride(within(index, depth))
    if 0 < step <= side.size and row:  # Each block has a piece of every row.
        each, turn = (ceil_div(step, repeats.number), whole(repeats.outer).position) if repeats else (step, 0)
        place = corner(within(index, side, depth), side, depth) + (step + each * turn) * packed
        return OperandPrefetch(Load(load.buffer, place), each * word_bytes, row * load.dtype.itemsize)
    if not depth.total <= step <= side.size * depth.total:
        return None

    each, done = step // depth.total, corner(within(whole(depth.axes).position, depth), depth)
    steps = ceil_div(slab.rows.size, shape.rows) * ceil_div(slab.columns.size, shape.vectors * target.lanes)
    if repeats:
        each, done = ceil_div(each, repeats.number), whole(repeats.outer).position * depth.total + done
    elif abs(hint(row or 0)) == each * packed:  # As packed weights lie: slab after slab.
        step = PAGE_BYTES // word_bytes if steps == 1 else each * depth.size  # A lone tile streams through its slab.
    lines = min(ceil_div(each * word_bytes, steps * LINE_BYTES), shape.vectors) if side is slab.columns else 1
    place = start + (step + each * done) * packed
    return OperandPrefetch(Load(load.buffer, place), each * depth.count * word_bytes, 0, lines)


def epilogue_prefetches(stores: Sequence[Store], dot: Dot, rows: Blocks, columns: Blocks) -> list[Load]:
    """The large outputs and addends of a product's epilogue that run along its columns."""
    own = [within(store, rows, columns) for store in stores if dot in products_in(store)]
    reads = walk(own, lambda node: () if isinstance(node, Dot) else node.children)
    places = [Load(x.buffer, x.index) for x in large([x for x in reads if isinstance(x, Load | Store)])]
    along = [x for x in dict.fromkeys(places) if columns.stride(x.index) == 1 and rows.stride(x.index)]
    return [x for x in along if isinstance(x.index, int) or not x.index.reads][: TUNING.most_epilogue_prefetches]
