"""The shape of a register tile, and the microkernel that covers a block of sums with such tiles."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_backend._choices import chosen
from torch_backend._ir.expr import Buffer, Const, Expr, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Allocate, Microkernel, Record, Space, Statement, assign, block, nested, when
from torch_backend._ir.products import nibble
from torch_backend._ir.tiles import FLOAT_TILE, WORD_BYTES, Tile, uint4
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, whole
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Extent, Ix, divide_exactly
from torch_backend._symbolic.node import substitute
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

_RIVAL_SHAPES = 2  # That are worth timing.


class TileShape(NamedTuple):
    rows: int
    vectors: int

    def cycles(self, rows: int, vectors: int, depth: int, tile: Tile) -> float:
        """For a block of sums."""

        def one(width: int) -> float:
            loads, sums = self.rows + width, self.rows * width
            crowding = (loads + width) * TUNING.load_delay - sums * TUNING.hidden_by_a_sum
            step = max(sums * tile.cycles, loads * TUNING.load, TUNING.multiply_latency) + crowding
            return depth * step + sums * TUNING.tile_sum + TUNING.tile_start

        full, rest = divmod(vectors, self.vectors)
        return ceil_div(rows, self.rows) * (full * one(self.vectors) + (one(rest) if rest else 0))


@functools.cache
def ranked_shapes(
    rows: int, vectors: int, depth: int, target: CpuTarget, tile: Tile = FLOAT_TILE
) -> list[tuple[float, TileShape]]:
    """The cycles that each shape takes for a block of sums, the fewest first."""
    heights = range(1, min(rows, TUNING.most_tile_rows) + 1)
    widths = range(1, min(vectors, TUNING.most_tile_vectors) + 1)
    shapes = [TileShape(r, v) for r in heights for v in widths if tile.fits(r, v, target)]
    return sorted((shape.cycles(rows, vectors, depth, tile), shape) for shape in shapes)


def best_shape(rows: int, vectors: int, depth: int, target: CpuTarget, tile: Tile = FLOAT_TILE) -> TileShape:
    usual, *others = (shape for _, shape in ranked_shapes(rows, vectors, depth, target, tile)[: 1 + _RIVAL_SHAPES])
    return chosen("register tile", usual, others)


def widths_of(counts: set[int] | None, shape: TileShape, lanes: int) -> int:
    """A bit for each width of tile that blocks with `counts` of columns need."""
    vectors = [ceil_div(count, lanes) for count in counts] if counts else [shape.vectors, 2, 1]
    return sum({1 << width for n in vectors for width in (min(n, shape.vectors), n % shape.vectors) if width})


def word_stride(blocks: Blocks, load: Load) -> Extent | None:
    """How many words `load` moves for each step through a block, if that is a whole number and always the same."""
    stride = blocks.stride(load.index)
    return None if stride is None else divide_exactly(stride * load.dtype.itemsize, WORD_BYTES)


def lies_in_place(value: Expr, side: Blocks, depth: Blocks, word: Sequence[Axis] = (), lanes: int = 0) -> bool:
    """Whether tiles can read it where it is. With `lanes`, as their panel."""
    if not isinstance(value, Load) or None in (word_stride(side, value), word_stride(depth, value)):
        return False
    if word and whole(word).stride(value.index) != 1:
        return False
    return not lanes or (word_stride(side, value) == 1 and side.fills(lanes))


def is_table(value: Expr, side: Blocks, groups: Blocks, lanes: int = 0) -> bool:
    """As `lies_in_place`, for a start or a scale."""
    if not isinstance(value, Load) or None in (side.stride(value.index), groups.stride(value.index)):
        return False
    return not lanes or (side.stride(value.index) == 1 and side.fills(lanes))


class OperandPrefetch(NamedTuple):
    """As in `csrc/cpu/tile.h`. Each step of a tile fetches up to so many cache `lines`."""

    first: Load
    bytes: Ix
    row_bytes: Ix
    lines: int = 1


@dataclass(frozen=True)
class Slab:
    """`sums += broadcast * panel`, over a block of rows and columns, and of words of the summed axes.

    A sum in groups has `tables`, for their starts and their scales.
    """

    sums: Load
    broadcast: Load
    panel: Load
    rows: Blocks
    columns: Blocks
    depth: Blocks
    tile: Tile = FLOAT_TILE
    word: Sequence[Axis] = ()
    tables: Sequence[Expr] = ()

    def best_shape(self, target: CpuTarget) -> TileShape:
        """Symbolic sizes may be larger than in tracing, so theirs suits whole blocks."""
        sides = self.rows, self.columns
        height, width = (x.size if x.counts or not isinstance(x.longest, int) else x.longest for x in sides)
        return best_shape(height, ceil_div(width, target.lanes), self.depth.size, target, self.tile)

    def first(self, place: Any) -> Load:
        return substitute(corner(place, self.rows, self.columns, self.depth), dict.fromkeys(self.word, 0))

    @property
    def word_order(self) -> str:
        """As in `csrc/cpu/tile.h`."""
        if self.tile.types[1] == uint4:
            return "NIBBLES"
        return "BROADCAST_FIRST" if self.broadcast.dtype == self.tile.types[0] else "PANEL_FIRST"

    def groups(self) -> Record:
        if not self.tables:
            return Record("Ungrouped", ())
        groups = self.depth.without_last()

        def record(table: Any) -> Record:
            if isinstance(table, Const):
                assert table is self.tables[0] and table.value == 0, "only a start of 0 needs no table"
                return Record("Zeros", ())
            if self.columns.stride(table.index):
                return Record("ByColumn", (self.first(table), groups.stride(table.index)))
            return Record("ByRow", (self.first(table), self.rows.stride(table.index), groups.stride(table.index)))

        return Record("Groups", (groups.count, *map(record, self.tables)))

    def meaning(self, accumulate: Ix) -> Statement:
        def put(place: Load, value: Expr, combine: str | None = None) -> Statement:
            return assign([Store(place.buffer, place.index, value, combine)])

        rows, columns, depth, sums = self.rows.loops, self.columns.loops, self.depth.loops, self.sums
        panel = nibble(self.panel, self.word[0]) if self.word_order == "NIBBLES" else self.panel
        term = self.broadcast.to(self.tile.total) * panel.to(self.tile.total)
        zero = when(-accumulate, nested([*rows, *columns], put(sums, const(0, sums.dtype))))
        if not self.tables:
            return block(zero, nested([*rows, *depth], nested(self.word, nested(columns, put(sums, term, "add")))))
        (start, scale), group = self.tables, Load(Buffer("group", self.tile.total, 1), 0)
        terms = nested(depth[-1:], nested(self.word, put(group, term, "add")))
        one_group = block(put(group, start), terms, put(sums, group.to(sums.dtype) * scale, "add"))
        return block(zero, nested([*rows, *depth[:-1], *columns], Allocate(group.buffer, Space.SCRATCH, one_group)))


def tiles(
    slab: Slab,
    accumulate: Ix,
    shape: TileShape,
    target: CpuTarget,
    upcoming: OperandPrefetch | None = None,
    epilogue: Sequence[Load] = (),
) -> Statement:
    """The sums start afresh if `accumulate` is 0. Each tile also prefetches its part of the `epilogue`'s operands."""
    rows, columns, depth, broadcast, panel = slab.rows, slab.columns, slab.depth, slab.broadcast, slab.panel
    assert rows.loops or shape.rows == 1, "a tile's spare rows need places of their own"
    upcoming, step = upcoming or OperandPrefetch(slab.first(slab.sums), 0, 0), word_stride(depth, broadcast)
    later = [(slab.first(x), (rows.stride(x.index) or 0) * x.dtype.itemsize, x.dtype.itemsize) for x in epilogue]
    operands = (
        *(slab.first(slab.sums), rows.stride(slab.sums.index), accumulate),
        *(slab.first(broadcast), word_stride(rows, broadcast), step),
        *(slab.first(panel), word_stride(depth, panel)),
        *(rows.count, columns.count, depth.loops[-1].length if slab.tables else depth.count, slab.groups()),
        Record("OperandPrefetch", upcoming[:3]),
        *(Record("EpiloguePrefetch", fields) for fields in later),
    )
    is_unit_step = step == slab.tile.packed * broadcast.dtype.itemsize // WORD_BYTES
    widths = widths_of(columns.counts, shape, target.lanes)
    parameters = slab.tile, slab.word_order, shape.rows, widths, upcoming.lines, is_unit_step
    return Microkernel("multiply", parameters, operands, slab.meaning(accumulate))
