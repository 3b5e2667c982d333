"""The numbers of a tiled product: a search over a few blockings, for the fewest estimated cycles."""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch_backend._choices import chosen
from torch_backend._ir.expr import Expr, Load
from torch_backend._ir.loops import For
from torch_backend._ir.tiles import FLOAT_TILE, WORD_BYTES, Tile
from torch_backend._schedule.accesses import accesses, cost, large, pace
from torch_backend._schedule.cpu.products.blocks import Blocks, even_size, rounded_up, within
from torch_backend._schedule.cpu.products.register_tile import lies_in_place, ranked_shapes, word_stride
from torch_backend._schedule.cpu.products.terms import Products, Term, main_load
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Ix, hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

T = TypeVar("T")
_ROWS = (12, 24, 48, 96, 192, 384)
_VECTORS = (1, 2, 4, 8, 16, 32)
_FAR_WORD = WORD_BYTES * TUNING.far_byte
_RIVALS = 8  # Other blockings that are worth timing.
_RIVAL_CYCLES = 1.25  # Up to this multiple of the least estimate.


class Reading(enum.Enum):
    """How tiles read an operand: where it is, or from a local copy that is contiguous one way or the other."""

    IN_PLACE = "in place"
    ALONG_DEPTH = "staged along the sum"
    ALONG_SIDE = "staged along its side"

    def __repr__(self) -> str:
        return self.value

    def layout(self, side: Blocks, depth: Blocks) -> tuple[Blocks, Blocks]:
        """The slow and the fast dimension of the copy."""
        return (side, depth) if self is Reading.ALONG_DEPTH else (depth, side)


class Slabs(NamedTuple):
    order: int  # The factor whose layout orders the summed axes.
    depth: int
    broadcast: Reading
    panel: Reading


class Tiling(NamedTuple):
    panel: int  # The factor that is read in vectors. Its side gives the columns, and the other's the rows.
    rows: int
    columns: int
    rows_outside: bool  # Whether a thread keeps a block of rows while it goes through the columns, or the reverse.
    slabs: tuple[Slabs, ...]  # For each product.


def choose_tiling(
    products: Products, terms: Sequence[Term], target: CpuTarget, like: Sequence[Slabs] | None = None
) -> tuple[float, Tiling]:
    """With the estimated cycles. Its sums have the order that `like` gives them."""
    search = _Search(products, terms, target, like)
    return chosen("blocks", min(search.tilings(), key=lambda found: found[0]), search.rivals)


def fits_l2(words: int, target: CpuTarget) -> bool:
    """Whether that much of one operand stays there while the other streams past."""
    return WORD_BYTES * words <= TUNING.held_share * target.l2_bytes


def near_depth(vectors: int, target: CpuTarget) -> int:
    """The most words for which a tile's part of the panel stays in L1, beside the rows that stream past."""
    return 2 * target.l1_bytes // 3 // (target.vector_bytes * vectors)


def wall_cycles(cycles: float, tasks: int, target: CpuTarget) -> float:
    """When the last thread finishes. On average the others have then waited for a part of a task."""
    rounds = ceil_div(tasks, target.cores) + (TUNING.last_task_wait if target.cores > 1 else 0)
    return (cycles / tasks + TUNING.task) * rounds


def ranked_blocks(blocks: Sequence[T], work: Callable[[T, int], tuple[float, int]], target: CpuTarget) -> list[T]:
    """The fastest first. Past two cores, only those come first that add little to the total work.

    `work` gives the cycles of all the tasks, and their number, for so many cores.
    """
    budget = TUNING.most_work * min(work(each, 1)[0] for each in blocks) if target.cores > 2 else math.inf

    def rank(each: T) -> tuple[float, float]:
        cycles, tasks = work(each, target.cores)
        return max(cycles, budget), wall_cycles(cycles, tasks, target)

    return sorted(blocks, key=rank)


