"""A product's local buffers. Filling one is a layout kernel like any other, and so is the epilogue that reads them."""

from collections.abc import Mapping, Sequence

import torch

from torch_backend._ir.expr import Buffer, Expr, Load, const, iota
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, If, Space, Statement, allocated, assign, block, nested
from torch_backend._schedule.accesses import SHORT, pace
from torch_backend._schedule.cpu.pointwise import pointwise
from torch_backend._schedule.cpu.products.blocks import Blocks, rounded_up
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.order_axes import by_stride
from torch_backend._symbolic.index import Axis, Extent, Ix, Lookup, hint, pick, product
from torch_backend._symbolic.layout import flatten
from torch_backend._symbolic.node import find, replace
from torch_backend._target import LINE_BYTES, CpuTarget

_ALIASING = 256  # Elements. Rows that are a multiple of this apart fall in few sets of the first cache.


class Scratch:
    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.buffers: list[Buffer] = []
        self.memos: list[Buffer] = []

    def new(self, name: str, length: Extent, dtype: torch.dtype = torch.float32) -> Buffer:
        self.buffers.append(Buffer(f"{name}{len(self.buffers)}", dtype, length))
        return self.buffers[-1]

    def pitch(self, length: Extent) -> Extent:
        """For rows of whole vectors."""
        padded = rounded_up(length, self.target.lanes)
        return padded + LINE_BYTES // 4 * (isinstance(padded, int) and padded % _ALIASING == 0)

    def compute(self, loops: Sequence[For], place: Load, value: Expr) -> Statement:
        """A value that one register tile cannot transpose is first computed as its inputs lie."""
        if (along := _crossing(loops, value)) is None:
            return self.scheduled(loops, [Store(place.buffer, place.index, value, None)])
        across, pitch = loops[-1], self.pitch(along.longest)
        plane = Load(self.new("plane", across.longest * pitch), across.axis * pitch + along.axis)
        steps = (([across, along], plane, value), ([along, across], place, plane))
        both = (self.scheduled(order, [Store(to.buffer, to.index, x, None)]) for order, to, x in steps)
        return nested([loop for loop in loops[:-1] if loop is not along], block(*both))

    def scheduled(self, loops: Sequence[For], stores: Sequence[Store]) -> Statement:
        return pointwise(nested(loops, assign(stores)), self.target, threaded=False).nest

    def stage(self, name: str, value: Expr, slow: Blocks, fast: Blocks, pads: bool = False) -> tuple[Load, Statement]:
        """Where `value` will be, and the loops that put it there. With `pads`, zeros fill each row's last vector."""
        pitch = self.pitch(fast.longest)
        place = Load(self.new(name, slow.longest * pitch), slow.position * pitch + fast.position)
        fill = self.compute([*slow.loops, *fast.loops], place, value)
        return place, block(self.padding(place.buffer, slow.loops, slow.position * pitch, fast), fill) if pads else fill

    def padding(self, buffer: Buffer, loops: Sequence[For], start: Ix, row: Blocks) -> Statement:
        """Zeros in the last vector of each row. Idle lanes would otherwise hold anything, and subnormals are slow."""
        lanes = self.target.lanes
        if row.fills(lanes):
            return block()
        lane = Axis("lane", 0, lanes)
        zero = Store(buffer, start + rounded_up(row.count, lanes) - lanes + lane, const(0, buffer.dtype), None)
        return vectorize_rows(nested([*loops, lane], assign([zero])), self.target)

    def held(self, fill: Statement, axes: Sequence[Axis]) -> Statement:
        """`fill`, unless this thread's last one was for the same indices of `axes`."""
        self.memos.append(memo := self.new("held", 1, torch.int64))
        extents = [axis.extent for axis in axes]
        now = flatten(axes, extents) + 1
        gap = now - Lookup(Load(memo, 0), product(extents) + 1, False)
        return If(pick(gap, gap, -gap) - 1, block(fill, assign([Store(memo, 0, iota(now), None)])), block())

    def epilogue(self, stores: Sequence[Store], results: Mapping[Expr, Expr], loops: Sequence[For]) -> Statement:
        finished, by_axis = [replace(store, results) for store in stores], {loop.axis: loop for loop in loops}
        return self.scheduled([by_axis[axis] for axis in by_stride(list(by_axis), finished)], finished)

    def around(self, axes: Sequence[Axis], body: Statement) -> Statement:
        starts = assign([Store(memo, 0, const(0, torch.int64), None) for memo in self.memos])
        return allocated(self.buffers, Space.SCRATCH, block(starts, nested(axes, body)))


def _crossing(loops: Sequence[For], value: Expr) -> For | None:
    """The outer loop that all inputs run along, if they are several, or are enlarged on the way."""
    loads = [load for load in find(Load, value) if loops and pace(load.index, loops[-1].axis)]
    for loop in loops[:-1] if loops and hint(loops[-1].longest) > SHORT else ():
        paces = [(step, pace(x.index, loops[-1].axis)) for x in loads if (step := pace(x.index, loop.axis))]
        if hint(loop.longest) > SHORT and paces and all(step <= SHORT < across for step, across in paces):
            return loop if len(paces) > 1 or paces[0][0] < 1 else None
    return None
