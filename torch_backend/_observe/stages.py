"""Each stage's IR as text, for the log."""

from collections.abc import Iterator, Mapping, Sequence

from torch_backend._ir.graph import BoundKernel, FusedGraph, FusedKernel, buffers_in
from torch_backend._ir.printer import kernel_text, variant_text
from torch_backend._lower.translate import Translation
from torch_backend._observe.lines import lines_of
from torch_backend._observe.origins import Origins
from torch_backend._runtime.kernels import Code


def fused_program(translation: Translation, fused: FusedGraph) -> str:
    origins, lines = Origins(translation), []
    for number, step in enumerate(fused.steps):
        if isinstance(step, FusedKernel):
            lines += [f"step {number}, a kernel: {', '.join(origins.ops(step))}"]
            lines += [f"  # {line}" for line in lines_of(origins.nodes(step))]
            lines += [f"  {line}" for line in kernel_text(step.kernel).splitlines()]
        else:
            results = ", ".join(memory.buffer.name for _, memory in step.results) or step.name
            operands = ", ".join(map(str, buffers_in(step.inputs)))
            target = "frozen" if isinstance(step.target, FusedGraph) else step.target
            lines += [f"step {number}, in eager: {results} = {target}({operands})"]
    return "\n".join(lines)


def loop_nests(kernels: Sequence[BoundKernel], codes: Mapping[int, Code]) -> str:
    nests = ([f"# {title}", *map(variant_text, code.schedule.variants)] for title, code in _distinct(kernels, codes))
    return "\n\n".join("\n".join(lines) for lines in nests)


def sources(kernels: Sequence[BoundKernel], codes: Mapping[int, Code]) -> str:
    return "\n".join(f"// {title}\n{code.source.text}" for title, code in _distinct(kernels, codes))


def _distinct(kernels: Sequence[BoundKernel], codes: Mapping[int, Code]) -> Iterator[tuple[str, Code]]:
    launches: dict[str, list[BoundKernel]] = {}
    for launch in kernels:
        launches.setdefault(codes[launch.number].source.name, []).append(launch)
    for first, *others in launches.values():
        names = ", ".join(f"p{n} = {buffer}" for n, buffer in enumerate(first.buffers))
        again = f"; also steps {', '.join(str(launch.number) for launch in others)}" if others else ""
        yield f"step {first.number} ({names}){again}", codes[first.number]


def counts(translation: Translation, kernels: int) -> tuple[str, ...]:
    """A line for the graph, and one for each fallback."""
    fallbacks = [refusal for refusal in translation.refusals if not refusal.is_library]
    calls = len(translation.refusals) - len(fallbacks)
    reasons = (f"{refusal.node.target} runs in eager: {refusal.reason}" for refusal in fallbacks)
    return f"Kernels: {kernels}, library ops: {calls}, fallbacks: {len(fallbacks)}", *reasons
