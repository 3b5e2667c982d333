"""Print a program as the body of a C++ function, as `_runtime/python.py` prints it as Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_backend._ir import program as ir
from torch_backend._ir.executable import Executable
from torch_backend._ir.names import Global, resolve
from torch_backend._runtime.native import encode, inputs_of
from torch_backend._saved.retrace import python_text
from torch_backend._standalone.numbers import applied, dlpack_type, expression, literal, string, variable
from torch_backend.errors import Rejected

_SIZE_OPERATIONS = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "divide": "floor_quotient({}, {})",
    "pick": "{} >= 0 ? {} : {}",
}
# How a tensor's element is read, and the type that Python gives it.
_ELEMENTS = {
    **{getattr(torch, name): (f"{name}_t", "i64") for name in ("int8", "uint8", "int16", "int32", "int64")},
    **{torch.bool: ("bool", "bool"), torch.float32: ("float", "double"), torch.float64: ("double", "double")},
}
_NUMBER_MODULES = ("_operator", "math", "builtins", "torch")


@dataclass(frozen=True)
class Tensor:
    """Its address and its sizes are C++. `memory` is the variable that owns what the program allocated."""

    address: str
    dtype: torch.dtype
    shape: Sequence[str] = ()
    memory: str | None = None


class ProgramCode:
    """`variables` start as the program's inputs: tensors, and C++ for numbers. `fetch` gives what a step keeps.

    `missing` has the ops that only torch could run.
    """

    def __init__(
        self,
        executable: Executable,
        variables: dict[str, Any],
        fetch: Callable[[ir.Fetch], Sequence[Any]],
        kernels: Mapping[int, str],
    ) -> None:
        self._launches, self._variables, self._fetch, self._kernels = executable.launches, variables, fetch, kernels
        self.lines: list[str] = []
        self.missing: list[str] = []
        self._add = self.lines.append
        program = executable.program
        self.missing = [_name_of(step) for step in program.steps if isinstance(step, ir.Call) and not _is_native(step)]
        if not self.missing:
            for step in program.steps:
                self._step(step)
            for number, output in enumerate(program.outputs):
                self._give(number, self._value(output))
            self._add("return OK;")

    def _step(self, step: ir.Step) -> None:
        match step:
            case ir.AllocateTensor(name, ir.TensorType(shape, strides, dtype_name)):
                dtype, sizes, memory = resolve(dtype_name.name), self._values(shape), f"memory_{name}"
                reach = " + ".join(["1", *(f"({n} - 1) * {step}" for n, step in zip(sizes, self._values(strides)))])
                self._add(f"Memory {memory};")
                self._add(f"if (!{memory}.allocate(larger({reach}, 0) * {dtype.itemsize})) return no_memory();")
                self._variables[name] = Tensor(f"{memory}.data", dtype, sizes, memory)
            case ir.Define(name, value):
                self._define(name, self._value(value))
            case ir.ComputeSize(name, "evaluate", (formula,)):
                self._define(name, f"(i64){expression(python_text(formula))}")
            case ir.ComputeSize(name, op, operands):
                self._define(name, _SIZE_OPERATIONS[op].format(*self._values(operands)))
            case ir.Run():
                self._run(step)
            case ir.Fetch(_, results):
                self._variables |= dict(zip((each.name for each in results), self._fetch(step), strict=True))
            case ir.Call():
                self._call(step)
            case ir.Expect(value, traced, origin):
                self._require(
                    f"{self._value(value)} == {self._value(traced)}", f"{origin} is not what tracing expected"
                )
            case ir.Release(names):
                dropped = [self._variables.pop(name, None) for name in names]
                owners = {x.memory for x in dropped if isinstance(x, Tensor) and x.memory}
                for memory in sorted(owners - {getattr(x, "memory", None) for x in self._variables.values() if owners}):
                    self._add(f"{memory}.release();")

    def _define(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            self._add(f"const auto {variable(name)} = {value};")
            value = variable(name)
        self._variables[name] = value

    def _require(self, condition: str, problem: str) -> None:
        self._add(f'if (!({condition})) return fail(BAD_VALUE, "%s", {string(problem)});')

    def _run(self, run: ir.Run) -> None:
        tensors, sizes = inputs_of(run)
        kernels = {launch.number: f"(i64){self._kernels[launch.number]}" for launch in run.launches}
        table = (
            word if isinstance(word, str) else literal(int(word)) for word in encode(run, tensors + sizes, kernels)
        )
        words = ["table", "&call.report", *(self._variables[name].address for name in tensors)]
        words += [self._variables[name] for name in sizes]
        self._add("{")
        self._add(f"  static const i64 table[] = {{{', '.join(table)}}};")
        self._add(f"  const i64 words[] = {{{', '.join(f'(i64)({word})' for word in words)}}};")
        self._add("  if (const int status = restride_run(words, nullptr)) {")
        for launch in run.launches:
            for status, (_, text) in enumerate(self._launches[launch.number].failures, 1):
                found = f"status == {status} && call.report.launch == {launch.number}"
                self._add(f"    if ({found}) return call.kernel_failed({string(text)});")
        self.lines += ["    return no_memory();", "  }", "}"]

    def _call(self, call: ir.Call) -> None:
        match _name_of(call), call.args:
            case "aten._assert_scalar.default", (condition, str(problem)):
                self._require(self._value(condition), problem)
            case "aten._local_scalar_dense.default", (x,):
                self._define(str(call.name), _number(self._value(x)))
            case "scalar_bits", (x,):
                self._define(str(call.name), f"python::bits({_number(self._value(x))})")
            case name, operands:
                self._define(str(call.name), applied(name, self._values(operands)))

    def _give(self, number: int, x: Tensor) -> None:
        assert x.address == f"{x.memory}.data", "an output has memory of its own"
        self._add(f"const int64_t shape{number}[] = {{{', '.join([*x.shape, '0'])}}};")
        given = f"{number}, {x.memory}, {dlpack_type(x.dtype)}, {len(x.shape)}, shape{number}"
        self._add(f"if (!call.give({given})) return no_memory();")

    def _values(self, values: Sequence[Any]) -> list[Any]:
        return [*map(self._value, values)]

    def _value(self, value: Any) -> Any:
        match value:
            case ir.Ref(name, items, query, dim):
                found = self._variables[name]
                for item in items:
                    found = found[item]
                if query == "stride":
                    raise Rejected("a size that depends on strides")
                return found if query is None else literal(len(found)) if query == "len" else found.shape[dim]
            case ir.StridedView(name, shape, _, offset):
                base = self._variables[name]
                shift = f" + {self._value(offset)} * {base.dtype.itemsize}" if offset else ""
                return replace(base, address=base.address + shift, shape=self._values(shape))
        return literal(value)


def _number(x: Any) -> str:
    if isinstance(x, str):
        return x
    if x.dtype not in _ELEMENTS:
        raise Rejected(f"`item` of a tensor of {x.dtype}")
    stored, widened = _ELEMENTS[x.dtype]
    return f"({widened})*(const {stored}*)({x.address})"


def _name_of(call: ir.Call) -> str:
    return call.op.name.partition(":")[2].removeprefix("ops.") if isinstance(call.op, Global) else "a Python function"


def _is_native(call: ir.Call) -> bool:
    """Whether it only reads, computes or checks a number."""
    name = _name_of(call)
    if name in ("aten._assert_scalar.default", "aten._local_scalar_dense.default", "scalar_bits"):
        return True
    try:
        applied(name, ["0"] * len(call.args))
    except Rejected:
        return False
    return isinstance(call.op, Global) and call.op.name.partition(":")[0] in _NUMBER_MODULES
