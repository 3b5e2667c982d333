"""Print a schedule's variants as CUDA."""

from dataclasses import dataclass

from torch_backend._emit.cuda_values import CudaValues, memory_type
from torch_backend._emit.source import ENTRY, Source
from torch_backend._ir.dtypes import NAMES
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Allocate, Assign, Barrier, Block, For, If, Space, Statement
from torch_backend._ir.schedule import Schedule
from torch_backend._schedule.cuda.thread_code import TRUE, Exchange, Put
from torch_backend._schedule.cuda.variant import CudaVariant
from torch_backend._symbolic.index import Extent
from torch_backend.errors import Rejected

_ARGUMENT_WORDS = 512  # 4 KB.
# After its buffers, a function takes these integers: extents, or the `magic` or `shift` that divides by one.
Signature = tuple[tuple[str, Extent], ...]


@dataclass(frozen=True)
class CudaSource(Source):
    signatures: tuple[Signature, ...]  # One for each variant.

    def function(self, number: int) -> str:
        return f"{self.name}_{number}"


def emit(schedule: Schedule[CudaVariant]) -> CudaSource:
    lines, signatures = ['#include "cuda/kernel.cuh"'], []
    for number, variant in enumerate(schedule.variants):
        function = _Function(schedule, variant)
        lines += ["", *function.text(f"{ENTRY}_{number}")]
        signatures.append(tuple(function.values.parameters))
    source = Source.named_by_content("\n".join(lines) + "\n")
    return CudaSource(source.name, source.text, tuple(signatures))


class _Function:
    def __init__(self, schedule: Schedule[CudaVariant], variant: CudaVariant) -> None:
        self.variant = variant
        self.buffers = [*schedule.kernel.buffers, *(buffer for buffer, _ in variant.scratch)]
        self.values = CudaValues(self.buffers, schedule.kernel.failures)
        self._print(variant.code)

    def text(self, name: str) -> list[str]:
        variant, values = self.variant, self.values
        if len(self.buffers) + len(values.parameters) >= _ARGUMENT_WORDS:
            raise Rejected(f"a CUDA kernel takes fewer than {_ARGUMENT_WORDS} tensors and sizes")
        arguments = f"Arguments<{len(self.buffers)}, {max(len(values.parameters), 1)}>"
        bounds = f"{variant.threads}, {variant.least_blocks}" if variant.least_blocks else str(variant.threads)
        lines = [
            f"// {variant.tactic}: {variant.reason}",
            f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(const {arguments} given) {{',
            f"  using U = u{variant.index_bits};",
            f"  using I = i{variant.index_bits};",
        ]
        for number, buffer in enumerate(self.buffers):
            lines.append(f"  const auto b{number} = ({memory_type(buffer.dtype)}*)given.buffers[{number}];")
        return [*lines, *values.lines, "}"]

    def _print(self, statement: Statement) -> None:
        values = self.values
        match statement:
            case Block(parts):
                for part in parts:
                    self._print(part)
            case Allocate(buffer, space, body):
                if space is Space.SHARED:  # A register is declared where it is first set.
                    values.line(f"__shared__ Shared<{buffer.length}, {NAMES[buffer.dtype]}> {values.buffer(buffer)};")
                self._print(body)
            case Assign(stores):
                for line in [self._put(s) if isinstance(s, Put) else self._set(s) for s in stores]:
                    values.line(line)
            case Exchange(op, result, value, carry):
                team = f"Team<{self.variant.threads}, {self.variant.team.step}, {self.variant.team.size}>"
                operands = ", ".join(values[operand] for operand in (value, carry) if operand)
                call = f"{team}::{'scan' if carry else 'reduce'}<{op.title()}>({operands})"
                values.line(values.declaration(result, call))
            case Barrier():
                values.line("__syncthreads();")
            case If(condition, then, otherwise):
                for opening, arm in ((f"if ({values[condition]})", then), ("else", otherwise)):
                    with values.block(opening):
                        self._print(arm)
            case For(axis, start, stop, body=body):
                opening = f"for (U {axis} = {values[start]}; {axis} < {values[stop]}; ++{axis})"
                values.line("#pragma unroll 1")  # A pass is unrolled already.
                with values.block(opening, {axis: axis.name}):
                    self._print(body)

    def _set(self, store: Store) -> str:
        register, value = Load(store.buffer, store.index), self.values[store.value]
        if store.combine is None:
            return self.values.declaration(register, value)
        return f"{self.values[register]} = {store.combine.title()}::of({self.values[register]}, {value});"

    def _put(self, put: Put) -> str:
        values = self.values
        buffer, index = values.buffer(put.buffer), values.signed(put.index)
        elements = ", ".join(values[value] for value in (put.value, *put.others))
        if put.buffer.length is not None:
            return f"{buffer}.put({index}, {elements});"
        guard = "" if put.guard is TRUE else f", {values[put.guard]}"
        if put.combine:
            return f"update<{put.combine.title()}>({buffer}, {index}, {elements}{guard});"
        return f"store<{1 + len(put.others)}>({buffer}, {index}, {{{{{elements}}}}}{guard});"
