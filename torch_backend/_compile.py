"""One ATen graph through every stage: lower, fuse, linearize, schedule, emit, build. `_capture/` calls it."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd import profiler

from torch_backend._emit import python
from torch_backend._graph.fuse import fuse
from torch_backend._graph.linearize import linearize
from torch_backend._graph.long_reductions import split_long_reductions
from torch_backend._ir.graph import FusedGraph
from torch_backend._ir.program import Program
from torch_backend._lower.saved import Orders
from torch_backend._lower.translate import Translation, translate
from torch_backend._observe import log
from torch_backend._observe.verify.verifier import verifier
from torch_backend._observe.watch import Watcher, named_for_profiler
from torch_backend._options import Options
from torch_backend._runtime.kernels import Loaded, build, generate
from torch_backend._runtime.script import Run, load_script, with_launchers
from torch_backend._target import target_for
from torch_backend.errors import FallbackError


@dataclass(frozen=True)
class Compiled:
    """What each stage made. `kernels` are by launch number. `run` takes a list of arguments, and empties it.

    The last of `watchers`, if there is any, makes a watcher for each run.
    """

    module: fx.GraphModule
    translation: Translation
    fused: FusedGraph
    program: Program
    constants: Mapping[str, Any]
    kernels: dict[int, Loaded]
    script: python.Script
    run: Run
    watchers: list[Callable[[], Watcher]]


def compile_graph(
    module: fx.GraphModule, options: Options, frozen: frozenset[int] = frozenset(), saved: Orders | None = None
) -> Compiled:
    """`frozen` and `saved` are as for `translate`."""
    start = time.perf_counter()
    log.stage("ATen graph", lambda: module.print_readable(print_output=False, include_stride=True))

    translation = translate(module, frozen, saved, options.winograd)
    refused = [f"{r.node.target}: {r.reason}" for r in translation.refusals if not r.is_library]
    if options.strict and refused:
        raise FallbackError("restride: strict is set, and these would run in eager: " + "; ".join(refused))

    fused = split_long_reductions(fuse(translation.graph, target_for), target_for)
    log.stage("fused program", log.fused_program, translation, fused)

    program, constants = linearize(fused)  # Plain data, from which all the rest follows.
    kernels = load_kernels(program)
    log.stage("loop nests", log.loop_nests, kernels)
    log.stage("kernel sources", log.sources, kernels)

    script = python.emit(program)
    log.stage("Python script", lambda: script.text)
    log.summary(translation, kernels, time.perf_counter() - start)

    plain = load_script(script, constants, kernels)

    @functools.cache
    def stepwise(watched: bool) -> Run:
        return load_script(python.emit(linearize(fused, in_runs=False)[0], watched), constants, kernels)

    profiled = functools.cache(lambda: with_launchers(stepwise(False), named_for_profiler(translation, fused, kernels)))
    watchers = [verifier(translation, fused, kernels)] if options.verify else []

    def run(args: list[Any]) -> Any:
        if watchers:
            watcher = watchers[-1]()
            functions = {n: functools.partial(watcher.launch, n, loaded.function) for n, loaded in kernels.items()}
            return with_launchers(stepwise(True), functions, watch=watcher.step)(args)
        return profiled()(args) if profiler._is_profiler_enabled else plain(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return Compiled(module, translation, fused, program, constants, kernels, script, run, watchers)


def load_kernels(program: Program) -> dict[int, Loaded]:
    """The code of each launch, by its number. Equal kernels are scheduled, printed and built once."""
    launches = program.launches
    loaded: dict[int, Loaded] = {}
    for place in dict.fromkeys(launch.device for launch in launches):
        device, there = torch.device(place.name), [launch for launch in launches if launch.device == place]
        target = target_for(device)
        codes = {kernel: generate(kernel, target) for kernel in dict.fromkeys(launch.kernel for launch in there)}
        functions = dict(zip(codes, build(list(codes.values()), target, device), strict=True))
        loaded |= {launch.number: Loaded(codes[launch.kernel], launch, functions[launch.kernel]) for launch in there}
    return loaded
