"""Print a CPU schedule as C++. The text is the same for every vector width."""

import torch

from torch_backend._emit.cpu_values import Lines, Values, literal
from torch_backend._emit.source import ENTRY, Source
from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import Apply, Buffer, Expr, identity
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.nest import (
    Accumulate,
    Body,
    Branch,
    Copy,
    Loop,
    Nest,
    Schedule,
    Span,
    Tiles,
    Vectors,
    statements,
)
from torch_backend._symbolic.index import Axis, Ix, product
from torch_backend._symbolic.node import substitute

_STACK_BYTES = 1 << 15  # For one local buffer.


def emit(schedule: Schedule) -> Source:
    kernel = schedule.kernel
    out = Lines(kernel.failures)
    out.add('#include "cpu/kernel.h"')
    for number, nest in enumerate(schedule.nests):
        out.add(f"// {nest.tactic}: {nest.reason}.")
        with out.block(f"static int {ENTRY}_{number}(const i64* args, Share share) {{"):
            _declare_buffers(out, kernel)
            _declare_sizes(out, kernel)
            _Printer(out, nest).task()
    with out.block(f'extern "C" __attribute__((visibility("default"))) int {ENTRY}(const i64* args) {{'):
        _declare_sizes(out, kernel)
        for number, nest in enumerate(schedule.nests):
            tests = " && ".join(f"{out.names[size]} == {value}" for size, value in nest.requires.items())
            count, work = map(Values(out).scalar, (product(axis.extent for axis in nest.shared), nest.work))
            launch = f"return run({ENTRY}_{number}, args, {count}, {work}, {schedule.grain});"
            out.add(f"if ({tests}) {launch}" if tests else launch)
    return Source.named_by_content("\n".join(out.lines) + "\n")


def _declare_buffers(out: Lines, kernel: Kernel) -> None:
    written = {store.buffer for store in kernel.stores}
    for position, buffer in enumerate(kernel.buffers):
        kind = f"{'' if buffer in written else 'const '}{NAMES[buffer.dtype]}*"
        name = out.names[buffer] = f"{'out' if buffer in written else 'in'}{position}"
        out.add(f"{kind} {name} = ({kind})args[{position}];")
    if kernel.failures:
        out.add(f"i64* details = (i64*)args[{len(kernel.buffers) + len(kernel.sizes)}];")


def _declare_sizes(out: Lines, kernel: Kernel) -> None:
    for position, size in enumerate(kernel.sizes):
        out.names[size] = f"s{position}"
        out.add(f"const i64 s{position} = args[{len(kernel.buffers) + position}];")


