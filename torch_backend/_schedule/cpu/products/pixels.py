"""What the tactics for a `Window` share. They stage each pixel once, rather than once for each tap.

for each block of outputs: { stage the pixels under it, channels last;  a microkernel gives its sums;  the epilogue }
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._ir.expr import Expr, Load, const
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import For, Statement, assign, block, loop_over, nested
from torch_backend._ir.products import Window, products_in
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, within
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._symbolic.index import Axis, Extent, Ix, dot, hint, product
from torch_backend._symbolic.layout import only_axes
from torch_backend._symbolic.node import substitute

RIVAL_BLOCKS = 7  # That are worth timing, in the order of their estimates.


class OutputBlock(NamedTuple):
    rows: int
    columns: int
    channels: int


class Pixels:
    """Those that a block of outputs reads. `steps` has the elements from one to the next along each dimension."""

    def __init__(self, window: Window, sides: Sequence[Blocks], channels: Blocks, pitch: Extent, task: Task) -> None:
        self.window, self.sides, self.channels, self._task = window, sides, channels, task
        self.loops: list[For] = []
        places, reads = {}, []
        for dim, side in enumerate(sides):
            tap, stride, dilation = window.taps[dim], window.strides[dim], window.dilations[dim]
            reach = (tap.extent - 1) * dilation + 1 if tap != 0 else 1
            own = Axis(f"pixel{dim}", 0, (side.longest - 1) * stride + reach)
            self.loops.append(loop_over(own, block()).between(0, (side.count - 1) * stride + reach))
            places[window.pixels[dim]] = corner(within(window.positions[dim], side), side) * stride + own
            reads.append(side.position * stride + tap * dilation)
        lengths = [loop.axis.extent for loop in self.loops]
        self.steps = [product(lengths[dim + 1 :]) * pitch for dim in range(len(sides))]
        spare = TUNING.depthwise_run * window.strides[-1] * pitch  # A last run may overhang.
        self.buffer = task.new("pixels", lengths[0] * self.steps[0] + spare)
        self.under_tap = Load(self.buffer, dot(reads, self.steps) + channels.position)
        self.start = dot([loop.axis for loop in self.loops], self.steps)
        self.value = within(substitute(window.left, places), channels)

    def fill(self, pads: bool = True) -> Statement:
        """With `pads`, zeros fill each pixel's last vector."""
        place, task = Load(self.buffer, self.start + self.channels.position), self._task
        zeros = task.padding(self.buffer, self.loops, self.start, self.channels) if pads else block()
        return block(zeros, task.compute([*self.loops, *self.channels.loops], place, self.value))

    def meaning(self, sums: Load, term: Expr, over: Sequence[Axis], outputs: Blocks) -> Statement:
        loops = [loop for blocks in (*self.sides, outputs) for loop in blocks.loops]
        zero = assign([Store(sums.buffer, sums.index, const(0, sums.dtype), None)])
        update = assign([Store(sums.buffer, sums.index, term, "add")])
        return block(nested(loops, zero), nested([*loops, *over], update))


def sides_of(window: Window, numbers: OutputBlock) -> list[Blocks]:
    """A block lies in one plane of a volume."""
    sizes = [*[1] * (len(window.positions) - 2), numbers.rows, numbers.columns]
    return [Blocks(only_axes([position]), most) for position, most in zip(window.positions, sizes, strict=True)]


def window_of(stores: Sequence[Store]) -> Window:
    (window,) = products_in(*stores)
    assert isinstance(window, Window)
    return window


def in_panels(kernel: Kernel) -> tuple[list[Axis], tuple[Axis, ...], tuple[Store, ...]]:
    """The batch axes; the output channel, split into any groups, panels, and a place in one; and the new stores."""
    window = window_of(kernel.stores)
    channel = [axis for axis in kernel.outer if axis in window.right.axes]
    batch = [axis for axis in kernel.outer if axis not in (*channel, *window.positions)]
    return batch, *split_axes(channel, kernel.stores)


def extent_of(index: Ix) -> int:
    return max(hint(index.extent), 1) if isinstance(index, Axis) else 1
