"""The "restride" logger: a summary of each graph at INFO, and every stage's IR at DEBUG."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping

from torch_backend._ir.graph import FusedGraph, FusedKernel, buffers_in
from torch_backend._ir.printer import kernel_text, variant_text
from torch_backend._lower.translate import Translation
from torch_backend._observe.origins import Origins, lines_of
from torch_backend._runtime.kernels import Loaded

logger = logging.getLogger("restride")

if os.environ.get("RESTRIDE_LOG", "") not in ("", "0"):
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False  # Or a program with handlers of its own would print everything twice.


def stage(title: str, text: Callable[..., str], *args: object) -> None:
    """`text(*args)` is made only if it will be seen."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("==== restride: %s ====\n%s\n", title, text(*args).strip())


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


def loop_nests(kernels: Mapping[int, Loaded]) -> str:
    nests = ([f"# {title}", *map(variant_text, loaded.code.schedule.variants)] for title, loaded in _distinct(kernels))
    return "\n\n".join("\n".join(lines) for lines in nests)


def sources(kernels: Mapping[int, Loaded]) -> str:
    return "\n".join(f"// {title}\n{loaded.code.source.text}" for title, loaded in _distinct(kernels))


def _distinct(kernels: Mapping[int, Loaded]) -> Iterator[tuple[str, Loaded]]:
    steps: dict[str, list[int]] = {}
    for number, loaded in kernels.items():
        steps.setdefault(loaded.code.source.name, []).append(number)
    for numbers in steps.values():
        names = ", ".join(f"p{n} = {buffer}" for n, buffer in enumerate(kernels[numbers[0]].launch.buffers))
        again = f"; also steps {', '.join(map(str, numbers[1:]))}" if numbers[1:] else ""
        yield f"step {numbers[0]} ({names}){again}", kernels[numbers[0]]


def summary(translation: Translation, kernels: Mapping[int, Loaded], seconds: float) -> None:
    if logger.isEnabledFor(logging.INFO):
        fallbacks = [refusal for refusal in translation.refusals if not refusal.is_library]
        counts = len(kernels), len(translation.refusals) - len(fallbacks), len(fallbacks)
        logger.info(
            "restride: compiled a graph in %.2f s. Kernels: %d, library ops: %d, fallbacks: %d", seconds, *counts
        )
        for refusal in fallbacks:
            logger.info("restride: %s runs in eager: %s", refusal.node.target, refusal.reason)
