"""A run on the CPU, as the table that `csrc/runtime/run.h` interprets."""

import array
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.program import Pointer, Ref, Run
from torch_backend._runtime import host
from torch_backend._runtime.library import Function

_CODES = {name: code for code, name in enumerate(("end", "add", "multiply", "divide", "pick", "allocate", "launch"))}
_ZERO, _REPORT = 0, 1  # The first two slots.


@dataclass(frozen=True)
class NativeRun:
    """`inputs` are the variables that the run takes, in the order of its words."""

    run: Run
    inputs: tuple[str, ...]


def inputs_of(run: Run) -> tuple[list[str], list[str]]:
    """The variables that a run takes from its program: the tensors, and the sizes."""
    own = {step.name for step in (*run.sizes, run.arena) if step}
    buffers = [buffer for launch in run.launches for buffer in launch.buffers]
    integers = [x for step in run.sizes for x in step.operands] + [x for launch in run.launches for x in launch.sizes]
    integers += [*(buffer.offset for buffer in buffers), *(run.arena.type.shape if run.arena else ())]
    tensors = dict.fromkeys(buffer.tensor for buffer in buffers if buffer.tensor not in own)
    sizes = dict.fromkeys(x.variable for x in integers if isinstance(x, Ref) and x.variable not in own)
    return [*tensors], [*sizes]


def encode(run: Run, inputs: Sequence[str], kernels: Mapping[int, Any]) -> list[Any]:
    """`kernels` are addresses, by the numbers of their launches."""
    slots: dict[Any, int] = {name: slot for slot, name in enumerate(inputs, _REPORT + 1)}
    words, code = _REPORT + 1 + len(slots), list[int]()

    def operand(x: Any) -> tuple[int, int]:
        match x:
            case Ref(variable):
                return slots[variable], 0
            case Pointer(tensor, int(offset)):
                return slots[tensor], offset
            case Pointer(tensor, offset):
                if x not in slots:
                    compute(x, "add", Ref(tensor), offset)
                return slots[x], 0
        return _ZERO, x

    def instruction(op: str, operands: list[tuple[int, int]]) -> None:
        code.extend((_CODES[op], len(operands), *(part for pair in operands for part in pair)))

    def compute(result: Any, op: str, *operands: Any) -> None:
        instruction(op, [*map(operand, operands)])
        slots[result] = _REPORT + 1 + len(slots)

    for step in run.sizes:
        compute(step.name, step.op, *step.operands)
    if run.arena:
        compute(run.arena.name, "allocate", *run.arena.type.shape, run.arena.recycled)
    for launch in run.launches:
        operands = [*map(operand, (kernels[launch.number], launch.number, *launch.buffers, *launch.sizes))]
        instruction("launch", [*operands, (_REPORT, 0)] if launch.can_fail else operands)
    instruction("end", [])
    return [words, _REPORT + 1 + len(slots), len(run.launches), *code]


def native_run(native: NativeRun, functions: Mapping[int, Any]) -> Function:
    """It takes a report's address and the run's inputs, and gives a status."""
    kernels = {launch.number: functions[launch.number].__self__ for launch in native.run.launches}
    table = array.array("q", encode(native.run, native.inputs, kernels))
    call: Any = functools.partial(host.runtime().run, table.buffer_info()[0])
    call.table = table  # Keeps it alive.
    return call