def copy_cycles(value: Expr, loops: Sequence[For], paces: Sequence[float], lanes: int) -> float:
    """For each element of a layout kernel whose output follows `loops`, and whose input moves at `paces` along them."""

    def lanes_for_each(loop: For) -> float:
        length = max(hint(loop.length), 1)
        return rounded_up(length, lanes) / length

    if not loops:
        return TUNING.multiply_latency
    along = [loop for loop, step in zip(loops, paces, strict=True) if 1 <= step <= TUNING.longest_tile_step]
    if paces[-1] <= TUNING.longest_tile_step:
        move = TUNING.copied_vector + paces[-1] * TUNING.load
    elif along:
        move = TUNING.transposed_vector * min(map(lanes_for_each, along))
    else:  # A gather.
        move = 2 * lanes
    vector = lanes_for_each(loops[-1]) * (move + _cost(value) * FLOAT_TILE.cycles)
    return vector / lanes + TUNING.copied_row / max(hint(loops[-1].length), 1)


_cost = functools.lru_cache(256)(cost)


def fill_cycles(value: Expr, slow: Blocks, fast: Blocks, lanes: int, word: Sequence[Axis] = ()) -> float:
    """For each word. One that is not simply copied is put together term by term."""
    index, packed = load.index if (load := main_load(value)) else 0, points(word)
    paces = _paces(index, slow, fast)
    if word and pace(index, word[-1]) == 1 and paces[-1:] == [packed]:
        paces, packed = [step / packed for step in paces], packed if _cost(value) else 1
    return packed * copy_cycles(value, [*slow.loops, *fast.loops], paces, lanes)


def _paces(index: Ix, *blocks: Blocks) -> list[float]:
    return [pace(index, axis) for each in blocks for axis in each.axes[len(each.axes) - len(each.loops) :]]


