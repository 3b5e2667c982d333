"""Instruction selection for statements: vector loops, stores, accumulators and register tiles.

registers s;  s[0] = 0;  vector for r: s[0] += x[r]    =>    Total s;  RS_VECTORS(r, s.take(load(x + r, on), on))
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_backend._ir.expr import Apply, Buffer, Cases, Check, Expr, Load, Order, apply, const, identity
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.loops import (
    Allocate,
    Assign,
    For,
    If,
    Kind,
    Microkernel,
    Prefetch,
    Record,
    Space,
    Statement,
    block,
    loops_in,
    map_children,
    stores_in,
    updated,
)
from torch_backend._ir.machine import (
    ON,
    Accumulator,
    Address,
    Aggregate,
    Cast,
    Compute,
    Declare,
    FunctionCall,
    MethodCall,
    Operator,
    Template,
    VectorLoop,
    call,
    inline,
    method,
    template,
)
from torch_backend._ir.products import products_in
from torch_backend._schedule.accesses import cost, scattered_by, unconditional
from torch_backend._schedule.cpu.packed import packed_nodes
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._schedule.cpu.rows import neighbours
from torch_backend._schedule.cpu.select_values import VectorValues
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Div, Ix, Lookup, Pick, divide_exactly, hint, stride_along
from torch_backend._symbolic.node import Node, axes_of, find, substitute, walk
from torch_backend._symbolic.ranges import nonnegative
from torch_backend._target import LINE_BYTES, CpuTarget


def select_instructions(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    selection = _Selection(variant, target)
    code = selection.statement(variant.nest, VectorValues(variant.kernel.failures))
    if variant.streamed:
        code = block(code, _effect(inline("end_streaming")))
    declarations = (Declare(buffer, _needs_heap(buffer)) for buffer in selection.local_buffers)
    yield replace(variant, code=block(*declarations, code), headers=_headers(variant.kernel))


def _headers(kernel: Kernel) -> tuple[str, ...]:
    """No more than it needs, since reading a header can take longer than compiling the kernel."""
    first = "cpu/products.h" if products_in(kernel) else "cpu/kernel.h"
    return (first, "cpu/sort.h") if find(Order, kernel) else (first,)


def _needs_heap(buffer: Buffer) -> bool:
    return not isinstance(buffer.length, int) or buffer.length * buffer.dtype.itemsize > TUNING.most_stack_bytes


def _loop_kind(loop: For) -> Kind:
    """The C++ compiler can keep a block in registers if it sees that the loop takes at most so many steps."""
    if loop.kind in (Kind.CPU_THREAD, Kind.ROUND):
        return loop.kind
    if not isinstance(loop.longest, int):
        return Kind.SERIAL
    if loop.kind is Kind.UNROLLED:
        return loop.kind
    return Kind.SERIAL if loop.start == 0 else Kind.COUNTED


def _effect(instruction: Node) -> Statement:
    return Compute((), (instruction,), block())


def _after(values: tuple[Any, ...], code: Statement) -> Statement:
    return Compute(values, (), code) if values else code


class _Selection:
    """A streamed buffer is `ragged` if a run of its stores may start within a line, and so needs plain ones too."""

    def __init__(self, variant: CpuVariant, target: CpuTarget) -> None:
        self.lanes, self.streamed = target.lanes, variant.streamed
        self.ragged = self.streamed and self.streamed & {*_misaligned(variant.nest, None)}
        self.accumulators: dict[Buffer, Accumulator] = {}
        self.local_buffers: dict[Buffer, None] = {}
        self.tile_bits: dict[Expr, FunctionCall] = {}

    def statement(self, statement: Statement, values: VectorValues) -> Statement:
        with values.scope():
            match statement:
                case For(kind=Kind.VECTOR):
                    return (self._packed if statement.lanes > self.lanes else self._vector_loop)(statement, values)
                case For(axis, start, stop, longest, _, lanes, body):
                    start, stop = values.scalar(start), values.scalar(stop)
                    return For(axis, start, stop, longest, _loop_kind(statement), lanes, self.statement(body, values))
                case Allocate(space=Space.REGISTERS):
                    return (self._tile if values.loop else self._accumulator)(statement, values)
                case Allocate():
                    return self._local(statement, values)
                case Assign(stores):
                    values.note_neighbours(stores)
                    values.note_words(stores)
                    values.note_pairs(stores)
                    with values.sharing(stores) as first:
                        return _after(first, self._assign(stores, values))
                case Prefetch():
                    return self._prefetch(statement, values)
                case Microkernel():
                    return _effect(_routine_call(statement, values))
                case If(condition, then, otherwise):
                    return If(values.scalar(condition), self.statement(then, values), self.statement(otherwise, values))
            return map_children(statement, lambda child: self.statement(child, values))

    def _vector_loop(self, loop: For, values: VectorValues) -> Statement:
        """Its body is an assignment, or a register tile, all of whose loops are over the tile's rows."""
        stores, inner = stores_in(loop), loops_in(loop.body)
        moving = {loop.axis, *(each.axis for each in inner)}
        totals = [store for store in stores if store.combine and not store.accumulates]
        running = {node for s in totals for node in {*walk([updated(s)])} - {*walk(s.children)}}
        movable = (x for x in unconditional(stores) if isinstance(x, Apply | Load | Check | Lookup | Pick | Div))
        fixed = [x for x in movable if x.axes.isdisjoint(moving) and x not in running]
        with values.sharing(fixed) as first:
            hoisted = (*first, *(values.value(x) if isinstance(x, Expr) else values.scalar(x) for x in fixed))
        for check in (x for x in fixed if isinstance(x, Check)):  # It has held, so the loop need not test it again.
            values.known[check.ok] = values.value(const(True, torch.bool))
        lengths = [each.length for each in (loop, *inner) if axes_of(each.length, each.start).isdisjoint(moving)]
        macro, aligned = "RS_VECTORS", []
        if not inner and self._needs_aligning(loop, store := _store_groups(stores, loop.axis)[0][0]):
            macro, aligned = "RS_ALIGNED_VECTORS", [values.pointer(store.buffer, _first_index(loop, store))]
        elif not inner and _is_cheap_sum(loop, stores):
            macro = "RS_SUMMED_VECTORS"
        ends, unproven = (tuple(map(values.scalar, each)) for each in ((loop.start, loop.stop), _unproven(lengths)))
        values.enter(loop)
        body = self.statement(loop.body, values)
        return VectorLoop(macro, None, loop.axis, (*ends, *aligned), unproven, hoisted, body)

    def _packed(self, loop: For, values: VectorValues) -> Statement:
        (store,) = stores_in(loop)
        nodes, dtype = packed_nodes(store.value, loop.axis), store.buffer.dtype
        fixed = [x for x in nodes if loop.axis not in x.axes]
        rows = [x for x in unconditional([store]) if isinstance(x, Lookup) and loop.axis not in x.axes]
        with values.sharing([*fixed, *rows]) as first:
            packed: dict[Expr, Node] = {x: call(template("repeated", dtype), values.value(x)) for x in fixed}
            hoisted = (*first, *packed.values(), *map(values.scalar, rows))
        for x in (x for x in nodes if x not in packed):
            if isinstance(x, Load):
                pointer = Address(Cast(dtype, x.buffer), values.scalar(x.index))
                packed[x] = call(template("load_packed", stride_along(x.index, loop.axis)), pointer, ON)
            else:
                assert isinstance(x, Apply)
                packed[x] = _packed_op(x, [packed[arg] for arg in x.args])
        operands = values.pointer(store.buffer, store.index), packed[store.value], ON
        ends: tuple[Any, ...] = loop.start, loop.stop
        macro, put = "RS_PACKED", inline("store_packed", *operands)
        if store.buffer in self.streamed:  # Its last step must not overlap the one before.
            macro, put = "RS_ALIGNED_PACKED", self._stream("stream_packed", store, loop, operands)
            ends += (values.pointer(store.buffer, _first_index(loop, store)),)
        body = block(*(self._prefetch(each, values) for each in find(Prefetch, loop)), _effect(put))
        return VectorLoop(macro, dtype, loop.axis, ends, _unproven([loop.length]), hoisted, body)

    def _needs_aligning(self, loop: For, store: Store) -> bool:
        """A store that straddles cache lines takes twice as long, and cannot be streamed."""
        if store.buffer.length is not None or scattered_by([store]) or stride_along(store.index, loop.axis) != 1:
            return False
        length, size = hint(loop.length), store.buffer.dtype.itemsize
        if store.buffer in self.streamed:
            return length * size >= TUNING.least_streamed_lines * LINE_BYTES and not _starts_a_line(loop, store)
        return size >= 4 and length >= TUNING.aligned_row and not _starts_a_line(loop, store)

    def _accumulator(self, allocation: Allocate, values: VectorValues) -> Statement:
        """If a vector loop updates it, each lane keeps a partial result. If that loop reads it too, it is a scan."""
        buffer = allocation.buffer
        vectors = [loop for loop in loops_in(allocation) if loop.kind is Kind.VECTOR]
        op = next((store.combine for loop in vectors for store in stores_in(loop) if store.buffer is buffer), None)
        if op is None:
            return self._local(allocation, values)
        if buffer.length == 1:
            name = "Scan" if Load(buffer, 0) in find(Load, *vectors) else "Total"
            kind = template(name, f"by_{op}", template("Vec", buffer.dtype))
            total = Accumulator(buffer.name, Aggregate(kind, (values.value(identity(op, buffer.dtype)),)))
            values.known[Load(buffer, 0)] = method(total, "result")
        else:  # Several accumulators in one buffer are the sums of products of a register tile.
            assert isinstance(buffer.length, int)
            total = Accumulator(buffer.name, inline(template("Dots", buffer.length)))
            for index in range(buffer.length):
                values.known[Load(buffer, index)] = method(total, template("result", index))
        self.accumulators[buffer] = total
        code = Compute((total,), (), self.statement(allocation.body, values))
        del self.accumulators[buffer]
        return code

    def _local(self, allocation: Allocate, values: VectorValues) -> Statement:
        self.local_buffers[allocation.buffer] = None
        return self.statement(allocation.body, values)

    def _tile(self, allocation: Any, values: VectorValues) -> Statement:
        """Strided vector loads for adjacent rows become contiguous loads for each lane, and a transpose."""
        while isinstance(allocation, Allocate):
            allocation = allocation.body
        fill, readers = allocation.statements
        loads = {store.buffer: store.value for store in stores_in(fill)}
        values.tiles.update(loads)
        first, last = (find(Load, stores_in(fill)[n])[-1] for n in (0, -1))  # Any others are in their indices.
        assert values.loop
        step, stride = (stride_along(first.index, axis) for axis in (fill.axis, values.loop.axis))
        corner = values.pointer(first.buffer, substitute(first.index, {fill.axis: fill.start}))
        ahead = find(Prefetch, fill)[0].index - first.index
        kind = template("Tile", first.dtype, step, last.index - first.index + 1)
        tile = call(kind, corner, stride, fill.length, ON, ahead)
        for read in (read for read in find(Load, readers) if read.buffer in loads):
            position = loads[read.buffer].index - first.index  # type: ignore[attr-defined]
            self.tile_bits[read] = method(tile, "bits", read.index, position)
            values.known[read] = call(template("unpack", read.dtype), self.tile_bits[read])
        return Compute((tile,), (), self.statement(readers, values))

    def _prefetch(self, fetch: Prefetch, values: VectorValues) -> Statement:
        with values.sharing([fetch]) as first:
            place = values.address(fetch.buffer, fetch.index)[0]
        if fetch.buffer in self.ragged:  # Only its plain stores need the line.
            return _after(first, _effect(inline("prefetch_if_misaligned", place)))
        if fetch.buffer in self.streamed:
            return block()
        return _after(first, _effect(inline("prefetch_near" if fetch.level == 1 else "prefetch", place)))

    def _assign(self, stores: Sequence[Store], values: VectorValues) -> Statement:
        axis = values.loop.axis if values.loop else None
        if stores[0].accumulates and axis and stride_along(stores[0].index, axis) != 1:
            return self._lane_by_lane(stores[0], values)
        plain = [Store(s.buffer, s.index, updated(s), None) for s in stores if s.buffer not in self.accumulators]
        computed: list[Any] = []
        effects = []
        for store in stores:  # An accumulator starts from its identity, so only its updates are left.
            if store.buffer in self.accumulators and store.combine and store.buffer.length != 1:
                computed += (factors := [values.value(factor) for factor in store.value.children])
                take = template("take", store.index)
                effects.append(method(self.accumulators[store.buffer], take, *factors, values.on))
            elif store.buffer in self.accumulators and store.combine:
                computed.append(term := values.value(store.value))
                update = method(self.accumulators[store.buffer], "take", term, values.on)
                if any(updated(store) is other.value for other in plain):
                    so_far = apply(store.combine, Load(store.buffer, 0), store.value)
                    values.known[so_far] = MethodCall(update.function, update.operands, True)
                else:
                    effects.append(update)
        for group in _store_groups(plain, axis):
            effects.append(self._store(group, values))
            computed += effects[-1].operands
        return Compute(tuple(computed), tuple(effects), block()) if effects else block()

    def _lane_by_lane(self, store: Store, values: VectorValues) -> Statement:
        """Several lanes may update one element."""
        pointer, lanes, scale = values.address(store.buffer, store.index)
        operands = pointer, values.value(store.value), values.offsets(lanes), scale, values.on
        return Compute(operands, (inline(template("scatter_by", f"by_{store.combine}"), *operands),), block())

    def _store(self, group: Sequence[Store], values: VectorValues) -> FunctionCall:
        store, loop, on = group[0], values.loop, values.on
        vectors = [values.stored(each.value) for each in group]
        pointer, lanes, scale = values.address(store.buffer, store.index)
        count = on if lanes else 1
        if len(group) > 1:
            return inline("store_zipped", pointer, Aggregate("", tuple(vectors)), on)
        if lanes not in (0, 1):
            return inline("scatter", pointer, vectors[0], values.offsets(lanes), scale, on)
        if store.value in self.tile_bits and store.value.dtype.itemsize < 4:  # Only moved, so never widened.
            return inline("store_bits", pointer, self.tile_bits[store.value], count)
        if lanes and loop and store.buffer in self.streamed:
            return self._stream("stream", store, loop, (pointer, vectors[0], on))
        return inline("store", pointer, vectors[0], count)

    def _stream(self, function: str, store: Store, loop: For, operands: Sequence[Any]) -> FunctionCall:
        run = (loop.axis - loop.start, loop.stop - loop.axis) if store.buffer in self.ragged else ()
        return inline(function, *operands, *run)


