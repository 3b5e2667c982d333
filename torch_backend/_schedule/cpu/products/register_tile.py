"""The shape of a register tile, and the microkernel that covers a block of sums with such tiles."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._choices import chosen
from torch_backend._ir.expr import Expr, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Microkernel, Statement, assign, block, nested, when
from torch_backend._schedule.cpu.products.blocks import Blocks, corner
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Ix
from torch_backend._target import CpuTarget

_LATENCY = 4  # Cycles of a multiply-add.
_MOST_VECTORS = 8


class TileShape(NamedTuple):
    rows: int
    vectors: int

    def cycles(self, rows: int, vectors: int, depth: int) -> float:
        """For a block of sums."""

        def one(width: int) -> float:
            loads, sums = self.rows + width, self.rows * width
            crowding = (loads + width) / 6 - sums / 16  # Fitted: loads, and the panel's above all, delay the rest.
            return depth * (max(sums / 2, loads / 2, _LATENCY) + crowding) + 1.5 * sums + 30

        full, rest = divmod(vectors, self.vectors)
        return -(-rows // self.rows) * (full * one(self.vectors) + (one(rest) if rest else 0))


@functools.cache
def ranked_tiles(rows: int, vectors: int, depth: int, registers: int) -> list[tuple[float, TileShape]]:
    """The cycles that each tile takes for a block of sums, the fewest first."""
    heights, widths = range(1, min(rows, TUNING.most_tile_rows) + 1), range(1, min(vectors, _MOST_VECTORS) + 1)
    shapes = [TileShape(r, v) for r in heights for v in widths if r * v + v + 1 <= registers]
    return sorted((shape.cycles(rows, vectors, depth), shape) for shape in shapes)


def best_tile(rows: int, vectors: int, depth: int, registers: int) -> TileShape:
    usual, *others = (shape for _, shape in ranked_tiles(rows, vectors, depth, registers)[:3])
    return chosen("register tile", usual, others)


def tile_for(rows: Blocks, columns: Blocks, depth: int, target: CpuTarget) -> TileShape:
    """Symbolic sizes may be larger than in tracing, so theirs suits whole blocks."""
    height, width = (x.size if x.counts or not isinstance(x.longest, int) else x.longest for x in (rows, columns))
    return best_tile(height, -(-width // target.lanes), depth, target.registers)


def widths_of(counts: set[int] | None, shape: TileShape, lanes: int) -> int:
    """A bit for each width of tile that blocks with `counts` of columns need."""
    vectors = [-(-count // lanes) for count in counts] if counts else [shape.vectors, 2, 1]
    return sum({1 << width for n in vectors for width in (min(n, shape.vectors), n % shape.vectors) if width})


def lies_in_place(value: Expr, side: Blocks, depth: Blocks, lanes: int = 0) -> bool:
    """Whether tiles can read it where it is. With `lanes`, as their panel."""
    if not isinstance(value, Load) or None in (side.stride(value.index), depth.stride(value.index)):
        return False
    return not lanes or (side.stride(value.index) == 1 and side.fills(lanes))


def tiles(
    sums: Load,
    factors: tuple[Load, Load],
    blocks: tuple[Blocks, Blocks, Blocks],
    earlier: Ix,
    shape: TileShape,
    lanes: int,
    soon: tuple[Load, Ix, Ix] | None = None,
    later: Sequence[Load] = (),
) -> Statement:
    """Sum `factors`, the broadcast one and the panel, over `blocks` of rows, columns and depth.

    The sums start afresh if `earlier` is 0. `soon` is what to prefetch meanwhile, as `Soon` in `tile.h`.
    Each tile also prefetches its part of `later`, which the epilogue will touch.
    """
    (lying, panel), (rows, columns, depth) = factors, blocks
    zero = nested([*rows.loops, *columns.loops], assign([Store(sums.buffer, sums.index, const(0, sums.dtype), None)]))
    update = assign([Store(sums.buffer, sums.index, lying * panel, "add")])
    meaning = block(when(-earlier, zero), nested([*rows.loops, *depth.loops, *columns.loops], update))
    step = depth.stride(lying.index)
    assert rows.loops or shape.rows == 1, "a tile's spare rows need places of their own"
    operands = (
        *(corner(sums, *blocks), rows.stride(sums.index), earlier),
        *(corner(lying, *blocks), rows.stride(lying.index), step),
        *(corner(panel, *blocks), depth.stride(panel.index)),
        *(rows.count, columns.count, depth.count),
    )
    name = f"multiply<{shape.rows}, {bin(widths_of(columns.counts, shape, lanes))}, {str(step == 1).lower()}>"
    regions = [(corner(x, *blocks), rows.stride(x.index) * x.dtype.itemsize, x.dtype.itemsize) for x in later]  # type: ignore[operator]
    arguments = ["{}"] * len(operands) + ["{{{}, {}, {}}}"] + ["Later{{{}, {}, {}}}"] * len(regions)
    fetched = itertools.chain(soon or (corner(sums, *blocks), 0, 0), *regions)
    return Microkernel(f"{name}({', '.join(arguments)})", (*operands, *fetched), meaning)
