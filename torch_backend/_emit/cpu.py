"""Print a CPU schedule as C++."""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_backend._emit.source import ENTRY, Source
from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import Buffer, Const
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.loops import Block, For, If, Kind, Statement, band, loops_in
from torch_backend._ir.machine import (
    Accumulator,
    Address,
    Aggregate,
    Cast,
    Checked,
    Choice,
    Compute,
    Declare,
    FunctionCall,
    Masked,
    MethodCall,
    Operator,
    Template,
    VectorLoop,
)
from torch_backend._ir.schedule import THREADS, Schedule
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._symbolic.index import Axis, Div, Lookup, Pick, Sum, product


def emit(schedule: Schedule[CpuVariant]) -> Source:
    """A task for each variant, and an entry point that gives the first that applies to the threads."""
    out, kernel = _Code(), schedule.kernel
    for header in dict.fromkeys(header for variant in schedule.variants for header in variant.headers):
        out.add(f'#include "{header}"')
    for number, variant in enumerate(schedule.variants):
        out.add(f"// {variant.tactic}: {variant.reason}.")
        with out.block(f"static int {ENTRY}_{number}(const i64* args, Shares shares) {{"):
            out.declare_buffers(kernel)
            out.declare_sizes(kernel)
            out.statement(variant.code)
            out.add("return 0;")
    with out.block(f'extern "C" __attribute__((visibility("default"))) int {ENTRY}(const i64* args, Team* team) {{'):
        out.declare_sizes(kernel)
        for number, variant in enumerate(schedule.variants):
            tests = [f"{out.text(size)} == {value}" for size, value in variant.sizes.items()]
            tests += [f"{out.text(condition)} >= 0" for condition in variant.requires]
            count = product(loop.longest for loop in loops_in(variant.code) if loop.kind is Kind.CPU_THREAD)
            amounts = ", ".join(map(out.text, (count, variant.work, variant.grain)))
            launch = f"return host->run({ENTRY}_{number}, args, team, {amounts});"
            for rounds in (out.text(loop.stop) for loop in loops_in(variant.code) if loop.kind is Kind.ROUND):
                launch = f"return run_rounds<{_words(kernel)}>({rounds}, {ENTRY}_{number}, args, team, {amounts});"
            out.add(f"if ({' && '.join(tests)}) {launch}" if tests else launch)
    return Source.named_by_content("\n".join(out.lines) + "\n")


def _words(kernel: Kernel) -> int:
    """How many arguments it takes. The last may be the place for a failure's details."""
    return len(kernel.buffers) + len(kernel.sizes) + (1 if kernel.failures else 0)


