"""A recurrent layer. Directions and rows never meet, so a thread takes some through all the steps and waits for nobody.

for each direction and block of rows: { state = initial
    for each step:  sums = state x weights;  state = gates(given[step], sums, state);  out[step] = state }

Every other step takes the panels in reverse. It then starts on those that are still in the cache, if not all fit.
"""

from typing import NamedTuple

import torch

from torch_backend._ir.expr import Expr, Load
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import For, Statement, block, loop_over, nested, when
from torch_backend._ir.recurrence import Recurrence
from torch_backend._ops.recurrent import GATES
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, even_size, rounded_up, whole, within
from torch_backend._schedule.cpu.products.register_tile import Slab, tiles
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.layout import only_axes, points
from torch_backend._symbolic.node import substitute
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

_MOST_ROWS = 48  # In a block. More would crowd the weights out of the cache with their sums.


class RecurrentBlock(NamedTuple):
    rows: int


def recurrent(kernel: Kernel, target: CpuTarget) -> Plan:
    (store,) = kernel.stores
    assert isinstance(store.value, Recurrence)
    _, row, direction, _ = store.value.place
    row_axes, directions = only_axes([row]), only_axes([direction])
    share = ceil_div(points(row_axes), ceil_div(target.cores, points(directions)))
    numbers = RecurrentBlock(even_size(row_axes, min(share, _MOST_ROWS), 1))
    rows = Blocks(row_axes, numbers.rows)
    layer = _Layer(Task(target, [*directions, *rows.outer], []), store, rows)
    sweeps = [when(-direction, layer.sweep(backwards=False))]
    if directions:
        sweeps.append(when(direction - 1, layer.sweep(backwards=True)))
    reason = f"each direction takes {rows.size} rows at a time through all the steps"
    return layer.task.plan("recurrent", reason, numbers, *sweeps)


class _Layer:
    """The loops of one task. Its local buffers have a row for each of the block's."""

    def __init__(self, task: Task, store: Store, rows: Blocks) -> None:
        assert isinstance(store.value, Recurrence)
        self.task, self.store, self.rows, self.layer = task, store, rows, store.value
        self.state = self._rows_of("state", self.layer.over[0].extent)
        self.sums = self._rows_of("sums", self.layer.gate.extent)
        self.unprojected = self._rows_of("unprojected", self.layer.units) if self.layer.projection is not None else None

    def _rows_of(self, name: str, length: Ix) -> Load:
        """The start of a row, in a buffer with room for the rows by which a register tile may overhang the block."""
        pitch = self.task.pitch(length)
        buffer = self.task.new(name, (self.rows.longest + TUNING.most_tile_rows) * pitch, torch.float32)
        return Load(buffer, self.rows.position * pitch)

    def sweep(self, backwards: bool) -> Statement:
        layer, count = self.layer, Axis("step", 0, self.layer.steps)
        step, _, direction, element = layer.place
        moves = {step: layer.steps - 1 - count if backwards else count, direction: int(backwards)}
        moves = {axis: index for axis, index in moves.items() if isinstance(axis, Axis)}

        def here(value: Expr) -> Expr:
            return within(substitute(value, moves), self.rows)

        (term,), out = layer.over, here(self.store.place)
        assert isinstance(out, Load)
        start = self.task.compute(self._loops(term), _at(self.state, term), here(layer.left))
        steps = [self._multiply(self.state, here(layer.right), layer.gate.extent, layer.width, count)]
        steps.append(self._gates(here(layer.given), here(layer.bias)))
        if layer.projection is not None and self.unprojected is not None:
            steps.append(self._multiply(self.unprojected, here(layer.projection), layer.width, layer.units, count))
            hidden = Axis("hidden", 0, layer.width)
            steps.append(self.task.compute(self._loops(hidden), _at(self.state, hidden), _at(self.sums, hidden)))
        steps.append(self.task.compute(self._loops(*only_axes([element])), out, _at(self.state, element)))
        return block(start, nested([count], block(*steps)))

    def _loops(self, *axes: Axis) -> list[For]:
        return [*self.rows.loops, *(loop_over(axis, block()) for axis in axes)]

    def _multiply(self, vectors: Load, weight: Expr, outputs: Ix, inputs: int, count: Axis) -> Statement:
        layer, target, width = self.layer, self.task.target, self.layer.panel_width
        panels = rounded_up(outputs, width) // width
        turn, column, k = Axis("turn", 0, panels), Axis("column", 0, width), Axis("k", 0, inputs)

        def product(panel: Ix) -> Statement:
            gate = panel * width + column
            packed = substitute(weight, {layer.gate: gate, layer.over[0]: k})
            assert isinstance(packed, Load)
            slab = Slab(_at(self.sums, gate), _at(vectors, k), packed, self.rows, whole([column]), whole([k]))
            return nested([turn], tiles(slab, 0, slab.best_shape(target), target))

        return block(when(-(count % 2), product(turn)), when(count % 2 - 1, product(panels - 1 - turn)))

    def _gates(self, given: Expr, bias: Expr) -> Statement:
        layer, unit = self.layer, Axis("unit", 0, self.layer.units)
        gates = [n * layer.units + unit for n in range(GATES[layer.cell])]
        inputs = [substitute(given, {layer.gate: gate}) for gate in gates]
        sums = [_at(self.sums, gate) + substitute(bias, {layer.gate: gate}) for gate in gates]
        kept = _at(self.state, layer.over[0].extent - layer.units + unit)
        output, new = layer.advanced(inputs, sums, kept)
        values = {kept: new, _at(self.state if self.unprojected is None else self.unprojected, unit): output}
        stores = [Store(place.buffer, place.index, value, None) for place, value in values.items()]
        return self.task.scheduled(self._loops(unit), stores)


def _at(row: Load, column: Ix) -> Load:
    return Load(row.buffer, row.index + column)
