"""Print a CPU schedule as C++. The text is the same for every vector width."""

from collections.abc import Mapping

import torch

from torch_backend._emit.cpu_values import Lines, Values, literal
from torch_backend._emit.source import ENTRY, Source
from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import Apply, Buffer, Expr, Load, identity
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.nest import (
    Accumulate,
    Body,
    Branch,
    Loop,
    Nest,
    Packed,
    Schedule,
    Tile,
    Tiles,
    Vectors,
    statements,
)
from torch_backend._symbolic.index import Axis, Ix, product, stride_along
from torch_backend._symbolic.node import substitute

_STACK_BYTES = 1 << 15  # For one local buffer.


def emit(schedule: Schedule) -> Source:
    kernel = schedule.kernel
    out = Lines(kernel.failures)
    out.add('#include "cpu/kernel.h"')
    for number, nest in enumerate(schedule.nests):
        out.add(f"// {nest.tactic}: {nest.reason}.")
        with out.block(f"static int {ENTRY}_{number}(const i64* args, Shares shares) {{"):
            _declare_buffers(out, kernel)
            _declare_sizes(out, kernel)
            _Printer(out, nest).task()
    with out.block(f'extern "C" __attribute__((visibility("default"))) int {ENTRY}(const i64* args) {{'):
        _declare_sizes(out, kernel)
        for number, nest in enumerate(schedule.nests):
            tests = [f"{out.names[size]} == {value}" for size, value in nest.requires.items()]
            tests += [] if isinstance(nest.excess, int) else [f"{Values(out).scalar(nest.excess)} >= 0"]
            count, work = map(Values(out).scalar, (product(axis.extent for axis in nest.shared), nest.work))
            launch = f"return run({ENTRY}_{number}, args, {count}, {work}, {schedule.grain});"
            out.add(f"if ({' && '.join(tests)}) {launch}" if tests else launch)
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
        self.scans = False  # Of the `Accumulate` being printed.

    def task(self) -> None:
        for buffer in _locals(self.nest.setup + self.nest.body):
            self._allocate(buffer)
        self._body(self.nest.setup)
        with self.out.block("for (Share share; shares.take(share);) {"):
            self._shared(self.nest.shared, "share")
        if self.nest.streamed:
            self.out.add("end_streaming();")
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
                case Packed():
                    self._packed(statement)
                case Accumulate():
                    self._accumulate(statement)
                case Vectors():
                    self._vectors(statement)

    def _accumulate(self, statement: Accumulate) -> None:
        self.scans = statement.scans
        with self.out.block("{"):
            for buffer, op in statement.totals:
                kind, start = NAMES[buffer.dtype], literal(identity(op, buffer.dtype))
                total = f"{'Scan' if statement.scans else 'Total'}<by_{op}, Vec<{kind}>>"
                self.out.add(f"{total} {self.out.names[buffer]}_total{{splat<{kind}>({start})}};")
            self._body(statement.body)
            for buffer, _ in () if statement.scans else statement.totals:
                name = self.out.names[buffer]
                self.out.add(f"store({name} + {self._index(statement.place)}, {name}_total.result(), 1);")

    def _vectors(self, statement: Vectors) -> None:
        values, span = Values(self.out), statement.span
        if span is None:
            with self.out.block("{"):
                return self._stores(values, statement)
        start, stop = values.scalar(span.start), values.scalar(span.stop)
        with self.out.block(f"if ({start} < {stop}) {{"):
            values.hoist(statement, span.axis)
            loop, store = f"VECTORS({self._name(span.axis)}, {start}, {stop},", statement.groups[0][0]
            if statement.aligns:
                first = self._index(substitute(store.index, {span.axis: span.start}))
                loop = f"ALIGNED_{loop} {self.out.names[store.buffer]} + {first},"
            with self.out.block(f"RS_{loop}", ")"):
                self._look_ahead(values, statement)
                self._stores(values, statement)

    def _look_ahead(self, values: Values, statement: Vectors | Packed) -> None:
        for load in statement.upcoming:
            self.out.add(f"prefetch_near({self.out.names[load.buffer]} + {values.scalar(load.index)});")

    def _tiles(self, statement: Tiles) -> None:
        out, values, rows, columns = self.out, Values(self.out), statement.rows, statement.vectors.span
        assert columns is not None
        top, bottom, start, stop = map(values.scalar, (rows.start, rows.stop, columns.start, columns.stop))
        with out.block(f"if ({top} < {bottom} && {start} < {stop}) {{"):
            values.hoist(statement.vectors, columns.axis)
            first = self._name(rows.axis)
            height = "W / 2" if all(tile.loads[0].dtype.itemsize == 8 for tile in statement.tiles) else "W"
            down = out.block(f"for (i64 {first} = {top}; {first} < {bottom}; {first} += {height}) {{")
            across = out.block(f"RS_VECTORS({self._name(columns.axis)}, {start}, {stop},", ")")
            outer, inner = (across, down) if statement.downwards else (down, across)
            with outer, inner:
                out.add(f"const int rows = smaller({bottom} - {first}, {height});")
                bits = {load: text for tile in statement.tiles for load, text in self._tile(tile).items()}
                values.known.update({load: f"unpack<{NAMES[load.dtype]}>({text})" for load, text in bits.items()})
                loop = f"RS_UNROLL for (int k = 0; k < {height}; k++) if (k < rows) {{"
                with out.block(loop if statement.unrolled else "for (int k = 0; k < rows; k++) {"):
                    out.add(f"const i64 {self._name(rows.axis)} = {first} + k;")
                    self._stores(values, statement.vectors, bits)

    def _tile(self, tile: Tile) -> dict[Expr, str]:
        """Returns the text for each load's bits in row `k`."""
        first, name = tile.loads[0], self.out.fresh("tile")
        kind = f"Tile<{NAMES[first.dtype]}, {tile.step}, {tile.loads[-1].index - first.index + 1}>"
        corner = f"{self.out.names[first.buffer]} + {self._index(first.index)}"
        self.out.add(f"const {kind} {name}({corner}, {self._index(tile.stride)}, rows, on, {self._index(tile.ahead)});")
        return {load: f"{name}.bits(k, {load.index - first.index})" for load in tile.loads}

    def _packed(self, statement: Packed) -> None:
        span, store, nodes = statement.span, statement.store, statement.nodes
        out, values, kind = self.out, Values(self.out), NAMES[store.buffer.dtype]
        start, stop = values.scalar(span.start), values.scalar(span.stop)
        with out.block(f"if ({start} < {stop}) {{"):
            fixed = (node for node in nodes if span.axis not in node.axes)
            names = {node: out.let("auto", f"repeated<{kind}>({values.value(node)})") for node in fixed}
            with out.block(f"RS_PACKED({kind}, {self._name(span.axis)}, {start}, {stop},", ")"):
                self._look_ahead(values, statement)
                for node in (node for node in nodes if node not in names):
                    if isinstance(node, Load):
                        pointer = f"({kind} const*){out.names[node.buffer]} + {values.scalar(node.index)}"
                        text = f"load_packed<{stride_along(node.index, span.axis)}>({pointer}, on)"
                    else:
                        assert isinstance(node, Apply)
                        args = ", ".join(names[arg] for arg in node.args)
                        is_not = (node.op, node.dtype) == ("not", torch.bool)
                        text = args if node.op == "cast" else f"{args} ^ 1" if is_not else f"v_{node.op}({args})"
                    names[node] = out.let("auto", text)
                place = f"{out.names[store.buffer]} + {values.scalar(store.index)}"
                out.add(f"store_packed({place}, {names[store.value]}, on);")

    def _stores(self, values: Values, statement: Vectors, tiled: Mapping[Expr, str] = {}) -> None:
        """`tiled` has the bits of the loads that come from tiles."""
        for load in statement.prefetched:
            if load.buffer in self.nest.streamed - self.nest.ragged:
                continue
            place = values.address(load.buffer, load.index)[0]
            unless = f"if (!is_aligned({place})) " if load.buffer in self.nest.ragged else ""
            self.out.add(f"{unless}prefetch({place});")
        groups, on = statement.groups, values.on
        computed = [[values.stored(store.value) for store in group] for group in groups]
        places = [values.address(group[0].buffer, group[0].index) for group in groups]
        for (store, *others), names, (pointer, lanes, scale) in zip(groups, computed, places, strict=True):
            count = on if lanes else "1"
            if store.combine:
                line = f"{self.out.names[store.buffer]}_total.take({names[0]}, {on})"
                line = f"store({pointer}, {line}, {on})" if self.scans else line
            elif others:
                line = f"store_zipped({pointer}, {{{', '.join(names)}}}, on)"
            elif lanes not in (0, 1):
                line = f"scatter({pointer}, {names[0]}, {'ramp()' if isinstance(lanes, int) else lanes}, {scale}, on)"
            elif store.value in tiled and store.value.dtype.itemsize < 4:
                line = f"store_bits({pointer}, {tiled[store.value]}, {count})"
            elif lanes and (span := statement.span) and store.buffer in self.nest.ragged:
                before, left = values.scalar(span.axis - span.start), values.scalar(span.stop - span.axis)
                line = f"stream({pointer}, {names[0]}, on, {before}, {left})"
            elif store.buffer in self.nest.streamed - self.nest.ragged:
                line = f"stream({pointer}, {names[0]}, on)"
            else:
                line = f"store({pointer}, {names[0]}, {count})"
            self.out.add(line + ";")


def _locals(body: Body) -> list[Buffer]:
    buffers = []
    for statement in statements(body):
        if isinstance(statement, Vectors):
            buffers += [store.buffer for group in statement.groups for store in group]
        elif isinstance(statement, Packed):
            buffers.append(statement.store.buffer)
    return [buffer for buffer in dict.fromkeys(buffers) if buffer.length is not None]
