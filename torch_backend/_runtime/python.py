"""Print a program as one Python function, which passes tensors between torch's calls and the native runs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any, Literal

from torch_backend._ir import program as ir
from torch_backend._runtime.native import NativeRun, inputs_of

# "stepwise" makes each launch from Python, through `launch(number, kernel, *words)`. "watched" also surrounds each
# launch with the context manager `watch(number, locals())`, and enters that right before each call.
Mode = Literal["native", "stepwise", "watched"]
_QUERIES = {None: "{}", "len": "len({})", "size": "size_of({}, {})", "stride": "{}.stride({})"}
_OPERATIONS = {"add": "{} + {}", "multiply": "{} * {}", "divide": "{} // ({} or 1)", "pick": "{1} if {0} >= 0 else {2}"}


@dataclass(frozen=True)
class Script:
    """Defines `run(args)`, which empties its list. It needs the runtime's helpers, the program's constants, the
    values that `names` stand for, and `kernels` by the numbers of their launches."""

    text: str
    names: Mapping[str, Any]


@dataclass(frozen=True)
class GpuLaunches:
    """For each launch, its number and its arguments: each the position of a word of the call, and an addend."""

    launches: tuple[tuple[int, tuple[tuple[int, int], ...]], ...]


_KINDS = {NativeRun: "run", ir.Fetch: "fetch", GpuLaunches: "gpulaunches"}


def print_program(program: ir.Program, mode: Mode = "native") -> Script:
    writer = _ScriptWriter(mode)
    if program.inputs:
        writer.add(f"{', '.join(program.inputs)}, = args", "args.clear()")
    for step in program.steps:
        writer.step(step)
    writer.add(f"return {writer.value(program.outputs)}")
    parameters = "args" if mode == "native" else "args, launch, watch=None"
    return Script(f"def run({parameters}):\n" + "".join(f"    {line}\n" for line in writer.lines), writer.names)


class _ScriptWriter:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}
        # A model has hundreds of frozen results. Each is a subscript of the list that it came in, and no variable.
        self.kept: dict[str, tuple[str, tuple[int, ...]]] = {}

    def add(self, *lines: str) -> None:
        self.lines += lines

    def step(self, step: ir.Step) -> None:
        match step:
            case ir.AllocateTensor():
                self.add(f"{step.name} = {self.allocation(step)}")
            case ir.Define(name, ir.Ref(variable, items, None)) if variable in self.kept:
                source, path = self.kept[variable]
                self.kept[name] = source, (*path, *items)
            case ir.Define(name, value):
                self.add(f"{name} = {self.value(value)}")
            case ir.ComputeSize(name, "evaluate", (expression,)):
                from torch.utils._sympy.printers import PythonPrinter  # Sympy is slow to import.

                self.make_variables(sorted(map(str, expression.free_symbols)))
                self.add(f"{name} = int({PythonPrinter().doprint(expression)})")
            case ir.ComputeSize(name, op, operands):
                self.add(f"{name} = {_OPERATIONS[op].format(*map(self.value, operands))}")
            case ir.Run("cpu") if self.mode == "native":
                self.run_natively(step)
            case ir.Run():
                self.run_from_python(step)
            case ir.Fetch():
                self.fetch(step)
            case ir.Call():
                self.call(step)
            case ir.Expect(value, traced, origin):
                found, expected = self.value(value), self.value(traced)
                self.add(f"if {found} != {expected}: misjudged({found}, {expected}, {self.value(origin)})")
            case ir.Conform(name, traced, check, origin):
                arguments = self.values(traced.shape, traced.strides, traced.dtype, traced.device, origin)
                self.make_variables([name])
                self.add(f"{name} = {check}({name}, {arguments})")
            case ir.Release(names):
                if variables := [name for name in names if name not in self.kept]:
                    self.add(f"del {', '.join(variables)}")

    def fetch(self, fetch: ir.Fetch) -> None:
        self.watch(fetch.number)
        weights = self.values(*(weight for result in fetch.results for weight in result.weights))
        names, source = [result.name for result in fetch.results], f"kept{fetch.number}"
        self.add(f"{source} = {self.value(fetch)}({weights})")
        self.kept |= {name: (source, (n,)) for n, name in enumerate(names)}
        if self.mode == "watched":  # A watcher reads them among the locals.
            self.make_variables(names)

    def make_variables(self, names: Sequence[str]) -> None:
        for name in filter(self.kept.__contains__, names):
            self.add(f"{name} = {self.variable(name)}")
            del self.kept[name]

    def run_natively(self, run: ir.Run) -> None:
        tensors, sizes = inputs_of(run)
        live, by_source = [name for name in tensors if name not in self.kept], defaultdict(list)
        for name in filter(self.kept.__contains__, tensors):
            by_source[self.kept[name][0]].append(name)
        inputs = [*live, *sizes]
        words = ["report.address", *(f"{name}.data_ptr()" for name in live), *map(self.variable, sizes)]
        for source, names in by_source.items():
            inputs += names
            paths = self.value(tuple(self.kept[name][1] for name in names))
            words.append(f"*{source}.addresses({run.launches[0].number}, {paths})")
        native = self.value(NativeRun(run, tuple(inputs)))
        self.add(f"if status := {native}({', '.join(words)}): fail(status, report.launch)")

    def allocation(self, step: ir.AllocateTensor) -> str:
        arguments = self.values(step.type.shape, step.type.strides, step.type.dtype)
        if step.type.device.name.partition(":")[0] != "cpu":
            return f"empty_on({arguments}, {self.value(step.type.device)})"
        return f"{'recycled' if step.recycled else 'empty_large' if step.large else 'empty'}({arguments})"

    def run_from_python(self, run: ir.Run) -> None:
        for step in run.sizes:
            self.step(step)
        if run.arena:
            self.step(run.arena)
        if run.processor == "cuda" and self.mode == "native":
            self.launch_on_gpu(run)
        else:
            for launch in run.launches:
                self.launch(launch, with_bounds=run.processor == "emulator")
        if run.arena:
            self.add(f"del {run.arena.name}")

    def launch(self, launch: ir.Launch, with_bounds: bool) -> None:
        number, words = launch.number, [*map(self.value, (*launch.buffers, *launch.sizes))]
        words += ["report.address"] if launch.can_fail else []
        words += [f"*bounds({self.variable(buffer.tensor)})" for buffer in launch.buffers if with_bounds]
        call = f"kernels[{number}](" if self.mode == "native" else f"launch({number}, kernels[{number}], "
        line = f"if status := {call}{', '.join(words)}): fail(status, {number})"
        self.lines += [f"with watch({number}, locals()):", "    " + line] if self.mode == "watched" else [line]

    def launch_on_gpu(self, run: ir.Run) -> None:
        """It raises its own errors."""
        words: dict[str, int] = {}

        def argument(value: "ir.Pointer | ir.Integer") -> tuple[int, int]:
            match value:
                case ir.Pointer(tensor, int(offset)):
                    return words.setdefault(self.value(ir.Pointer(tensor)), len(words)), offset
            return words.setdefault(self.value(value), len(words)), 0

        launches = GpuLaunches(tuple((x.number, tuple(map(argument, (*x.buffers, *x.sizes)))) for x in run.launches))
        self.add(f"{self.value(launches)}({', '.join(words)})")

    def call(self, call: ir.Call) -> None:
        self.watch(call.number)
        args = [*map(self.value, call.args)]
        args += [
            f"{key}={self.value(value)}"
            if key.isidentifier() and not iskeyword(key)
            else f"**{{{self.value(key)}: {self.value(value)}}}"
            for key, value in call.kwargs
        ]
        text = f"{self.value(call.op)}({', '.join(args)})"
        self.add(f"{call.name} = {text}" if call.name else text)

    def watch(self, number: int) -> None:
        if self.mode == "watched":
            self.add(f"with watch({number}, locals()): pass")

    def values(self, *values: Any) -> str:
        return ", ".join(map(self.value, values))

    def variable(self, name: str, items: Sequence[int] = ()) -> str:
        source, path = self.kept.get(name, (name, ()))
        return source + "".join(f"[{item}]" for item in (*path, *items))

    def value(self, value: Any) -> str:
        match value:
            case ir.Ref(variable, items, query, dim):
                return _QUERIES[query].format(self.variable(variable, items), dim)
            case ir.StridedView(base, shape, strides, offset, tracked):
                function = "tracked_view" if tracked else "view"
                return f"{function}({self.variable(base)}, {self.values(shape, strides, offset)})"
            case ir.Pointer(tensor, offset):
                return f"{self.variable(tensor)}.data_ptr()" + (f" + {self.value(offset)}" if offset else "")
            case None | int():
                return str(value)
            case float() if math.isfinite(value):
                return repr(value)
            case list():
                return f"[{self.values(*value)}]"
            case tuple():
                return f"({self.values(*value)}{',' * (len(value) == 1)})"
        # Names and strings from the user's graph never become part of the text.
        kind = _KINDS.get(type(value), "constant")
        self.names[name := f"{kind}_{len(self.names)}"] = value
        return name
