"""Transpose in registers an input whose unit stride is not the output's.

for i: for j: out[i, j] = x[j, i]
    =>  for each cache block: for each square of vectors in it: { tile = x[j:, i:] transposed;  out[i:, j:] = tile }

A square that is narrower than a cache line leaves lines half used on both sides. Where they would not last until the
next square, the block is staged: squares fill a local buffer along the input's rows, and the output's rows read that.
"""

import math
from collections.abc import Sequence

from torch_backend._ir.expr import Buffer, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Body, Loop, Span, Tile, Tiles
from torch_backend._schedule.accesses import SHORT, accesses, cost, footprint, large, pace, scattered_by, unconditional
from torch_backend._schedule.cpu.rows import Plan, blocked, neighbours, outgrows_caches, row, vectors
from torch_backend._schedule.cpu.tables import tabulated
from torch_backend._schedule.cut import cut
from torch_backend._symbolic.index import Extent, Lookup, hint, stride_along
from torch_backend._symbolic.node import axes_of, find, replace, substitute
from torch_backend._target import LINE_BYTES, PAGE_BYTES, CpuTarget

_LONGEST_STEP = 4  # Between the rows of a tile, such as over a pixel's channels.
_LINES_AHEAD, _ROWS_AHEAD = 2, 4
_SHORT_RUN_LINES = 8
_MOST_UNROLLED_COST = 6
_LONG_FOR_ITS_HEIGHT = 24


