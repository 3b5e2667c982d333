"""Print a schedule's programs as CUDA."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch_backend._emit.cuda_values import Values, memory_type
from torch_backend._emit.source import ENTRY, Source
from torch_backend._ir.dtypes import NAMES
from torch_backend._schedule.cuda.program import (
    TRUE,
    Barrier,
    Define,
    Exchange,
    If,
    Loop,
    Program,
    Put,
    Schedule,
    Statement,
    Update,
    Write,
)
from torch_backend._symbolic.index import Extent
from torch_backend.errors import Rejected

_ARGUMENT_WORDS = 512  # 4 KB.


@dataclass(frozen=True)
class Signature:
    """After its buffers, a function takes these integers: extents, or the `magic` or `shift` that divides by one."""

    values: tuple[tuple[str, Extent], ...]


@dataclass(frozen=True)
class CudaSource(Source):
    signatures: tuple[Signature, ...]  # One for each program.

    def function(self, number: int) -> str:
        return f"{self.name}_{number}"


def emit(schedule: Schedule) -> CudaSource:
    lines, signatures = ['#include "cuda/kernel.cuh"'], []
    for number, program in enumerate(schedule.programs):
        function = _Function(schedule, program)
        lines += ["", *function.text(f"{ENTRY}_{number}")]
        signatures.append(Signature(tuple(function.values.parameters)))
    source = Source.named_by_content("\n".join(lines) + "\n")
    return CudaSource(source.name, source.text, tuple(signatures))


class _Function:
    def __init__(self, schedule: Schedule, program: Program) -> None:
        self.program = program
        self.buffers = [*schedule.kernel.buffers, *(buffer for buffer, _ in program.scratch)]
        self.values = Values(self.buffers, schedule.kernel.failures)
        self._print(program.body)

    def text(self, name: str) -> list[str]:
        program, values = self.program, self.values
        if len(self.buffers) + len(values.parameters) >= _ARGUMENT_WORDS:
            raise Rejected(f"a CUDA kernel takes fewer than {_ARGUMENT_WORDS} tensors and sizes")
        arguments = f"Arguments<{len(self.buffers)}, {max(len(values.parameters), 1)}>"
        lines = [
            f"// {program.tactic}: {program.reason}",
            f'extern "C" __global__ void __launch_bounds__({program.threads}) {name}(const {arguments} given) {{',
            f"  using U = u{program.index_bits};",
            f"  using I = i{program.index_bits};",
        ]
        for number, buffer in enumerate(self.buffers):
            lines.append(f"  const auto b{number} = ({memory_type(buffer.dtype)}*)given.buffers[{number}];")
        for tile, tile_name in values.tiles.items():
            lines.append(f"  __shared__ Shared<{tile.length}, {NAMES[tile.dtype]}> {tile_name};")
        return [*lines, *values.lines, "}"]

    def _print(self, body: Iterable[Statement]) -> None:
        values = self.values
        for statement in body:
            match statement:
                case Write(puts):
                    for line in [self._put(put) for put in puts]:
                        values.line(line)
                case Define(variable, value):
                    values.declare(variable, values[value])
                case Update(variable, op, value):
                    values.line(f"{values[variable]} = {op.title()}::of({values[variable]}, {values[value]});")
                case Exchange(variable, op, value, team, carry):
                    members = f"Team<{self.program.threads}, {team.step}, {team.size}>"
                    call = f"scan<{op.title()}>({values[value]}, {values[carry]})" if carry else None
                    values.declare(variable, f"{members}::{call or f'reduce<{op.title()}>({values[value]})'}")
                case Barrier():
                    values.line("__syncthreads();")
                case If(condition, then, otherwise):
                    for opening, arm in ((f"if ({values[condition]})", then), ("else", otherwise)):
                        with values.block(opening):
                            self._print(arm)
                case Loop(axis, inside):
                    stop = values[axis.stop]
                    values.line("#pragma unroll 1")  # A pass is unrolled already.
                    with values.block(f"for (U pass = 0; pass < {stop}; ++pass)", {axis: "pass"}):
                        self._print(inside)

    def _put(self, put: Put) -> str:
        values = self.values
        buffer, index = values.buffer(put.buffer), values.signed(put.index)
        elements = ", ".join(values[value] for value in put.values)
        if put.buffer.length is not None:
            return f"{buffer}.put({index}, {elements});"
        guard = "" if put.guard is TRUE else f", {values[put.guard]}"
        return f"store<{len(put.values)}>({buffer}, {index}, {{{{{elements}}}}}{guard});"
