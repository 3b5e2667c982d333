"""From Dynamo's graph to a callable, through AOTAutograd, with a way back to eager at every step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.multiprocessing.reductions import StorageWeakRef

import torch_backend.lower  # noqa: F401 - fills the rule table.
from torch_backend.errors import BuildError, FallbackError, Rejected, RestrideError, warn
from torch_backend.frontend.autograd import DECOMPOSITIONS, partition
from torch_backend.frontend.compile import Compiled, compile_graph
from torch_backend.frontend.overlap import guarded
from torch_backend.frontend.retarget import retarget
from torch_backend.options import Options

_warned: set[str] = set()


@dataclass(frozen=True)
class Outcome:
    """What became of one graph: compiled, or left to eager as a whole for a reason."""

    phase: str
    module: fx.GraphModule
    compiled: Compiled | None
    reason: str = ""


Observer = Callable[[Outcome], None]


def capture(module: fx.GraphModule, inputs: Sequence[Any], options: Options, observe: Observer) -> Callable[..., Any]:
    def leave_to_eager(phase: str, graph: fx.GraphModule, error: Exception, ours: bool) -> None:
        reason = str(error).strip() or type(error).__name__
        if isinstance(error, RestrideError) and not isinstance(error, BuildError):
            raise error
        if not isinstance(error, Rejected) and ours:
            if options.strict:
                raise error
            _warn_once(reason if isinstance(error, BuildError) else f"{type(error).__name__}: {reason} (a bug of ours)")
        elif options.strict:
            raise FallbackError(f"restride: strict is set, and a whole graph would run in eager: {reason}") from error
        observe(Outcome(phase, graph, None, reason))

    raised: list[Exception] = []

    def compiler(phase: str) -> Callable[..., Any]:
        def compile_aten(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            try:
                with unset_fake_temporarily():
                    compiled = compile_graph(graph, options, _frozen_inputs(options, phase))
            except Exception as error:
                raised.append(error)
                leave_to_eager(phase, graph, error, ours=True)
                return _boxed(graph)
            observe(Outcome(phase, graph, compiled))
            return compiled.run

        return compile_aten

    backend = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    mutated = _mutated_inputs(module)
    try:
        if _share_storage(inputs, mutated):
            raise Rejected("an input that the graph changes shares memory with another input")
        compiled = backend(retarget(module), inputs)
    except TensorifyScalarRestartAnalysis:
        raise
    except Exception as error:
        if error in raised:
            raise
        reason = Rejected(f"AOTAutograd cannot trace it: {error}".splitlines()[0])
        leave_to_eager(
            "inference", module, error if isinstance(error, Rejected | RestrideError) else reason, ours=False
        )
        return module.forward
    return guarded(compiled, module.forward, mutated) if mutated and len(inputs) > 1 else compiled


def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warn(f"running in eager. {reason}")


def _boxed(graph: fx.GraphModule) -> Callable[..., Any]:
    def run(args: list[Any]) -> Any:
        return graph(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _frozen_inputs(options: Options, phase: str) -> frozenset[int]:
    """Parameters and buffers, which Dynamo marks as static."""
    context = torch._guards.TracingContext.try_get()
    if not options.freezing or phase != "inference" or context is None or context.fw_metadata is None:
        return frozenset()
    return frozenset(context.fw_metadata.static_input_indices)


def _mutated_inputs(module: fx.GraphModule) -> list[int]:
    """Dynamo has run the graph on these fake tensors, which counted the changes made to them."""
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor) and (x.is_inference() or x._version)]


def _share_storage(inputs: Sequence[Any], mutated: Sequence[int]) -> bool:
    dense = {n: x for n, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.layout == torch.strided}
    storages = {n: StorageWeakRef(x.untyped_storage()) for n, x in dense.items()} if mutated else {}
    return any(
        n != other and storages.get(n) == storages[other] for n in mutated if n in storages for other in storages
    )
