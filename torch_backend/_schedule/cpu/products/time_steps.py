"""A recurrent layer. Directions and rows never meet, so a thread takes some through all the steps and waits for nobody.

for each direction and block of rows: { state = initial
    for each step:  sums = state x weights;  state = gates(given[step], sums, state);  out[step] = state }

If that would leave cores idle, they share the units too. Each step is then a round, which starts from the output:

for each step:  for each direction and block of units:  state = out[step - 1];  ...;  out[step] = state

Every other step takes the panels in reverse. It then starts on those that are still in the cache, if not all fit.
"""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from torch_backend._ir.expr import Expr, Load, const
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import For, Kind, Statement, block, loop_over, nested, when
from torch_backend._ir.recurrence import Recurrence
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._ops.recurrent import GATES
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, even_size, whole, within
from torch_backend._schedule.cpu.products.register_tile import OperandPrefetch, Slab, tiles
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.layout import indices_over, only_axes, points
from torch_backend._symbolic.node import substitute
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

T = TypeVar("T")
_MOST_ROWS = 48  # In a block. More would crowd the weights out of the cache with their sums.
_BUSY_ROWS = 6  # From which a block's arithmetic takes longer than reading the weights does.
_LEAST_SHARED_WEIGHTS = 1 << 15  # In a block of units. Fewer do not repay a meeting of the threads at each step.


class RecurrentBlock(NamedTuple):
    rows: int
    units: int


def through_time(kernel: Kernel, target: CpuTarget) -> Plan:
    (store,) = kernel.stores
    assert isinstance(store.value, Recurrence)
    numbers, direction = _numbers(store.value, target), store.value.place[2]
    loops = _Loops(store.value, store.place, numbers, target)
    sweep = loops.one_round if loops.shares_units else loops.all_steps
    sweeps = when(-direction, sweep(backwards=False)), when(direction - 1, sweep(backwards=True))
    reason = f"each task takes {loops.rows.size} rows and {numbers.units} units of one direction through the steps"
    plan = loops.task.plan("recurrent", reason, numbers, *sweeps)
    if not loops.shares_units:
        return plan
    return replace(plan, nest=For(loops.count, 0, loops.count.stop, loops.count.extent, Kind.ROUND, 1, plan.nest))