def transpose(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan | None:
    if len(spans) < 2 or scattered_by(stores):
        return None
    *others, across = spans
    crossed = [load for load in find(Load, *stores) if pace(load.index, across.axis) > SHORT]
    choices = [(load, span) for load in crossed for span in others if _runs_along(load, span)]
    if not choices:
        return None
    load, down = max(choices, key=lambda pair: (footprint(pair[0]), -pace(pair[0].index, pair[1].axis)))
    from_memory = outgrows_caches(stores, target)
    is_narrow = target.lanes * min(load.dtype.itemsize, 4) < LINE_BYTES
    staged = is_narrow and (from_memory or _crowds(load, across) and _crowds(stores[0], down))
    setup, stores = tabulated(spans, stores, target)
    height, width = _block_shape(load.dtype.itemsize, from_memory, staged, target)
    down_blocks, rows = blocked(down, height)
    across_blocks, columns = blocked(across, width if hint(across.longest) > 2 * width else 2 * width)

    def nearness(span: Span) -> float:
        steps = (pace(access.index, span.axis) for access in (load, *large(accesses(stores))))
        return min(filter(None, steps), default=0)

    loops = [(nearness(span), span) for span in others if span is not down]
    loops += [(height, block) for block in down_blocks] + [(width * 1.001, block) for block in across_blocks]
    order = tuple(span for _, span in sorted(loops, key=lambda pair: -pair[0]))
    around = order if from_memory and hint(down.longest) <= height else ()
    downwards = _follows_input(load, down, across, stores, from_memory)

    def region(spans: Sequence[Span], stores: Sequence[Store]) -> Body:
        rows, columns = spans
        if not (tiles := _tiles(rows, columns, stores, around)):
            return (Loop(rows, row(columns, stores)),)
        return _staged(rows, columns, stores, tiles) if staged else (_squares(rows, columns, stores, tiles, downwards),)

    body = cut([rows, columns], stores, region)
    return Plan("transpose", "an input is contiguous along another axis than the output", setup, order, body)


def _runs_along(load: Load, span: Span) -> bool:
    return 1 <= pace(load.index, span.axis) <= _LONGEST_STEP and hint(span.longest) > 2 and not find(Lookup, load.index)


def _crowds(access: Load | Store, span: Span) -> bool:
    """Whether steps along `span` fall in the same one or two sets of the first cache."""
    step = pace(access.index, span.axis) * access.buffer.dtype.itemsize
    return step > LINE_BYTES and (step + LINE_BYTES // 8) % (PAGE_BYTES // 2) <= LINE_BYTES // 4


def _follows_input(load: Load, down: Span, across: Span, stores: Sequence[Store], from_memory: bool) -> bool:
    """Whether squares go along the input's rows, which suits a kernel with one stream in and one out."""
    if large(accesses(stores))[1:] != [load] or stores[0].buffer.dtype.itemsize < 4:
        return False
    is_long = hint(across.longest) >= _LONG_FOR_ITS_HEIGHT * hint(down.longest)
    return from_memory or not (is_long or _crowds(stores[0], down))


def _block_shape(itemsize: int, from_memory: bool, staged: bool, target: CpuTarget) -> tuple[int, int]:
    """Rows and columns. Streamed stores want long rows, which suit only tiles that use up each line at once."""
    if staged:  # Square, and about twice the first cache in 32-bit elements.
        side = max(math.isqrt(2 * target.l1_bytes // 4) // 64, 1) * 64
        return side, side
    lines, share = (16, 4) if from_memory else (4, 16)
    width = lines * LINE_BYTES // min(max(itemsize, 2), 4)
    return max(target.l2_bytes // share // (lines * LINE_BYTES) // 64, 1) * 64, width


def _tiles(rows: Span, columns: Span, stores: Sequence[Store], around: Sequence[Span]) -> tuple[Tile, ...]:
    if 1 in (rows.stop - rows.start, columns.stop - columns.start):
        return ()
    tiles = []
    for run in neighbours(_plain_loads(stores), rows.axis):
        step, stride = (stride_along(run[0].index, span.axis) for span in (rows, columns))
        if isinstance(step, int) and 0 < abs(step) <= _LONGEST_STEP and stride is not None and stride not in (0, 1):
            tiles.append(Tile(tuple(run), step, stride, _next_block(run[0], rows, around) or step * _near(run[0])))
    return tuple(tiles)


def _plain_loads(stores: Sequence[Store]) -> list[Load]:
    return [node for node in unconditional(stores) if isinstance(node, Load) and not find(Lookup, node.index)]


def _straight(rows: Span, columns: Span, stores: Sequence[Store]) -> list[Load]:
    """The inputs, and the first output, that run along the columns and have a row of their own for each of `rows`."""
    return [
        load
        for load in (*_plain_loads(stores), Load(stores[0].buffer, stores[0].index))
        if rows.axis in axes_of(load.index) and 0 < pace(load.index, columns.axis) <= len(stores)
    ]


def _squares(rows: Span, columns: Span, stores: Sequence[Store], tiles: tuple[Tile, ...], downwards: bool) -> Tiles:
    straight = _straight(rows, columns, stores)
    soon = [Load(load.buffer, load.index + _near(load)) for load in straight if load.buffer.length is None]
    unrolled = len(stores) == len(tiles) == 1 and len(straight) <= 1 and cost(*stores) <= _MOST_UNROLLED_COST
    return Tiles(rows, tiles, vectors(columns, stores, soon, rows.axis), unrolled, downwards)


def _staged(rows: Span, columns: Span, stores: Sequence[Store], tiles: Sequence[Tile]) -> Body:
    copies: dict[Load, Load] = {}
    fills = []
    for tile in tiles:
        for load in tile.loads:
            pitch = columns.longest + LINE_BYTES // load.dtype.itemsize  # So that its own rows do not crowd.
            buffer = Buffer(f"block{len(copies)}", load.dtype, rows.longest * pitch)
            copies[load] = Load(buffer, (rows.axis - rows.start) * pitch + columns.axis - columns.start)
        copying = [Store(copies[load].buffer, copies[load].index, load, None) for load in tile.loads]
        fills.append(_squares(rows, columns, copying, (tile,), downwards=True))
    stores = [replace(store, copies) for store in stores]
    below = {rows.axis: rows.axis + _ROWS_AHEAD}
    soon = [substitute(load, below) for load in _straight(rows, columns, stores) if load.buffer.length is None]
    return (*fills, Loop(rows, row(columns, stores, soon)))


def _near(load: Load) -> int:
    return _LINES_AHEAD * LINE_BYTES // load.dtype.itemsize


def _next_block(load: Load, rows: Span, around: Sequence[Span]) -> Extent | None:
    """A short run is over before memory answers, so it prefetches what the loops `around` it take next."""
    if hint(rows.longest) * load.dtype.itemsize > _SHORT_RUN_LINES * LINE_BYTES:
        return None
    return next(filter(None, (stride_along(load.index, loop.axis) for loop in reversed(around))), None)
