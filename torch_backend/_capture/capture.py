"""From Dynamo's graph to a callable, through AOTAutograd, with a way back to eager at every step."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._subclasses.fake_tensor import unset_fake_temporarily

from torch_backend._capture.aliases import ReturnedViews
from torch_backend._capture.autograd import DECOMPOSITIONS, traced_facts, tracing_as_eager_runs
from torch_backend._capture.direct import without_wrapper
from torch_backend._capture.modes import amend_autograd_function, unless_dual, unless_transformed
from torch_backend._capture.overlap import entangled, guarded
from torch_backend._capture.partition import partition
from torch_backend._capture.retarget import retarget
from torch_backend._compile import Compiled, compile_graph
from torch_backend._observe.log import logger
from torch_backend._observe.origins import lines_of
from torch_backend._options import Options
from torch_backend.errors import BuildError, FallbackError, Rejected, RestrideError, warn

_OVERLAP = "an input that the graph changes shares memory with another input"
_DUAL = "an input carries a forward-mode tangent"
_TRANSFORMED = "its backward pass is given batched gradients or forward-mode tangents"
_warned: set[str] = set()


@dataclass(frozen=True)
class Outcome:
    """What became of one graph: compiled, or left to eager as a whole for a reason."""

    phase: str
    module: fx.GraphModule
    compiled: Compiled | None
    reason: str = ""


Observer = Callable[[Outcome], None]


class _Abandoned(Exception):
    """Leaves AOTAutograd once a graph's fate has been settled and reported."""


def capture(module: fx.GraphModule, inputs: Sequence[Any], options: Options, observe: Observer) -> Callable[..., Any]:
    mutated: set[int] = set()
    raised: list[Exception] = []
    direct: list[Callable[..., Any] | None] = []
    trained: list[Any] = []
    orders: dict[str, tuple[int, ...]] = {}
    modes_are_off = not torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled()  # Dynamo guards on both.
    place = _place_of(module)
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]

    def compiler(phase: str) -> Callable[..., Any]:
        def compile_aten(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            saved = orders if phase == "backward" else None
            try:
                with unset_fake_temporarily():
                    if phase != "backward":
                        mutated.update(_mutated_inputs(len(inputs)))
                        if entangled(inputs, mutated):
                            raise Rejected(_OVERLAP)
                    compiled = compile_graph(graph, options, _frozen_inputs(options, phase), saved)
            except Exception as error:
                try:
                    _leave_to_eager(phase, graph, place, error, options, observe)
                except Exception as refusal:
                    raised.append(refusal)
                    raise
                if phase != "backward":
                    raise _Abandoned from error
                return _boxed(graph)
            observe(Outcome(phase, graph, compiled))
            orders.update(compiled.translation.orders)
            calls_torch = len(compiled.kernels) < len(compiled.fused.steps)  # Which sees grad mode and autocast.
            if phase == "inference" and (modes_are_off or not calls_torch):
                direct.append(without_wrapper(compiled, len(inputs)))
            if phase == "forward":
                trained.append(traced_facts())
            if phase == "backward":
                return unless_transformed(compiled.run, _announced(graph, place, _TRANSFORMED), graph.graph)
            return compiled.run

        return compile_aten

    backend = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=functools.partial(partition, examples),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    try:
        views = ReturnedViews(module)
        with views.bases_returned(), tracing_as_eager_runs():
            compiled = backend(retarget(module), inputs)
    except _Abandoned:
        return module.forward
    except Exception as error:
        if isinstance(error, RestartAnalysis) or error in raised:
            raise
        reason = Rejected(f"AOTAutograd cannot trace it: {error}".splitlines()[0])
        if entangled(inputs, _changed_in_tracing(examples)):  # With symbolic sizes, it fails before we can refuse.
            reason = Rejected(_OVERLAP)
        _leave_to_eager("inference", module, place, reason, options, observe)
        return module.forward
    for facts in trained:
        amend_autograd_function(facts)
    compiled = views.linked(direct[0] if direct and direct[0] else compiled)
    compiled = guarded(compiled, _announced(module, place, _OVERLAP), examples, mutated)
    return unless_dual(compiled, _announced(module, place, _DUAL))


def _leave_to_eager(
    phase: str, graph: fx.GraphModule, place: str, error: Exception, options: Options, observe: Observer
) -> None:
    """Report why a graph is not compiled, or raise if the user must act: under `strict`, or for a bad setting."""
    reason = str(error).strip() or type(error).__name__
    if isinstance(error, Rejected):
        if options.strict:
            raise FallbackError(f"restride: strict is set, and a whole graph would run in eager: {reason}") from error
        _warn_once(reason, place)
    elif options.strict or (isinstance(error, RestrideError) and not isinstance(error, BuildError)):
        raise error
    else:
        _warn_once(reason if isinstance(error, BuildError) else f"{type(error).__name__}: {reason} (a bug of ours)")
    observe(Outcome(phase, graph, None, reason))


def _announced(graph: fx.GraphModule, place: str, reason: str) -> Callable[..., Any]:
    """For the calls that a compiled graph cannot serve."""

    def run(*args: Any) -> Any:
        _warn_once(reason, place)
        return graph.forward(*args)

    return run


def _place_of(module: fx.GraphModule) -> str:
    lines = lines_of(module.graph.nodes)
    return f"The graph at {lines[0].file}:{lines[0].number}: " if lines else ""


def _warn_once(reason: str, place: str = "") -> None:
    if (message := f"running in eager. {place}{reason}") not in _warned:
        _warned.add(message)
        if reason == _OVERLAP:  # Such inputs are supported, and must still work where warnings are errors.
            logger.warning("restride: %s", message)
        else:
            warn(message)


def _boxed(graph: fx.GraphModule) -> Callable[..., Any]:
    def run(args: list[Any]) -> Any:
        return graph(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _frozen_inputs(options: Options, phase: str) -> frozenset[int]:
    """Parameters and buffers, which Dynamo marks as static."""
    facts = traced_facts()
    if not options.freezing or phase != "inference" or facts is None:
        return frozenset()
    return frozenset(facts.static_input_indices)


def _changed_in_tracing(examples: Sequence[Any]) -> list[int]:
    return [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor) and not x.is_inference() and x._version]


def _mutated_inputs(count: int) -> Iterable[int]:
    """Which of the `count` inputs AOTAutograd saw change. If it merged or unpacked some, any may have."""
    facts = traced_facts()
    if facts is None:
        return range(count)
    changes = [info.mutates_data for info in facts.input_info]
    if len(changes) != count:
        return range(count if any(changes) else 0)
    return [n for n in range(count) if changes[n]]
