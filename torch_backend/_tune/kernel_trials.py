"""Time other schedules of a graph's kernels, the costliest kernels first."""

import functools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_backend._choices import picking
from torch_backend._ir.expr import Load
from torch_backend._ir.graph import BoundKernel, FusedGraph, FusedKernel, Memory
from torch_backend._ir.kernel import Kernel
from torch_backend._observe import progress
from torch_backend._runtime.kernels import Code, build, generate
from torch_backend._runtime.library import Function
from torch_backend._symbolic.index import Lookup, hint
from torch_backend._symbolic.node import find
from torch_backend._target import CpuTarget
from torch_backend._tune.operands import filled, in_turns, span
from torch_backend._tune.search import Timed, best_picks, runs_here, trial_key

_LEAST_WORK = 1 << 16  # Bytes, or their worth in arithmetic. With less, a launch takes a few microseconds.


def tune_kernels(
    graphs: Sequence[FusedGraph],
    launches: Sequence[BoundKernel],
    codes: Mapping[int, Code],
    sized: bool,
    deadline: float,
) -> dict[int, Code]:
    """`codes`, by launch number, with the fastest schedules. Unless `sized`, symbolic sizes have no known values."""
    steps = {number: step for graph in graphs for number, step in enumerate(graph.steps, graph.first)}
    memory = {buffer.name: each for graph in graphs for buffer, each in graph.memory.items()}
    written = {x.buffer.name for step in steps.values() if isinstance(step, FusedKernel) for x in step.kernel.stores}
    read = {name for launch in launches for name in launch.buffers}
    far = {
        name: span(memory[name].shape, memory[name].strides) * memory[name].buffer.dtype.itemsize
        for name in read - written
    }

    work: Counter[Kernel] = Counter()
    trials: dict[Kernel, _KernelTrial] = {}
    for launch in launches:
        code, step = codes[launch.number], steps[launch.number]
        assert isinstance(step, FusedKernel)
        if _can_be_timed(code) and (sized or not step.kernel.sizes):
            work[code.kernel] += hint(code.schedule.traced.work)
            if code.kernel not in trials:
                trials[code.kernel] = _KernelTrial(code, launch, [memory[name] for name in launch.buffers], far)

    tuned: dict[Any, Code] = {}
    for count, (kernel, _) in enumerate(work.most_common(), 1):
        progress.doing(f"tuning kernel {count} of {len(work)}")
        trial = trials.pop(kernel)  # So that its operands are freed.
        if picks := best_picks(trial, deadline):
            with picking(picks):
                tuned[kernel, trial.target] = trial.make()[1]
    return {number: tuned.get((code.kernel, code.target), code) for number, code in codes.items()}


def _can_be_timed(code: Code) -> bool:
    """Where data chooses the addresses, or may be refused, stand-ins would say nothing of the real thing."""
    if not runs_here(code.target) or hint(code.schedule.traced.work) < _LEAST_WORK:
        return False
    return not code.kernel.failures and not find(Load, *find(Lookup, code.kernel))


class _KernelTrial:
    """`far` has the bytes of each tensor that the graph's kernels only read."""

    margin = 0.97

    def __init__(self, code: Code, launch: BoundKernel, memory: Sequence[Memory], far: Mapping[str, int]) -> None:
        assert isinstance(code.target, CpuTarget)
        self.kernel, self.target, self._memory, self._far = code.kernel, code.target, memory, far
        self._sizes = [*map(hint, launch.sizes)]
        self.title = f"the kernel of step {launch.number} ({code.schedule.tactic})"
        self.key = trial_key(code.target, code.source.name, self._sizes, sum(far.values()).bit_length())

    def make(self) -> tuple[str, Code]:
        code = generate(self.kernel, self.target)
        return code.source.name, code

    def prepare(self, made: Sequence[Code]) -> list[Timed]:
        return [functools.partial(self._time, function) for function in build(list(made), torch.device("cpu"))]

    @functools.cached_property
    def _operands(self) -> tuple[Any, list[tuple[torch.Tensor, torch.Tensor]]]:
        """The tensors of each run, and those that a run updates, with their first values."""
        tensors = [filled(span(x.shape, x.strides), x.buffer.dtype) for x in self._memory]
        updated = {store.buffer for store in self.kernel.stores} & {load.buffer for load in self.kernel.loads}
        saved = [(x, x.clone()) for x, buffer in zip(tensors, self.kernel.buffers, strict=True) if buffer in updated]
        far = [x.buffer.name in self._far for x in self._memory]
        return in_turns(tensors, far, sum(self._far.values()), self.target), saved

    def _time(self, function: Function) -> float:
        turns, saved = self._operands
        for tensor, original in saved:  # Repeated updates could end in subnormal numbers, which are slow.
            tensor.copy_(original)
        words = [*(tensor.data_ptr() for tensor in next(turns)), *self._sizes]
        start = time.perf_counter()
        function(*words)
        return time.perf_counter() - start
