"""One ATen graph through every stage: lower, fuse, schedule, emit, build."""

import functools
import math
import time
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd import profiler

from torch_backend._emit import python
from torch_backend._graph.fuse import fuse
from torch_backend._graph.memory import plan_memory
from torch_backend._ir.program import Launch, Program
from torch_backend._lower.saved import Orders
from torch_backend._lower.translate import Translation, translate
from torch_backend._observe import log
from torch_backend._observe.origins import Origins
from torch_backend._observe.verify.verifier import verifier
from torch_backend._observe.watch import Watcher, profiled
from torch_backend._options import Options
from torch_backend._runtime import helpers
from torch_backend._runtime.kernels import Loaded, load_kernels
from torch_backend._runtime.library import Function
from torch_backend._target import target_for
from torch_backend.errors import FallbackError

Run = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Compiled:
    """`kernels` are by position in the program's steps. `run` takes a list of arguments, and empties it.

    The last of `watchers`, if there is any, makes a watcher for each run.
    """

    module: fx.GraphModule
    translation: Translation
    program: Program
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
    translation = translate(module, frozen, saved)
    refused = [f"{r.node.target}: {r.reason}" for r in translation.refusals if not r.is_library]
    if options.strict and refused:
        raise FallbackError("restride: strict is set, and these would run in eager: " + "; ".join(refused))

    program = fuse(translation.graph, target_for)
    log.stage("fused program", log.fused_program, translation, program)
    kernels = load_kernels({n: step for n, step in enumerate(program.steps) if isinstance(step, Launch)})
    log.stage("loop nests", log.loop_nests, kernels)
    log.stage("kernel sources", log.sources, kernels)

    named = {*translation.inputs, *translation.constants}
    given = [buffer for buffer in program.memory if buffer.name in named]
    lifetimes = plan_memory(program, given, translation.constants)
    launchers = {number: loaded.launcher for number, loaded in kernels.items()}
    inputs = python.Interface(translation.inputs, translation.prologue, translation.unchecked, translation.returned)
    emit = functools.partial(python.emit, program, inputs, launchers, lifetimes)
    script = emit()
    log.stage("Python script", lambda: script.text)
    log.summary(translation, kernels, time.perf_counter() - start)

    watchers = [verifier(translation, program, kernels)] if options.verify else []
    plain = _load(script, translation, kernels)

    @functools.cache
    def named_for_profiler() -> Run:
        origins, functions = Origins(translation), {}
        for number, step in enumerate(program.steps):
            if isinstance(step, Launch):
                name = f"restride::{origins.name(step)} ({kernels[number].code.schedule.tactic})"
                functions[number] = profiled(name, kernels[number].function)
        return _rebound(plain, functions)

    watched = functools.cache(lambda: _load(emit(watched=True), translation, kernels))

    def run(args: list[Any]) -> Any:
        if watchers:
            watcher = watchers[-1]()
            functions = {n: functools.partial(watcher.launch, n, loaded.function) for n, loaded in kernels.items()}
            return _rebound(watched(), functions, watch=watcher.step)(args)
        return named_for_profiler()(args) if profiler._is_profiler_enabled else plain(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return Compiled(module, translation, program, kernels, script, run, watchers)


def _load(script: python.Script, translation: Translation, kernels: Mapping[int, Loaded]) -> Run:
    scope = {"math": math, "torch": torch, **helpers.NAMES, **translation.constants, **script.constants}
    for number, loaded in kernels.items():
        scope[f"kernel{number}"] = loaded.function
        scope[f"fail{number}"] = helpers.Failures(loaded.code.kernel.failures)
    exec(compile(script.text, "<restride>", "exec"), scope)
    return scope["run"]


def _rebound(run: Run, functions: Mapping[int, Function], **names: Any) -> Run:
    """The same script, launching through other functions."""
    names |= {f"kernel{number}": function for number, function in functions.items()}
    return types.FunctionType(run.__code__, run.__globals__ | names)