def _numbers(layer: Recurrence, target: CpuTarget) -> RecurrentBlock:
    row_axes, directions = only_axes(layer.place[1:2]), only_axes(layer.place[2:3])
    rows, cores = max(points(row_axes), 1), ceil_div(target.cores, points(directions))
    parts = 1
    if layer.projection is None and layer.units % layer.panel_width == 0:
        panels, weights = layer.units // layer.panel_width, GATES[layer.cell] * layer.units * layer.width
        most = min(cores // ceil_div(rows, 2 * _BUSY_ROWS), weights // _LEAST_SHARED_WEIGHTS)
        parts = max((n for n in range(1, most + 1) if panels % n == 0), default=1)
    share = ceil_div(rows, ceil_div(cores, parts))
    return RecurrentBlock(even_size(row_axes, min(share, _MOST_ROWS), 1), layer.units // parts)


class _Loops:
    """Those of one task. `count` numbers the steps in the order in which they are taken."""

    def __init__(self, layer: Recurrence, out: Load, numbers: RecurrentBlock, target: CpuTarget) -> None:
        self.layer, self.out, self.units = layer, out, numbers.units
        self.rows, self.count = Blocks(only_axes(layer.place[1:2]), numbers.rows), Axis("step", 0, layer.steps)
        (part,) = indices_over([layer.units // numbers.units], "part")
        self.shares_units, self.first_unit = numbers.units < layer.units, part * numbers.units
        self.task = Task(target, only_axes([layer.place[2], *self.rows.outer, part]), [])
        self.state = self._local("state", layer.over[0].extent)
        self.sums = self._local("sums", layer.gate.extent)
        self.outputs = self.state if layer.projection is None else self._local("unprojected", layer.units)

    def _local(self, name: str, length: Ix) -> Load:
        """The start of a row, in a buffer with room for the rows by which a register tile may overhang the block."""
        pitch = self.task.pitch(length)
        buffer = self.task.new(name, (self.rows.longest + TUNING.most_tile_rows) * pitch, torch.float32)
        return Load(buffer, self.rows.position * pitch)

    def all_steps(self, backwards: bool) -> Statement:
        return block(self._start(backwards), nested([self.count], self._step(backwards)), self._save_memory(backwards))

    def one_round(self, backwards: bool) -> Statement:
        hidden, unit = Axis("hidden", 0, self.layer.width), Axis("unit", 0, self.units)
        resume = [self._copy(hidden, _at(self.state, hidden), self._output(backwards, self.count - 1, hidden))]
        if self.layer.has_memory:
            resume.append(self._copy(unit, self._kept(unit), self._memory(backwards, unit)))
        begin = when(-self.count, self._start(backwards)), when(self.count - 1, block(*resume))
        return block(*begin, self._step(backwards), self._save_memory(backwards))

    def _placed(self, value: T, backwards: bool, step: Ix, element: Ix = 0) -> T:
        axes = self.layer.place[0], *self.layer.place[2:]
        moves = {axis: index for axis, index in zip(axes, (step, int(backwards), element)) if isinstance(axis, Axis)}
        return within(substitute(value, moves), self.rows)

    def _position(self, backwards: bool, count: Ix) -> Ix:
        """A step's place in the output."""
        return int(self.layer.has_memory) + (self.layer.steps - 1 - count if backwards else count)

    def _output(self, backwards: bool, count: Ix, element: Ix) -> Load:
        return self._placed(self.out, backwards, self._position(backwards, count), element)

    def _memory(self, backwards: bool, unit: Axis) -> Load:
        return self._placed(self.out, backwards, 0, self.first_unit + unit)

    def _kept(self, unit: Axis) -> Load:
        """What a unit reads of its own past: an LSTM's memory, and otherwise its output."""
        return _at(self.state, self.layer.over[0].extent - self.layer.units + self.first_unit + unit)

    def _copy(self, axis: Axis, place: Load, value: Expr) -> Statement:
        return self.task.compute([*self.rows.loops, loop_over(axis, block())], place, value)

    def _start(self, backwards: bool) -> Statement:
        (term,) = self.layer.over
        return self._copy(term, _at(self.state, term), self._placed(self.layer.left, backwards, 0))

    def _save_memory(self, backwards: bool) -> Statement:
        unit = Axis("unit", 0, self.units)
        return self._copy(unit, self._memory(backwards, unit), self._kept(unit)) if self.layer.has_memory else block()

    def _step(self, backwards: bool) -> Statement:
        layer = self.layer
        weight, given, bias, projection = (
            self._placed(x, backwards, self._position(backwards, self.count))
            for x in (layer.right, layer.given, layer.bias, layer.projection)
        )
        assert weight is not None and given is not None and bias is not None
        gates = GATES[layer.cell] * self.units
        steps = [self._multiply(self.state, layer.width, weight, gates, given), self._gates(given, bias)]
        own = Axis("hidden", 0, min(self.units, layer.width))
        if projection is not None:
            rest, zero = Axis("rest", 0, layer.units - layer.width), const(0, torch.float32)
            steps.append(self._multiply(self.outputs, layer.units, projection, layer.width))
            steps.append(self._copy(own, _at(self.state, own), _at(self.sums, own)))
            steps.append(self._copy(rest, self._output(backwards, self.count, layer.width + rest), zero))
        element = self.first_unit + own
        return block(*steps, self._copy(own, self._output(backwards, self.count, element), _at(self.state, element)))

    def _multiply(self, vectors: Load, inputs: int, weight: Expr, outputs: int, later: Expr | None = None) -> Statement:
        """The sums of the task's `outputs`, a panel at a time. Meanwhile what is needed `later` is prefetched."""
        layer, target, width = self.layer, self.task.target, self.layer.panel_width
        panels, per_gate = ceil_div(outputs, width), self.units // width
        turn, column, k = Axis("turn", 0, panels), Axis("column", 0, width), Axis("k", 0, inputs)

        def product(panel: Ix, onwards: int) -> Statement:
            gate = panel * width + column
            if self.shares_units:
                gate = panel // per_gate * layer.units + self.first_unit + panel % per_gate * width + column
            packed, fetched = (substitute(x, {layer.gate: gate, layer.over[0]: k}) for x in (weight, later))
            assert isinstance(packed, Load)
            slab = Slab(_at(self.sums, gate), _at(vectors, k), packed, self.rows, whole([column]), whole([k]))
            following = _at(slab.first(packed), onwards * inputs * width)
            is_busy = self.rows.size > _BUSY_ROWS
            upcoming = OperandPrefetch(following, inputs * width * WORD_BYTES, 0) if is_busy else None
            epilogue = [fetched] if isinstance(fetched, Load) else []
            return nested([turn], tiles(slab, 0, slab.best_shape(target), target, upcoming, epilogue))

        is_odd = self.count % 2
        return block(when(-is_odd, product(turn, 1)), when(is_odd - 1, product(panels - 1 - turn, -1)))

    def _gates(self, given: Expr, bias: Expr) -> Statement:
        layer, unit = self.layer, Axis("unit", 0, self.units)
        gates = [n * layer.units + self.first_unit + unit for n in range(GATES[layer.cell])]
        inputs = [substitute(given, {layer.gate: gate}) for gate in gates]
        sums = [_at(self.sums, gate) + substitute(bias, {layer.gate: gate}) for gate in gates]
        output, kept = layer.advanced(inputs, sums, self._kept(unit))
        values = {self._kept(unit): kept, _at(self.outputs, self.first_unit + unit): output}
        stores = [Store(place.buffer, place.index, value, None) for place, value in values.items()]
        return self.task.scheduled([*self.rows.loops, loop_over(unit, block())], stores)


def _at(row: Load, column: Ix) -> Load:
    return Load(row.buffer, row.index + column)
