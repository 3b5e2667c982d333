"""One ATen graph through every stage: lower, fuse, linearize, schedule, emit, build. `_capture/` calls it."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from torch_backend._choices import picking
from torch_backend._context import Context
from torch_backend._graph.fuse import fuse
from torch_backend._graph.linearize import linearize
from torch_backend._graph.split_kernels import split_kernels
from torch_backend._ir.executable import Executable, Launched
from torch_backend._ir.graph import BoundKernel, EagerCall, FusedGraph, FusedKernel
from torch_backend._ir.program import Program
from torch_backend._lower.precision import narrow
from torch_backend._lower.repeats import share_repeated_codes
from torch_backend._lower.saved import Orders
from torch_backend._lower.translate import Translation, translate
from torch_backend._observe import log, progress, stages
from torch_backend._observe.origins import Origins
from torch_backend._observe.verify.verifier import verifier
from torch_backend._observe.watch import Watcher
from torch_backend._ops.denormals import keeping_denormals
from torch_backend._runtime.cpu import with_runtime
from torch_backend._runtime.kernels import Code, Loaded, build, generate, stored_form
from torch_backend._runtime.link import link
from torch_backend._runtime.python import Script, print_program
from torch_backend._runtime.script import Loader, Run
from torch_backend._runtime.settings import tuning_seconds
from torch_backend._tune.kernel_trials import tune_kernels
from torch_backend._tune.operands import has_traced_sizes
from torch_backend._tune.product_trials import measured_form
from torch_backend.errors import FallbackError

Part = tuple[Translation, FusedGraph]  # The graph, or the body of a branch or a loop in it.


@dataclass(frozen=True)
class Generated:
    """What each stage before the build made. `codes` are by launch number, and the `executable` has no code yet."""

    module: fx.GraphModule
    translation: Translation
    fused: FusedGraph
    bodies: list[Part]
    launches: list[BoundKernel]
    codes: dict[int, Code]
    executable: Executable

    @property
    def program(self) -> Program:
        return self.executable.program

    @property
    def script(self) -> Script:
        return print_program(self.program)


@dataclass(frozen=True)
class Compiled(Generated):
    """`run` takes a list of arguments, and empties it. The last of `watchers`, if any, makes a watcher for each run."""

    kernels: dict[int, Loaded]
    run: Run
    watchers: list[Callable[[], Watcher]]


@keeping_denormals()
def generate_graph(
    module: fx.GraphModule, context: Context, frozen: frozenset[int] = frozenset(), saved: Orders | None = None
) -> Generated:
    """`frozen` and `saved` are as for `translate`."""
    if context.options.precision != "float32" and frozen:
        inputs = module.graph.find_nodes(op="placeholder")
        narrow(module, [inputs[n] for n in sorted(frozen)], context.options)
    share_repeated_codes(module)
    log.stage("ATen graph", lambda: module.print_readable(print_output=False, include_stride=True))
    progress.doing(f"fusing {len(module.graph.nodes)} ops")

    start, budget = time.monotonic(), tuning_seconds() if context.options.max_autotune else 0
    sized = bool(budget) and has_traced_sizes(module)
    excerpts = functools.partial(_generate_excerpt, context)
    forms = functools.partial(measured_form, excerpts, start + budget / 2) if sized else None
    translation = translate(module, context, frozen, saved, forms)
    refused = [f"{r.node.target}: {r.reason}" for r in translation.refusals if not r.is_library]
    if context.options.strict and refused:
        raise FallbackError("restride: strict is set, and these would run in eager: " + "; ".join(refused))

    parts: list[Part] = []
    fused = _fuse_with_bodies(translation, context, parts)
    log.stage("fused program", stages.fused_program, translation, fused)

    linearized = linearize(fused)
    program, kernels = linearized.program, linearized.kernels
    codes = _generate_kernels(kernels, context)
    if budget:
        codes = tune_kernels([graph for _, graph in parts], kernels, codes, sized, start + budget)
    log.stage("loop nests", stages.loop_nests, kernels, codes)
    log.stage("kernel sources", stages.sources, kernels, codes)
    log.stage("Python script", lambda: print_program(program).text)

    launches = {number: launch for part in parts for number, launch in _launches(*part, codes).items()}
    executable = Executable(program, linearized.constants, launches, {}, stages.counts(translation, len(codes)))
    return Generated(module, translation, fused, parts[1:], kernels, codes, executable)


def compile_graph(
    module: fx.GraphModule, context: Context, frozen: frozenset[int] = frozenset(), saved: Orders | None = None
) -> Compiled:
    start = time.perf_counter()
    made = generate_graph(module, context, frozen, saved)
    kernels = _load_kernels(made.launches, made.codes)
    code = with_runtime({x.code.source.name: stored_form(x) for x in kernels.values()})
    executable = replace(made.executable, code=code)
    functions = {number: loaded.function for number, loaded in kernels.items()}
    plain = link(executable, functions)
    log.summary("compiled a graph", time.perf_counter() - start, executable.summary)

    @functools.cache
    def watched() -> Callable[..., Any]:
        return Loader(executable, functions).load(linearize(made.fused, joined=False).program, "watched")

    watchers = [verifier(made.translation, made.fused, kernels)] if context.options.verify else []

    def run(args: list[Any]) -> Any:
        if not watchers:
            return plain(args)
        watcher = watchers[-1]()
        return watched()(args, watcher.launch, watcher.step)

    run._boxed_call = True  # type: ignore[attr-defined]
    return Compiled(**vars(replace(made, executable=executable)), kernels=kernels, run=run, watchers=watchers)


def _generate_excerpt(
    context: Context, module: fx.GraphModule, frozen: frozenset[int]
) -> tuple[str, Callable[[], Run]]:
    """A graph that is only timed, and so is left out of the log."""
    made = linearize(_fuse_with_bodies(translate(module, context, frozen), context, []))
    with picking({}):  # The kernels' own choices are timed later, in the real graph.
        codes = _generate_kernels(made.kernels, context)

    def load() -> Run:
        functions = {number: loaded.function for number, loaded in _load_kernels(made.kernels, codes).items()}
        launches = {number: Launched(code.source.name, "cpu", "", ()) for number, code in codes.items()}
        return link(Executable(made.program, made.constants, launches, {}, ()), functions)

    return repr((made.program, [code.source.name for code in codes.values()])), load


def _fuse_with_bodies(translation: Translation, context: Context, parts: list[Part]) -> FusedGraph:
    """Adds to `parts`, whose steps are numbered in that order."""
    fused = split_kernels(fuse(translation.graph, context.target))
    steps = list(fused.steps)
    parts.append((translation, fused := replace(fused, steps=steps, first=sum(len(x.steps) for _, x in parts))))
    bodies = {id(body.graph): _fuse_with_bodies(body, context, parts) for body in translation.bodies}
    for number, step in enumerate(steps if bodies else ()):
        if isinstance(step, EagerCall):
            steps[number] = replace(step, args=tuple(bodies.get(id(arg), arg) for arg in step.args))
    return fused


def _generate_kernels(launches: Sequence[BoundKernel], context: Context) -> dict[int, Code]:
    """Equal kernels are scheduled and printed once."""
    distinct = dict.fromkeys((launch.kernel, launch.device) for launch in launches)
    codes = {}
    for count, (kernel, device) in enumerate(distinct, 1):
        progress.doing(f"scheduling kernel {count} of {len(distinct)}")
        codes[kernel, device] = generate(kernel, context.target(device))
    return {launch.number: codes[launch.kernel, launch.device] for launch in launches}


def _launches(translation: Translation, fused: FusedGraph, codes: Mapping[int, Code]) -> dict[int, Launched]:
    origins, launches = Origins(translation), {}
    for number, step in enumerate(fused.steps, fused.first):
        if isinstance(step, FusedKernel):
            code = codes[number]
            label = f"restride::{origins.name(step)} ({code.schedule.tactic})"
            failures = tuple((failure.kind, failure.message) for failure in code.kernel.failures)
            launches[number] = Launched(code.source.name, str(step.device), label, failures)
    return launches


def _load_kernels(launches: Sequence[BoundKernel], codes: Mapping[int, Code]) -> dict[int, Loaded]:
    loaded: dict[int, Loaded] = {}
    for device in dict.fromkeys(launch.device for launch in launches):
        there = [launch for launch in launches if launch.device == device]
        distinct = {launch.kernel: codes[launch.number] for launch in there}
        progress.doing(f"building {len(distinct)} kernels")
        functions = dict(zip(distinct, build(list(distinct.values()), device), strict=True))
        loaded |= {launch.number: Loaded(codes[launch.number], functions[launch.kernel]) for launch in there}
    return loaded