class _Printer:
    def __init__(self, out: Lines, nest: Nest) -> None:
        self.out, self.nest = out, nest

    def task(self) -> None:
        for buffer in _locals(self.nest.setup + self.nest.body):
            self._allocate(buffer)
        if self.nest.streams != -1:
            self.out.add(f"const bool streams = {self._index(self.nest.streams)} >= 0;")
        self._body(self.nest.setup)
        self._shared(self.nest.shared, "share")
        if self.nest.streams != -1:
            self.out.add("end_streaming(streams);")
        self.out.add("return 0;")

    def _index(self, x: Ix) -> str:
        return Values(self.out).scalar(x)

    def _allocate(self, buffer: Buffer) -> None:
        assert buffer.length is not None
        kind, name = NAMES[buffer.dtype], self.out.fresh("local")
        self.out.names[buffer] = name
        if isinstance(buffer.length, int) and buffer.length * buffer.dtype.itemsize <= _STACK_BYTES:
            self.out.add(f"{'alignas(64) ' * (buffer.length > 1)}{kind} {name}[{max(buffer.length, 1)}];")
        else:
            self.out.add(f"Heap<{kind}> {name}_heap({self._index(buffer.length)});")
            self.out.add(f"if (!{name}_heap.block) return OUT_OF_MEMORY;")
            self.out.add(f"{kind}* {name} = {name}_heap.aligned();")

    def _name(self, axis: Axis) -> str:
        name = self.out.names[axis] = self.out.fresh("x")
        return name

    def _shared(self, axes: tuple[Axis, ...], share: str) -> None:
        if not axes:
            return self._body(self.nest.body)
        below, extent = self._index(product(axis.extent for axis in axes[1:])), self._index(axes[0].extent)
        i = self._name(axes[0])
        ends = f"{i} = {share}.first({below}), {i}_stop = {share}.stop({below}, {extent})"
        with self.out.block(f"for (i64 {ends}; {i} < {i}_stop; {i}++) {{"):
            if axes[1:]:
                self.out.add(f"const Share {i}_share = {share}.within({i}, {below});")
            self._shared(axes[1:], f"{i}_share")

    def _body(self, body: Body) -> None:
        out = self.out
        for statement in body:
            match statement:
                case Loop(span, inner):
                    start, stop, i = self._index(span.start), self._index(span.stop), self._name(span.axis)
                    with out.block(f"for (i64 {i} = {start}; {i} < {stop}; {i}++) {{"):
                        self._body(inner)
                case Branch(condition, then, otherwise):
                    with out.block(f"if ({self._index(condition)} >= 0) {{"):
                        self._body(then)
                    with out.block("else {"):
                        self._body(otherwise)
                case Tiles():
                    self._tiles(statement)
                case Copy(span, store):
                    self._copy(span, store)
                case Accumulate():
                    self._accumulate(statement)
                case Vectors():
                    self._vectors(statement)

    def _accumulate(self, statement: Accumulate) -> None:
        with self.out.block("{"):
            for buffer, op in statement.totals:
                kind, start = NAMES[buffer.dtype], literal(identity(op, buffer.dtype))
                self.out.add(f"Total<by_{op}, Vec<{kind}>> {self.out.names[buffer]}_total{{splat<{kind}>({start})}};")
            self._body(statement.body)
            for buffer, _ in statement.totals:
                self.out.add(f"store({self.out.names[buffer]}, {self.out.names[buffer]}_total.result(), 1);")

    def _vectors(self, statement: Vectors) -> None:
        values, span = Values(self.out), statement.span
        if span is None:
            with self.out.block("{"):
                return self._stores(values, statement)
        start, stop = values.scalar(span.start), values.scalar(span.stop)
        with self.out.block(f"if ({start} < {stop}) {{"):
            values.hoist(statement, span.axis)
            with self.out.block(f"RS_VECTORS({self._name(span.axis)}, {start}, {stop},", ")"):
                self._stores(values, statement)

    def _tiles(self, statement: Tiles) -> None:
        out, values, rows, columns = self.out, Values(self.out), statement.rows, statement.vectors.span
        assert columns is not None
        top, bottom, start, stop = map(values.scalar, (rows.start, rows.stop, columns.start, columns.stop))
        with out.block(f"if ({top} < {bottom} && {start} < {stop}) {{"):
            values.hoist(statement.vectors, columns.axis)
            first = self._name(rows.axis)
            with out.block(f"for (i64 {first} = {top}; {first} < {bottom}; {first} += W) {{"):
                out.add(f"const int rows = {bottom} - {first} < W ? {bottom} - {first} : W;")
                with out.block(f"RS_VECTORS({self._name(columns.axis)}, {start}, {stop},", ")"):
                    for load, stride in statement.crossed.items():
                        corner, tile = f"{out.names[load.buffer]} + {self._index(load.index)}", out.fresh("tile")
                        out.add(f"const Tile<{NAMES[load.dtype]}> {tile}({corner}, {self._index(stride)}, rows, on);")
                        values.known[load] = f"{tile}[k]"
                    with out.block("for (int k = 0; k < rows; k++) {"):
                        out.add(f"const i64 {self._name(rows.axis)} = {first} + k;")
                        self._stores(values, statement.vectors, in_tile=True)

    def _copy(self, span: Span, store: Store) -> None:
        values, first = Values(self.out), substitute(store, {span.axis: span.start})
        count = values.scalar(span.stop - span.start)
        with self.out.block(f"if ({count} > 0) {{"):
            to, source = (values.address(*access.children[:2])[0] for access in (first, first.value))
            self.out.add(f"copy_run({to}, {source}, {count});")

    def _stores(self, values: Values, statement: Vectors, in_tile: bool = False) -> None:
        for load in statement.prefetched:
            self.out.add(f"prefetch({values.address(load.buffer, load.index)[0]}, 0);")
        computed = [[values.value(_stored(store)) for store in group] for group in statement.groups]
        places = [values.address(group[0].buffer, group[0].index) for group in statement.groups]
        for (store, *others), names, (pointer, lanes, scale) in zip(statement.groups, computed, places, strict=True):
            if store.combine:
                line = f"{self.out.names[store.buffer]}_total.take({names[0]}, {values.on})"
            elif others:
                line = f"store_zipped({pointer}, {{{', '.join(names)}}}, on)"
            elif lanes == 1 and self.nest.streams != -1 and store.buffer.length is None:
                line = f"stream({pointer}, {names[0]}, on, streams{', true' * in_tile})"
            elif lanes in (0, 1):
                line = f"store({pointer}, {names[0]}, {'on' if lanes else 1})"
            else:
                line = f"scatter({pointer}, {names[0]}, {'ramp()' if isinstance(lanes, int) else lanes}, {scale}, on)"
            self.out.add(line + ";")


def _stored(store: Store) -> Expr:
    """Storing rounds and wraps by itself, except to bfloat16."""
    value = store.value
    packs = value.dtype.itemsize < 4 and value.dtype not in (torch.bfloat16, torch.bool)
    return value.args[0] if isinstance(value, Apply) and value.op == "cast" and packs else value


def _locals(body: Body) -> list[Buffer]:
    buffers = []
    for statement in statements(body):
        if isinstance(statement, Vectors):
            buffers += [store.buffer for group in statement.groups for store in group]
        elif isinstance(statement, Copy):
            buffers.append(statement.store.buffer)
    return [buffer for buffer in dict.fromkeys(buffers) if buffer.length is not None]
