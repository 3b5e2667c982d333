"""The driver of every product: what a thread does for one block of the result.

    hold what the next blocks need too;  stage the operands;  multiply;  finish with the epilogue

Filling a local buffer is a layout kernel like any other, and so is the epilogue.
"""

from collections.abc import Mapping, Sequence

import torch

from torch_backend._ir.expr import Buffer, Expr, Load, const
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Space, Statement, allocated, assign, band, block, loop_over, nested, stores_in
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._schedule.accesses import SHORT, pace
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.pointwise import pointwise
from torch_backend._schedule.cpu.products.blocks import Blocks, rounded_up, within
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.order_axes import by_stride
from torch_backend._schedule.primitives.restructure import merge
from torch_backend._schedule.primitives.stage import local_copy, refilled
from torch_backend._symbolic.index import Axis, Div, Extent, Ix, hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import find, replace
from torch_backend._target import LINE_BYTES, CpuTarget


class Task:
    """Threads share the loops `outer`. What a task holds is filled again only when one of `held_for` moves."""

    def __init__(self, target: CpuTarget, outer: Sequence[Axis], held_for: Sequence[Axis]) -> None:
        self.target, self._outer, self._held_for = target, outer, held_for
        self._buffers: list[Buffer] = []
        self._held: dict[object, Load] = {}
        self._fills: list[Statement] = []

    def new(self, name: str, length: Extent, dtype: torch.dtype = torch.float32) -> Buffer:
        self._buffers.append(Buffer(f"{name}{len(self._buffers)}", dtype, length))
        return self._buffers[-1]

    def pitch(self, words: Extent) -> Extent:
        """For rows of whole vectors."""
        padded = rounded_up(words, self.target.lanes)
        shares_cache_sets = isinstance(padded, int) and padded % TUNING.aliasing_pitch == 0
        return padded + LINE_BYTES // WORD_BYTES if shares_cache_sets else padded

    def sums(self, name: str, rows: Blocks, columns: Blocks, dtype: torch.dtype = torch.float32) -> Load:
        """A block of sums, with room for the rows by which a register tile may overhang it."""
        pitch = self.pitch(columns.longest)
        buffer = self.new(name, (rows.longest + TUNING.most_tile_rows) * pitch, dtype)
        return Load(buffer, rows.position * pitch + columns.position)

    def stage(
        self, name: str, value: Expr, slow: Blocks, fast: Blocks, word: Sequence[Axis] = (), pads: bool = False
    ) -> tuple[Load, Statement]:
        """Where `value` will be, and the loops that put it there.

        The terms of one `word` lie together. With `pads`, zeros fill each row's last vector.
        """
        row, packed = [*fast.loops, *(loop_over(axis, block()) for axis in word)], points(word)
        pitch = self.pitch(fast.longest) * packed
        copy = local_copy(value, f"{name}{len(self._buffers)}", slow.loops, row, pitch)
        self._buffers.append(copy.buffer)
        nest = _with_whole_words(nested([*slow.loops, *row], assign([copy])), len(word))
        (store,) = stores_in(nest)
        fill = self.compute(band(nest)[0], store.place, store.value)
        zeros = self.padding(copy.buffer, slow.loops, slow.position * pitch, fast, packed) if pads else block()
        return copy.place, block(zeros, fill)

    def hold(
        self, name: str, value: Expr, slow: Blocks, fast: Blocks, word: Sequence[Axis] = (), pads: bool = False
    ) -> Load:
        """As `stage`, for a copy that later tasks use too. Products that share an operand share it."""
        if (key := (value, slow.axes, fast.axes)) not in self._held:
            self._held[key], fill = self.stage(name, value, slow, fast, word, pads)
            self.keep(fill)
        return self._held[key]

    def keep(self, fill: Statement) -> None:
        """Run `fill` with what is held."""
        self._fills.append(fill)

    def compute(self, loops: Sequence[For], place: Load, value: Expr) -> Statement:
        """A value that one register tile cannot transpose is first computed as its inputs lie."""
        if (along := _crossing(loops, value)) is None:
            return self.scheduled(loops, [Store(place.buffer, place.index, value, None)])
        across = loops[-1]
        plane = local_copy(value, f"plane{len(self._buffers)}", [across], [along], self.pitch(along.longest))
        self._buffers.append(plane.buffer)
        turned = Store(place.buffer, place.index, plane.place, None)
        both = block(self.scheduled([across, along], [plane]), self.scheduled([along, across], [turned]))
        return nested([loop for loop in loops[:-1] if loop is not along], both)

    def scheduled(self, loops: Sequence[For], stores: Sequence[Store]) -> Statement:
        return pointwise(nested(loops, assign(stores)), self.target, threaded=False).nest

    def padding(self, buffer: Buffer, loops: Sequence[For], start: Ix, row: Blocks, packed: int = 1) -> Statement:
        """Zeros in the last vector of each row. Idle lanes would otherwise hold anything, and subnormals are slow."""
        lanes = self.target.lanes
        if row.fills(lanes) or not buffer.dtype.is_floating_point:
            return block()
        lane = Axis("lane", 0, lanes * packed)
        last = start + (rounded_up(row.count, lanes) - lanes) * packed
        zero = Store(buffer, last + lane, const(0, buffer.dtype), None)
        return vectorize_rows(nested([*loops, lane], assign([zero])), self.target)

    def epilogue(self, stores: Sequence[Store], results: Mapping[Expr, Expr], *blocks: Blocks) -> Statement:
        """The kernel's `stores` over the `blocks`, with `results` in the place of its products."""
        placed = {within(product, *blocks): result for product, result in results.items()}
        finished = [replace(within(store, *blocks), placed) for store in stores]
        loops = {loop.axis: loop for each in blocks for loop in each.loops}
        return self.scheduled([loops[axis] for axis in by_stride(list(loops), finished)], finished)

    def plan(self, tactic: str, reason: str, numbers: object, *steps: Statement) -> Plan:
        start, fills = block(), block(*self._fills)
        if self._fills and len(self._held_for) < len(self._outer):
            memo = self.new("held", 1, torch.int64)
            start, fills = assign([Store(memo, 0, const(0, memo.dtype), None)]), refilled(fills, self._held_for, memo)
        nest = allocated(self._buffers, Space.SCRATCH, block(start, nested(self._outer, block(fills, *steps))))
        return Plan(tactic, reason, numbers, nest, self._outer)


def _with_whole_words(nest: Statement, word_axes: int) -> Statement:
    """Join the loops over a word with the one around them, where the source has the terms side by side too."""
    for _ in range(word_axes):
        axes = [loop.axis for loop in band(nest)[0]]
        joined = merge(nest, *axes[-2:])[0] if len(axes) > 1 else nest
        if len(find(Div, joined)) > len(find(Div, nest)):
            break
        nest = joined
    return nest


def _crossing(loops: Sequence[For], value: Expr) -> For | None:
    """The outer loop that all inputs run along, if they are several, or are enlarged on the way."""
    loads = [load for load in find(Load, value) if loops and pace(load.index, loops[-1].axis)]
    for loop in loops[:-1] if loops and hint(loops[-1].longest) > SHORT else ():
        paces = [(step, pace(x.index, loops[-1].axis)) for x in loads if (step := pace(x.index, loop.axis))]
        if hint(loop.longest) > SHORT and paces and all(step <= SHORT < across for step, across in paces):
            return loop if len(paces) > 1 or paces[0][0] < 1 else None
    return None