def _packed_op(x: Apply, args: Sequence[Node]) -> Node:
    if x.op == "cast":
        return args[0]
    if x.op == "not" and x.dtype == torch.bool:  # A packed boolean is 0 or 1, and no mask.
        return Operator("^", (args[0], 1))
    return call(f"v_{x.op}", *args)


def _routine_call(microkernel: Microkernel, values: VectorValues) -> FunctionCall:
    def operand(x: Any) -> Any:
        if isinstance(x, Record):
            return Aggregate(x.type, tuple(map(operand, x.fields)))
        return values.pointer(x.buffer, x.index) if isinstance(x, Load) else values.scalar(x)

    return inline(Template(microkernel.routine, microkernel.parameters), *map(operand, microkernel.operands))


def _unproven(lengths: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(length for length in lengths if not nonnegative(length - 1)))


def _store_groups(stores: Sequence[Store], axis: Axis | None) -> list[list[Store]]:
    """Stores that fill memory between them, taking turns, are zipped in registers. The rest stand alone."""
    groups: list[list[Store]] = []
    for run in neighbours(stores, axis) if axis else [[store] for store in stores]:
        groups += [run] if axis and len(run) == stride_along(run[0].index, axis) else [[store] for store in run]
    return groups


def _first_index(loop: For, store: Store) -> Ix:
    return substitute(store.index, {loop.axis: loop.start})


def _starts_a_line(loop: For, store: Store) -> bool:
    return divide_exactly(_first_index(loop, store) * store.buffer.dtype.itemsize, LINE_BYTES) is not None


def _misaligned(nest: Statement, loop: For | None) -> Iterator[Buffer]:
    """The buffers in which a run of stores may start within a line. `loop` is the vector loop around `nest`."""
    for store in nest.stores if isinstance(nest, Assign) else ():
        if loop is None or stride_along(store.index, loop.axis) != 1 or not _starts_a_line(loop, store):
            yield store.buffer
    for child in nest.children:
        if isinstance(child, Statement):
            yield from _misaligned(child, nest if isinstance(nest, For) and nest.kind is Kind.VECTOR else loop)


def _is_cheap_sum(loop: For, stores: Sequence[Store]) -> bool:
    totals = [store for store in stores if store.combine and store.buffer.length == 1]
    is_cheap = cost(*stores) <= TUNING.most_grouped_cost and not any(
        isinstance(x, Cases | Lookup) for x in walk(stores)
    )
    return bool(totals) and is_cheap and hint(loop.longest) >= TUNING.least_unrolled_sum
