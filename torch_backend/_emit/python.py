"""Print a program as one Python function: allocations, launches and eager calls, with nothing to decide at run time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from torch_backend._graph.checks import checks_for
from torch_backend._graph.memory import Lifetimes
from torch_backend._ir.expr import Buffer
from torch_backend._ir.program import Call, Launch, Memory, Opaque, Operand, Program
from torch_backend._symbolic.index import Div, Extent, Index, Pick, Size, Sum, hint, product

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Interface:
    """The arguments' names, the assignments that find sizes from them, and those that no guard has checked.

    The outputs after the first `returned` are saved for the backward pass.
    """

    names: Sequence[str]
    prologue: Sequence[tuple[str, str]]
    unchecked: Sequence[Memory]
    returned: int


@dataclass(frozen=True)
class Launcher:
    """How a launch calls its kernel: with the addresses of `buffers`, then `sizes`."""

    buffers: Sequence[Buffer]
    sizes: Sequence[Extent]
    checks: bool
    with_bounds: bool


@dataclass(frozen=True)
class Script:
    """Defines `run(args)`, which empties its list. It needs the runtime's helpers, `constants`, and for the
    launch at each step n, `kernel{n}` and `fail{n}`."""

    text: str
    constants: Mapping[str, Any]


def emit(
    program: Program, inputs: Interface, launchers: Mapping[int, Launcher], lifetimes: Lifetimes, watched: bool = False
) -> Script:
    """If `watched`, each launch runs inside the context manager `watch(n, locals())`, and each call right after it."""
    printer = _ScriptWriter(program, lifetimes, checks_for(program, inputs.unchecked))
    lines = printer.lines
    lines += [f"{', '.join(inputs.names)}, = args", "args.clear()"] if inputs.names else []
    lines += [f"{name} = {text}" for name, text in inputs.prologue]
    for memory in inputs.unchecked:
        printer.check(memory, "A gradient or a saved tensor of the backward pass")
    for number, step in enumerate(program.steps):
        for buffer in lifetimes.born.get(number, ()):
            printer.allocate(program.memory[buffer])
        if isinstance(step, Launch):
            printer.launch(number, launchers[number], watched)
        else:
            lines += [f"with watch({number}, locals()): pass"] * watched
            printer.call(step)
        if number in lifetimes.dead:
            lines.append(f"del {', '.join(lifetimes.dead[number])}")
    for buffer in lifetimes.born.get(len(program.steps), ()):
        printer.allocate(program.memory[buffer])
    outputs = [printer.output(value, n >= inputs.returned) for n, value in enumerate(program.outputs)]
    lines.append(f"return ({''.join(f'{output}, ' for output in outputs).rstrip()})")
    return Script("def run(args):\n" + "".join(f"    {line}\n" for line in lines), printer.constants)


class _ScriptWriter:
    def __init__(self, program: Program, lifetimes: Lifetimes, checks: Mapping[Buffer, str]) -> None:
        self.program, self.lifetimes, self.checks = program, lifetimes, checks
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.extents: dict[Index, str] = {}
        self.addresses: dict[Buffer, str] = {}

    def constant(self, value: Any) -> str:
        """Whatever comes from the user's graph goes in by name, never as text."""
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def extent(self, x: Extent) -> str:
        if isinstance(x, int) or isinstance(x, Size):
            return str(x)
        if x not in self.extents:
            match x:
                case Sum():
                    terms = ([str(c)] * (c != 1 or not atoms) + [self.extent(a) for a in atoms] for atoms, c in x.terms)
                    text = " + ".join(" * ".join(term) for term in terms)
                case Div():
                    divisor = self.extent(x.divisor)
                    text = f"{self.extent(x.dividend)} // {divisor if divisor.isdigit() else f'({divisor} or 1)'}"
                case _:
                    assert isinstance(x, Pick)
                    text = f"{self.extent(x.then)} if {self.extent(x.condition)} >= 0 else {self.extent(x.otherwise)}"
            self.extents[x] = f"extent{len(self.extents)}"
            self.lines.append(f"{self.extents[x]} = {text}")
        return self.extents[x]

    def address(self, buffer: Buffer) -> str:
        if buffer not in self.addresses:
            self.addresses[buffer] = f"{buffer.name}_at"
            self.lines.append(f"{buffer.name}_at = {buffer.name}.data_ptr()")
        return self.addresses[buffer]

    def argument(self, value: Any) -> str:
        match value:
            case Operand(memory, geometry):
                name = memory.buffer.name
                return name if geometry is None else f"view({name}, {', '.join(map(self.argument, geometry))})"
            case Opaque(name):
                return name
            case Index():
                return self.extent(value)
            case list():
                return f"[{', '.join(map(self.argument, value))}]"
            case tuple():
                return f"({', '.join(map(self.argument, value))}{',' * (len(value) == 1)})"
        return repr(value) if value is None or type(value) in (int, bool) else self.constant(value)

    def output(self, value: Any, is_saved: bool) -> str:
        """A saved view shares its base's version counter, by which autograd notices a change before the backward."""
        if is_saved and isinstance(value, Operand) and value.geometry:
            return f"tracked_view({value.memory.buffer.name}, {', '.join(map(self.argument, value.geometry))})"
        return self.argument(value)

    def allocate(self, memory: Memory) -> None:
        name, dtype = memory.buffer.name, memory.buffer.dtype
        geometry = f"{self.argument(memory.shape)}, {self.argument(memory.strides)}"
        large = hint(product(memory.shape)) * dtype.itemsize >= _LARGE_BYTES
        donor = self.lifetimes.donors.get(memory.buffer)
        if donor is not None:
            same = (donor.shape, donor.strides) == (memory.shape, memory.strides)
            self.lines += [f"{name} = {donor.buffer.name if same else f'view({donor.buffer.name}, {geometry}, 0)'}"]
            self.lines += [f"del {donor.buffer.name}"]
            if donor.buffer in self.addresses:
                self.addresses[memory.buffer] = self.addresses[donor.buffer]
        elif memory.device.type != "cpu":
            self.lines.append(f"{name} = empty_on({geometry}, {self.constant(dtype)}, {self.constant(memory.device)})")
        elif large and memory.buffer in self.lifetimes.recycled:
            elements = self.extent(product(memory.shape))
            self.lines.append(f"{name} = recycled({geometry}, {self.constant(dtype)}, {elements})")
        else:
            self.lines.append(f"{name} = {'empty_large' if large else 'empty'}({geometry}, {self.constant(dtype)})")

    def launch(self, number: int, launcher: Launcher, watched: bool) -> None:
        words = [*map(self.address, launcher.buffers), *map(self.extent, launcher.sizes)]
        words += [f"fail{number}.address"] * launcher.checks
        words += [f"*bounds({buffer.name})" for buffer in launcher.buffers if launcher.with_bounds]
        line = f"if status := kernel{number}({', '.join(words)}): fail{number}(status)"
        self.lines += [f"with watch({number}, locals()):", "    " + line] if watched else [line]

    def check(self, memory: Memory, source: str) -> None:
        name = memory.buffer.name
        traced = map(self.argument, (memory.shape, memory.strides, memory.buffer.dtype, memory.device, source))
        self.lines.append(f"{name} = {self.checks[memory.buffer]}({name}, {', '.join(traced)})")

    def call(self, call: Call) -> None:
        args = [*map(self.argument, call.args)]
        args += [
            f"{key}={self.argument(value)}"
            if key.isidentifier() and not iskeyword(key)
            else f"**{{{self.constant(key)}: {self.argument(value)}}}"
            for key, value in call.kwargs.items()
        ]
        target = self.constant(call.target)
        if call.into:
            self.lines.append(f"{target}({', '.join(args)}, out={call.results[0][1].buffer.name})")
            return
        self.lines.append(f"{call.name} = {target}({', '.join(args)})")
        source = f"The result of {getattr(call.target, '_name', None) or getattr(call.target, '__name__', 'a call')}"
        self.lines += [f"{name} = {text}" for name, text in call.bindings]
        for text, extent in call.assumptions:
            traced = self.extent(extent)
            self.lines.append(f"if {text} != {traced}: misjudged({text}, {traced}, {self.constant(source)})")
        for subscript, memory in call.results:
            self.lines += [f"{memory.buffer.name} = {call.name}{subscript}"] * bool(subscript)
            self.check(memory, source)
        if any(subscript for subscript, _ in call.results):
            self.lines.append(f"del {call.name}")