class _Search:
    def __init__(
        self, products: Products, terms: Sequence[Term], target: CpuTarget, like: Sequence[Slabs] | None
    ) -> None:
        self.products, self.target = products, target
        self.batch = max(points(products.batch), 1)
        self.blocks = functools.cache(Blocks)
        self.readings, self.arithmetic = functools.cache(self._readings), functools.cache(self._arithmetic)
        self.output = large(accesses(products.stores)[: len(products.stores)])[0]
        self.panels = (1,) if any(term.is_grouped for term in terms) else (1, 0)
        self.depths = [list(self._depths(term)) for term in terms]
        if like:
            self.depths = [[x for x in options if x[:2] == slabs[:2]] for options, slabs in zip(self.depths, like)]

    def _depths(self, term: Term) -> Iterator[tuple[int, int, Term, Blocks]]:
        near = near_depth(self.target.registers // 8, self.target)
        alone = [[TUNING.deepest_slab], [near], [TUNING.deepest_slab // 2]]
        for ordered, order in {term.in_order_of(side): side for side in (1, 0)}.items():
            run = min(hint(ordered.over[-1].extent), TUNING.deepest_slab)  # One axis alone may let both lie in place.
            limits = [TUNING.deepest_slab, max(run, 2)]
            if near >= TUNING.least_near_slab:
                limits.append(near)
            least = hint(ordered.over[-1].extent) if term.is_grouped else 0  # A slab has whole groups.
            for most in dict.fromkeys(
                even_size(ordered.over, max(n, least), 16) for n in chosen("slab", limits, alone)
            ):
                yield order, most, ordered, self.blocks(ordered.over, most)

    def _sizes(self, axes: tuple[Axis, ...], sizes: Sequence[int], unit: int) -> dict[int, Blocks]:
        """Where the size is symbolic, a block must suit larger ones than the traced too."""
        least = 0 if not axes or isinstance(axes[-1].extent, int) else 4 * unit
        found = {most: self.blocks(axes, most) for most in (even_size(axes, n, unit) for n in sizes if n >= least)}
        return dict({(x.size, x.number): (most, x) for most, x in reversed(found.items())}.values())

    def rivals(self) -> list[tuple[float, Tiling]]:
        """After the best estimate, the best with each other height, width and order."""
        best: dict[object, tuple[float, Tiling]] = {}
        for found in sorted(self.tilings(_RIVAL_CYCLES), key=lambda found: found[0]):
            for field in ("rows", "columns", "rows_outside"):
                best.setdefault((found[1].panel, field, getattr(found[1], field)), found)
        return list(dict.fromkeys(best.values()))[1 : 1 + _RIVALS]

    def tilings(self, slack: float = 1) -> Iterator[tuple[float, Tiling]]:
        """The most promising come first, and none whose tiles alone would take `slack` times an earlier one's time."""
        least = math.inf
        for bound, panel, (height, rows), (width, columns) in sorted(self._blockings(), key=lambda found: found[0]):
            if bound >= slack * least:
                return
            tasks, finish = self.batch * rows.number * columns.number, self._finish(rows, columns)
            for rows_outside in (True, False):
                exchange = self._exchange(rows, columns) if not rows_outside or rows.number == 1 else 0
                best = [self._term(n, panel, rows, columns, rows_outside) for n in range(len(self.depths))]
                cycles = wall_cycles(finish + exchange + sum(cycles for cycles, _ in best), tasks, self.target)
                least = min(least, cycles)
                yield cycles, Tiling(panel, height, width, rows_outside, tuple(slabs for _, slabs in best))

    def _blockings(self) -> Iterator[tuple[float, int, tuple[int, Blocks], tuple[int, Blocks]]]:
        """Each with a lower bound of its cycles: the tiles, a plain epilogue, and one reading of each operand."""
        sides, lanes = self.products.sides, self.target.lanes
        for panel in self.panels:
            inner = hint(sides[panel][-1].extent) if len(sides[panel]) > 1 else lanes  # Packed weights have panels.
            heights = self._sizes(sides[1 - panel], _ROWS, 12)
            widths = self._sizes(
                sides[panel], [*(n * lanes for n in _VECTORS), min(inner, _VECTORS[-1] * lanes)], lanes
            )
            for (height, rows), (width, columns) in itertools.product(heights.items(), widths.items()):
                cycles = sum(
                    min(self.arithmetic(rows, columns, d.size, x.tile) * d.total / d.size for *_, x, d in options)
                    for options in self.depths
                )
                cycles += rows.total * columns.total * TUNING.copied_vector / lanes
                cycles += _FAR_WORD * (rows.total + columns.total) * sum(x[0][-1].total for x in self.depths)
                bound = wall_cycles(self.batch * cycles, self.batch * rows.number * columns.number, self.target)
                yield bound, panel, (height, rows), (width, columns)

    def _exchange(self, rows: Blocks, columns: Blocks) -> float:
        """Threads that share out the columns write parts of rows, which the next kernel then gathers from them all."""
        if self.batch > 1 or columns.number == 1 or self.target.cores == 1:
            return 0
        return rows.total * columns.total * self.output.buffer.dtype.itemsize * TUNING.exchanged_byte

    def _finish(self, rows: Blocks, columns: Blocks) -> float:
        """The epilogue, which transposes unless the output runs along the columns."""
        order = dict(zip([*rows.loops, *columns.loops], _paces(self.output.index, rows, columns), strict=True))
        loops = sorted(order, key=lambda loop: -order[loop])
        paces = [pace(columns.position, loop.axis) or 1024 for loop in loops]
        each = copy_cycles(Load(self.output.buffer, 0), loops, paces, self.target.lanes)
        sums = WORD_BYTES * rows.size * columns.size * len(self.depths)
        spills = (sums > self.target.l1_bytes / 2) + (sums > self.target.l2_bytes / 8)
        return self.batch * rows.total * columns.total * (each + spills * _FAR_WORD)

    def _term(self, n: int, panel: int, rows: Blocks, columns: Blocks, rows_outside: bool) -> tuple[float, Slabs]:
        options = []
        for order, most, term, depth in self.depths[n]:
            arithmetic = self.batch * self.arithmetic(rows, columns, depth.size, term.tile) * depth.total / depth.size
            if depth.size < min(depth.total, TUNING.deepest_slab // 2) and not fits_l2(
                rows.size * depth.total, self.target
            ):
                arithmetic *= 1 + TUNING.strided_panel  # Short pieces of far rows defeat the hardware's prefetcher.
            for_rows, broadcast = self._operand(term, 1 - panel, False, rows, columns, depth, rows_outside, arithmetic)
            for_columns, vectors = self._operand(term, panel, True, columns, rows, depth, not rows_outside, arithmetic)
            options.append((arithmetic + for_rows + for_columns, Slabs(order, most, broadcast, vectors)))
        return min(options, key=lambda option: option[0])

    def _arithmetic(self, rows: Blocks, columns: Blocks, depth: int, tile: Tile) -> float:
        """The cycles of all tiles for one slab."""
        lanes = self.target.lanes
        shape = ranked_shapes(rows.size, ceil_div(columns.size, lanes), depth, self.target, tile)[0][1]
        blocks = itertools.product(rows.sizes, columns.sizes)
        cycles = sum(
            m * n * shape.cycles(height, ceil_div(width, lanes), depth, tile) for (height, m), (width, n) in blocks
        )
        in_l1 = shape.rows < rows.size and depth <= near_depth(shape.vectors, self.target)
        return cycles * (1 if in_l1 else 1 + TUNING.far_panel)

    def _operand(
        self,
        term: Term,
        n: int,
        is_panel: bool,
        side: Blocks,
        other: Blocks,
        depth: Blocks,
        outside: bool,
        tiles: float,
    ) -> tuple[float, Reading]:
        """The cycles to bring factor `n` to the tiles, which take `tiles` cycles by themselves."""
        cores, words = self.target.cores, self.batch * side.total * depth.total
        fills = fetches = float(other.number)
        if outside and fits_l2(side.size * depth.total, self.target):
            fills = fetches = min(1 + (cores - 1) / (self.batch * side.number), other.number)
        elif fits_l2((side.total + other.size) * depth.total, self.target):
            fetches = min(cores, other.number)
        traffic = words * fetches * _FAR_WORD
        options = self.readings(term.factors[n], term.word_of(n), side, depth, is_panel).items()
        copy = (
            WORD_BYTES * side.size * (depth.total if outside else depth.size)
        )  # Its source passes through L2 as well.
        spill = 2 * _FAR_WORD * ((copy > self.target.l1_bytes) + 3 * (copy > self.target.l2_bytes / 4))
        cycles, reading = min(
            (
                (each * tiles if how is Reading.IN_PLACE else (each + spill) * words * fills, how)
                for how, each in options
            ),
            key=lambda option: option[0],
        )
        return cycles + traffic, reading

    def _readings(
        self, value: Expr, word: tuple[Axis, ...], side: Blocks, depth: Blocks, is_panel: bool
    ) -> dict[Reading, float]:
        """For a copy, the cycles for each word; in place, the share by which tiles are slower."""
        lanes = self.target.lanes
        found = {} if is_panel else {Reading.ALONG_DEPTH: fill_cycles(value, side, depth, lanes, word)}
        if is_panel or side.size <= TUNING.near_step:
            found[Reading.ALONG_SIDE] = fill_cycles(value, depth, side, lanes, word)
        if lies_in_place(placed := within(value, side, depth), side, depth, word, lanes if is_panel else 0):
            assert isinstance(placed, Load)
            step = abs(hint(word_stride(depth, placed) or 0))
            has_gaps = step > (side.size if is_panel else TUNING.near_step)
            in_place = {Reading.IN_PLACE: (TUNING.strided_panel if is_panel else TUNING.strided_rows) * has_gaps}
            found = chosen("panel's reading" if is_panel else "rows' reading", in_place | found, [in_place, found])
        return found