class _Code:
    """Indented lines, and the text that stands for each node that the open blocks have computed."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: ChainMap[Any, str] = ChainMap({THREADS: "host->threads()"})
        self._count = 0

    def add(self, line: str) -> None:
        self.lines.append("  " * (len(self._known.maps) - 1) + line)

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.add(opening)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.add(closing)

    def declare_buffers(self, kernel: Kernel) -> None:
        written = {store.buffer for store in kernel.stores}
        for position, buffer in enumerate(kernel.buffers):
            kind = f"{'' if buffer in written else 'const '}{NAMES[buffer.dtype]}*"
            name = self._known[buffer] = f"{'out' if buffer in written else 'in'}{position}"
            self.add(f"{kind} {name} = ({kind})args[{position}];")
        if kernel.failures:
            self.add(f"i64* details = (i64*)args[{len(kernel.buffers) + len(kernel.sizes)}];")

    def declare_sizes(self, kernel: Kernel) -> None:
        for position, size in enumerate(kernel.sizes):
            self._known[size] = f"s{position}"
            self.add(f"const i64 s{position} = args[{len(kernel.buffers) + position}];")

    def statement(self, statement: Statement) -> None:
        match statement:
            case Block(parts):
                for part in parts:
                    self.statement(part)
            case Declare(buffer, on_heap=True):
                kind, name = NAMES[buffer.dtype], self._name(buffer, "local")
                self.add(f"Heap<{kind}> {name}_heap({self.text(buffer.length)});")
                self.add(f"if (!{name}_heap.block) return OUT_OF_MEMORY;")
                self.add(f"{kind}* {name} = {name}_heap.aligned();")
            case Declare(Buffer(_, dtype, int(count)) as buffer):
                alignment = "alignas(64) " if count > 1 else ""
                self.add(f"{alignment}{NAMES[dtype]} {self._name(buffer, 'local')}[{max(count, 1)}];")
            case For(axis, kind=Kind.ROUND, body=body):
                self._declare(axis, "const i64", "args[-1]")
                self.statement(body)
            case For(kind=Kind.CPU_THREAD):
                with self.block("for (Share share; shares.take(share);) {"):
                    self._shared([loop for loop in band(statement)[0] if loop.kind is Kind.CPU_THREAD], "share")
            case For(axis, start, _, longest, Kind.UNROLLED | Kind.COUNTED as kind, _, body):
                length, k = self.text(statement.length), self._name(statement, "k")
                counted = f"for (i64 {k} = 0, {k}_stop = smaller({length}, {longest}); {k} < {k}_stop; {k}++) {{"
                unrolled = f"RS_UNROLL for (int {k} = 0; {k} < {longest}; {k}++) if ({k} < {length}) {{"
                with self.block(unrolled if kind is Kind.UNROLLED else counted):
                    self._declare(axis, "const i64", f"{self.text(start)} + {k}")
                    self._known[axis - start] = k  # Its range is known to the compiler, which helps it index a tile.
                    self.statement(body)
            case For(axis, start, stop, _, _, _, body):
                first, last, i = self.text(start), self.text(stop), self._name(axis, "x")
                with self.block(f"for (i64 {i} = {first}; {i} < {last}; {i}++) {{"):
                    self.statement(body)
            case If(condition, then, otherwise):
                for opening, arm in ((f"if ({self.text(condition)} >= 0) {{", then), ("else {", otherwise)):
                    with self.block(opening):
                        self.statement(arm)
            case VectorLoop(macro, packed, axis, operands, lengths, hoisted, body):
                tests = " && ".join(f"{self.text(length)} > 0" for length in lengths)
                with self.block(f"if ({tests}) {{" if tests else "{"):
                    arguments = self._texts([*hoisted, *operands])[len(hoisted) :]
                    element = f"{NAMES[packed]}, " if packed else ""
                    with self.block(f"{macro}({element}{self._name(axis, 'x')}, {', '.join(arguments)},", ")"):
                        self.statement(body)
            case Compute(values, effects, body):
                with self.block("{"):
                    for effect in self._texts([*values, *effects])[len(values) :]:
                        self.add(f"{effect};")
                    self.statement(body)

    def _shared(self, loops: Sequence[For], share: str) -> None:
        """The part of the loops whose flattened indices lie in the thread's `share`."""
        loop, *inner = loops
        below, extent = self.text(product(each.longest for each in inner)), self.text(loop.longest)
        i = self._name(loop.axis, "x")
        ends = f"{i} = {share}.first({below}), {i}_stop = {share}.stop({below}, {extent})"
        with self.block(f"for (i64 {ends}; {i} < {i}_stop; {i}++) {{"):
            if not inner:
                return self.statement(loop.body)
            self.add(f"const Share {i}_share = {share}.within({i}, {below});")
            self._shared(inner, f"{i}_share")

    def text(self, x: Any) -> str:
        """Adds the lines that compute `x`. An index is the one of a vector's first lane."""
        match x:
            case int():
                return _integer(x)
            case float() | str():
                return str(x)
            case _ if x in self._known:
                return self._known[x]
            case Const():
                return _literal(x)
            case FunctionCall():
                return self._declare(x, "const auto", self._call(x)) if x.kept else self._call(x)
            case Operator(symbol, (operand,)):
                return f"{symbol}{self._operand(operand)}"
            case Operator(symbol, (left, right)):
                return f"{self._operand(left)} {symbol} {self._operand(right)}"
            case Cast(dtype, Buffer() as buffer):
                return f"({NAMES[dtype]} const*){self.text(buffer)}"
            case Cast(dtype, index):
                return f"({NAMES[dtype]}){self.text(index)}"
            case Address(buffer, index):
                return f"{self.text(buffer)} + {self.text(index)}"
            case Aggregate(kind, members):
                return f"{_spelled(kind)}{{{', '.join(self._texts(members))}}}"
            case Accumulator(name, start):
                return self._declare(x, "auto", f"{self.text(start)} /* {name} */")
            case Masked(on, mask):
                return self._declare(x, "const I32", f"active({self.text(on)}) & {self._operand(mask)}")
            case Sum():
                text = " + ".join(self._term(atoms, factor) for atoms, factor in x.terms)
                return f"({text.replace('+ -1 * ', '- ').replace('+ -', '- ')})"
            case Div():
                return self._declare(x, "const i64", "floor_div({}, {})".format(*self._texts(x.children)))
            case Pick():
                return self._declare(x, "const i64", "{} >= 0 ? {} : {}".format(*self._texts(x.children[:3])))
            case Lookup():
                return self._declare(x, "const i64", f"lane({self.text(x.value)}, 0)")
            case Choice(condition, then, otherwise, kind):
                test, name = self.text(condition), self._name(x, "v")
                self.add(f"{_spelled(kind)} {name};")
                for opening, side in ((f"if ({test} >= 0) {{", then), ("else {", otherwise)):
                    with self.block(opening):
                        self.add(f"{name} = {self.text(side)};")
                return name
        assert isinstance(x, Checked), f"{x} has no value here"
        with self.block(f"if (u32 bad = {self.text(x.failed)}) {{"):
            for position, detail in enumerate(x.details):
                self.add(f"details[{position}] = lane({self.text(detail)}, __builtin_ctz(bad));")
            self.add(f"return {x.status};")
        self._known[x] = self.text(x.value)
        return self._known[x]

    def _call(self, call: FunctionCall) -> str:
        operands = self._texts(call.operands)
        owner = f"{operands.pop(0)}." if isinstance(call, MethodCall) else ""
        return f"{owner}{_spelled(call.function)}({', '.join(operands)})"

    def _operand(self, x: Any) -> str:
        return f"({self.text(x)})" if isinstance(x, Operator) and len(x.operands) > 1 else self.text(x)

    def _term(self, atoms: Sequence[Any], factor: int) -> str:
        return " * ".join(self._texts(atoms if atoms and factor == 1 else (factor, *atoms)))

    def _texts(self, nodes: Sequence[Any]) -> list[str]:
        return [self.text(node) for node in nodes]

    def _name(self, node: Any, prefix: str) -> str:
        self._count += 1
        self._known[node] = f"{prefix}{self._count}"
        return self._known[node]

    def _declare(self, node: Any, declaration: str, text: str) -> str:
        name = self._name(node, "x" if isinstance(node, Axis) else "n" if declaration == "const i64" else "v")
        self.add(f"{declaration} {name} = {text};")
        return name


def _spelled(x: Any) -> str:
    """A name, or a template's parameter."""
    match x:
        case Template(name, parameters):
            return f"{name}<{', '.join(map(_spelled, parameters))}>" if parameters else name
        case torch.dtype():
            return NAMES[x]
        case bool():
            return "true" if x else "false"
    return str(x)


def _literal(constant: Const) -> str:
    value = constant.value
    if constant.dtype == torch.bool:
        return str(-value)  # True is a mask of all ones.
    if not constant.dtype.is_floating_point:
        return _integer(int(value))
    if math.isnan(value):
        return '__builtin_nan("")'
    if math.isinf(value):
        return "__builtin_inf()" if value > 0 else "-__builtin_inf()"
    return repr(value)


def _integer(value: int) -> str:
    return str(value) if abs(value) < 2**31 else f"{value}ll" if value > -(2**63) else f"({value + 1}ll - 1)"
