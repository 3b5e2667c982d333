"""Print a program as one Python function: allocations, launches and eager calls, with nothing to decide at run time."""

import math
from keyword import iskeyword
from typing import Any

import sympy
from torch.utils._sympy.printers import PythonPrinter

from torch_backend._ir import program as ir
from torch_backend._ir.executable import RunTable, Script, Subroutine
from torch_backend._symbolic.extents import FloorQuotient, IfNonnegative, Truncated

_QUERIES = {None: "{}", "len": "len({})", "size": "size_of({}, {})", "stride": "{}.stride({})"}


def emit(program: ir.Program, watched: bool = False) -> Script:
    """If `watched`, each launch runs inside the context manager `watch(n, locals())`, and each call right after it."""
    writer = _ScriptWriter(watched)
    if program.inputs:
        writer.add(f"{', '.join(program.inputs)}, = args", "args.clear()")
    for step in program.steps:
        writer.step(step)
    writer.add(f"return {writer.value(program.outputs)}")
    return Script("def run(args):\n" + "".join(f"    {line}\n" for line in writer.lines), writer.names)


class _ScriptWriter:
    def __init__(self, watched: bool) -> None:
        self.watched = watched
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}
        self.extents: dict[sympy.Expr, str] = {}
        self.addresses: dict[str, str] = {}

    def add(self, *lines: str) -> None:
        self.lines += lines

    def step(self, step: ir.Step) -> None:
        match step:
            case ir.AllocateTensor():
                self.add(f"{step.name} = {self.allocation(step)}")
            case ir.Define(name, value):
                self.add(f"{name} = {self.value(value)}")
                match value:
                    case ir.Ref(base, (), None) | ir.StridedView(base, offset=0) if base in self.addresses:
                        self.addresses[name] = self.addresses[base]
            case ir.Launch():
                self.launch(step)
            case ir.LaunchRun():
                self.run(step)
            case ir.Call():
                self.call(step)
            case ir.Expect(value, traced, origin):
                found, expected = self.value(value), self.value(traced)
                self.add(f"if {found} != {expected}: misjudged({found}, {expected}, {self.value(origin)})")
            case ir.Conform(name, traced, check, origin):
                arguments = self.values(traced.shape, traced.strides, traced.dtype, traced.device, origin)
                self.add(f"{name} = {check}({name}, {arguments})")
            case ir.Release(names):
                self.add(f"del {', '.join(names)}")

    def allocation(self, step: ir.AllocateTensor) -> str:
        arguments = self.values(step.type.shape, step.type.strides, step.type.dtype)
        if step.type.device.name.partition(":")[0] != "cpu":
            return f"empty_on({arguments}, {self.value(step.type.device)})"
        if step.recycled:
            return f"recycled({arguments}, {self.value(math.prod(step.type.shape))})"
        return f"{'empty_large' if step.large else 'empty'}({arguments})"

    def launch(self, launch: ir.Launch) -> None:
        number = launch.number
        words = [*map(self.address, launch.buffers), *map(self.value, launch.sizes)]
        words += [f"fail{number}.address"] * bool(launch.kernel.failures)
        words += [f"*bounds({name})" for name in launch.buffers if launch.with_bounds]
        line = f"if status := kernel{number}({', '.join(words)}): fail{number}(status)"
        self.lines += [f"with watch({number}, locals()):", "    " + line] if self.watched else [line]

    def run(self, run: ir.LaunchRun) -> None:
        name, offsets = f"launches{run.launches[0].number}", dict(run.offsets)
        words = {f"{name}.table": 0, f"{name}.position.address": 1}

        def word(text: str, addend: int = 0) -> tuple[int, int]:
            return words.setdefault(text, len(words)), addend

        def address(buffer: str) -> tuple[int, int]:
            if run.arena is None or buffer not in offsets:
                return word(self.address(buffer))
            arena, offset = self.address(run.arena), offsets[buffer]
            return word(arena, offset) if isinstance(offset, int) else word(f"{arena} + {self.value(offset)}")

        def arguments(launch: ir.Launch) -> tuple[tuple[int, int], ...]:
            details = [f"fail{launch.number}.address"] * bool(launch.kernel.failures)
            return (*map(address, launch.buffers), *map(word, [*map(self.value, launch.sizes), *details]))

        self.names[name] = RunTable(tuple((launch.number, arguments(launch)) for launch in run.launches))
        self.add(f"if status := {name}.call({', '.join(words)}): {name}.fail(status)")

    def call(self, call: ir.Call) -> None:
        if self.watched:
            self.add(f"with watch({call.number}, locals()): pass")
        args = [*map(self.value, call.args)]
        args += [
            f"{key}={self.value(value)}"
            if key.isidentifier() and not iskeyword(key)
            else f"**{{{self.value(key)}: {self.value(value)}}}"
            for key, value in call.kwargs
        ]
        text = f"{self.value(call.op)}({', '.join(args)})"
        self.add(f"{call.name} = {text}" if call.name else text)

    def address(self, name: str) -> str:
        if name not in self.addresses:
            self.addresses[name] = f"{name}_at"
            self.add(f"{name}_at = {name}.data_ptr()")
        return self.addresses[name]

    def values(self, *values: Any) -> str:
        return ", ".join(map(self.value, values))

    def value(self, value: Any) -> str:
        match value:
            case ir.Ref(variable, items, query, dim):
                return _QUERIES[query].format(variable + "".join(f"[{item}]" for item in items), dim)
            case ir.StridedView(base, shape, strides, offset, tracked):
                return f"{'tracked_view' if tracked else 'view'}({base}, {self.values(shape, strides, offset)})"
            case None | int() | sympy.Integer() | sympy.Symbol():
                return str(value)
            case float() if math.isfinite(value):
                return repr(value)
            case sympy.Expr():
                return self.extent(value)
            case list():
                return f"[{self.values(*value)}]"
            case tuple():
                return f"({self.values(*value)}{',' * (len(value) == 1)})"
            case ir.Body(program):
                value = Subroutine(emit(program))
        # Names and strings from the user's graph never become part of the text.
        self.names[name := f"constant{len(self.names)}"] = emit(value.body) if isinstance(value, ir.Cached) else value
        return name

    def extent(self, x: sympy.Expr) -> str:
        """Each is computed once, before its first use."""
        if x not in self.extents:
            match x:
                case FloorQuotient(args=(dividend, divisor)):
                    safe = divisor if divisor.is_Integer else f"({self.value(divisor)} or 1)"
                    text = f"{self.value(dividend)} // {safe}"
                case IfNonnegative(args=(condition, then, otherwise)):
                    text = f"{self.value(then)} if {self.value(condition)} >= 0 else {self.value(otherwise)}"
                case Truncated(args=(inner,)):
                    text = f"int({PythonPrinter().doprint(inner)})"
                case _:
                    assert x.is_Add or x.is_Mul or x.is_Pow, f"{x} is not an extent"
                    text = " + ".join(" * ".join(map(self.value, _factors(term))) for term in sympy.Add.make_args(x))
            self.extents[x] = f"extent{len(self.extents)}"
            self.add(f"{self.extents[x]} = {text}")
        return self.extents[x]


def _factors(term: sympy.Expr) -> list[sympy.Expr]:
    powers = (factor.args if factor.is_Pow else (factor, 1) for factor in sympy.Mul.make_args(term))
    return [base for base, exponent in powers for _ in range(exponent)]
