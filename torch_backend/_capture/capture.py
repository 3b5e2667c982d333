"""From Dynamo's graph to a callable, through AOTAutograd, with a way back to eager at every step."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config
from torch._subclasses.fake_tensor import unset_fake_temporarily

from torch_backend._capture.aliases import ReturnedViews
from torch_backend._capture.autograd import (
    DECOMPOSITIONS,
    leave_statistics_uncounted,
    traced_facts,
    tracing_as_eager_runs,
)
from torch_backend._capture.bundle import BackwardCompiler, HeldBackward, HeldCode, bundle_bytes, bundling
from torch_backend._capture.captured import Captured
from torch_backend._capture.direct import Marks, has_subclasses, marks_alone, without_wrapper
from torch_backend._capture.exact_layers import exempt_weights, notices
from torch_backend._capture.fallback import OVERLAP, LazyModule, excuse
from torch_backend._capture.floats import restart_if_floats_are_fixed
from torch_backend._capture.fused_layers import UNFUSED, UNFUSED_ON_THE_CPU
from torch_backend._capture.modes import amend_autograd_function
from torch_backend._capture.overlap import entangled, watch_for
from torch_backend._capture.partition import partition
from torch_backend._capture.preliminaries import prepare_for_capture
from torch_backend._capture.pt2e import pt2e_decompositions
from torch_backend._capture.reach import masking_unused_outputs
from torch_backend._capture.retarget import retarget
from torch_backend._compile import Compiled, compile_graph
from torch_backend._context import Context
from torch_backend._ir.executable import Executable
from torch_backend._ir.graph import EagerCall
from torch_backend._ir.pickling import can_keep_values
from torch_backend._observe import progress
from torch_backend._observe.log import logger
from torch_backend._ops.denormals import keeping_denormals
from torch_backend._ops.overrides import overrides
from torch_backend._ops.usage import Reach
from torch_backend._options import Options
from torch_backend._runtime.collector import collecting_seldom
from torch_backend._runtime.script import Run
from torch_backend._symbolic.guesses import Guess
from torch_backend.errors import Rejected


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
    prepare_for_capture(module, inputs, options)
    return Capture(module, inputs, options, observe).function()


class Capture:
    """With `later`, the result is to be stored: `captured` is its data, and `later` compiles its backward graph."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        options: Options,
        observe: Observer = lambda outcome: None,
        later: BackwardCompiler | None = None,
    ) -> None:
        self._module, self._inputs, self._options, self._observe, self._later = module, inputs, options, observe, later
        self._source: LazyModule = lambda: module
        # Dynamo guards on both.
        self._modes_are_off = not torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled()
        self._may_wait = later is not None and not config.force_non_lazy_backward_lowering
        self._mutated: set[int] = set()
        self._refusal: Exception | None = None
        self._forward: Compiled
        self._marks: Marks | None = None
        self._trained: Any = None
        self._reach: Callable[[], Reach | None] = lambda: None
        self._bundle: bytes | None = None
        self.captured: Captured | None = None
        self.guesses: tuple[Any, ...] = ()  # Those of the forward graph's kernels, in sympy.

    def function(self) -> Callable[..., Any]:
        module = self._module
        restart_if_floats_are_fixed(module)
        examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        backend = aot_autograd(
            inference_compiler=functools.partial(self._compile_forward, "inference"),
            fw_compiler=functools.partial(self._compile_forward, "forward"),
            bw_compiler=self._hold_backward,
            partition_fn=functools.partial(partition, examples),
            decompositions=DECOMPOSITIONS | pt2e_decompositions(),
            keep_inference_input_mutations=True,
        )
        try:
            _refuse_hidden_overrides()
            views = ReturnedViews(module)
            with (
                progress.shown("tracing"),
                collecting_seldom(),
                keeping_denormals(),
                views.bases_returned(),
                tracing_as_eager_runs(),
                bundling(self._take_bundle if self._later else None),
                masking_unused_outputs(self._take_reach),
            ):
                unfused = UNFUSED_ON_THE_CPU if self._options.precision == "float32" else UNFUSED
                compiled = backend(retarget(module, unfused), self._inputs)
        except _Abandoned:
            return module.forward
        except Exception as error:
            if isinstance(error, RestartAnalysis) or error is self._refusal:
                raise
            reason = error if isinstance(error, Rejected) else _untraceable(error)
            if entangled(self._inputs, _changed_in_tracing(examples)):  # With symbolic sizes, it fails before we can.
                reason = Rejected(OVERLAP)
            self._observe(Outcome("inference", module, None, excuse(reason, self._source, self._options)))
            return module.forward
        if self._trained and (reach := self._reach()):
            amend_autograd_function(self._trained, reach)
        executable = self._forward.executable
        sizes = (size for launch in self._forward.launches for size in launch.kernel.sizes)
        self.guesses = tuple(dict.fromkeys(size.expr for size in sizes if isinstance(size, Guess)))
        if self._marks is not None:
            compiled = without_wrapper(self._forward.run, self._marks)
        body = self._bundle if self._marks is None else (executable, self._marks)
        watch = watch_for(examples, self._mutated)
        self.captured = Captured(body, views.links, watch, executable.summary, notices(self._forward.module.graph))
        return self.captured.around(compiled, self._source)

    def _compile_forward(self, phase: str, graph: fx.GraphModule, _: Any) -> HeldCode:
        count = len(self._inputs)
        try:
            with unset_fake_temporarily():
                self._mutated.update(_mutated_inputs(count))
                if entangled(self._inputs, self._mutated):
                    raise Rejected(OVERLAP)
                weights, is_trained = _weight_inputs(), phase != "inference"
                if self._options.precision != "float32":
                    exempt_weights(graph.graph, self._module.graph, weights, is_trained, self._options)
                frozen = weights if self._options.freezing and not is_trained else frozenset()
                self._forward = compiled = compile_graph(graph, Context(self._options), frozen)
        except Exception as error:
            try:
                self._observe(Outcome(phase, graph, None, excuse(error, self._source, self._options)))
            except Exception as refusal:
                self._refusal = refusal
                raise
            raise _Abandoned from error
        self._observe(Outcome(phase, graph, compiled))
        leave_statistics_uncounted(graph)
        calls_torch = any(isinstance(x, EagerCall) for x in compiled.fused.steps)  # Which sees grad mode and autocast.
        if phase == "forward":
            self._trained = traced_facts()
        elif (self._modes_are_off or not calls_torch) and len(compiled.translation.inputs) == count:
            self._marks = None if has_subclasses(self._module) else marks_alone(traced_facts(), count)
        return HeldCode(compiled.executable, compiled.run)

    def _hold_backward(self, graph: fx.GraphModule, _: Any) -> HeldBackward:
        held = HeldBackward(graph, dict(self._forward.translation.orders))
        here = functools.partial(compile_backward, self._source, self._options, self._observe)
        if self._later and self._may_wait and can_keep_values(graph):
            held.attach(self._later, self._source)
            return held
        held.attach(here, self._source)
        # Torch asks early only for our sake. A refusal comes again if the backward pass is ever run.
        with contextlib.suppress(Exception) if self._later else contextlib.nullcontext():
            held.finish()
        return held

    def _take_reach(self, reach: Callable[[], Reach]) -> None:
        self._reach = reach

    def _take_bundle(self, entry: Any) -> None:
        try:
            self._bundle = None if self._marks is not None else bundle_bytes(entry, self._reach())
        except Exception as error:
            logger.info("restride: a graph cannot be stored: %s", error)


def compile_backward(
    source: LazyModule, options: Options, observe: Observer, held: HeldBackward
) -> tuple[Executable | None, Run]:
    graph = held.graph
    try:
        with progress.shown("tracing"), collecting_seldom():
            compiled = compile_graph(graph, Context(options), frozenset(), held.orders)
    except Exception as error:
        observe(Outcome("backward", graph, None, excuse(error, source, options)))
        return None, lambda args: graph(*args)
    observe(Outcome("backward", graph, compiled))
    return compiled.executable, compiled.run


def _untraceable(error: Exception) -> Rejected:
    return Rejected(f"AOTAutograd cannot trace it: {error}".splitlines()[0])


def _refuse_hidden_overrides() -> None:
    """An op with the user's kernel runs in eager by itself, provided that tracing leaves it in the graph."""
    for each in overrides():
        op = each.op
        is_rewritten = op._schema.is_mutable or op.is_view or op in DECOMPOSITIONS or op._can_decompose()
        if not each.is_autocast_rule and (is_rewritten or not each.is_device_kernel):
            raise Rejected(f"{op} has a kernel that is not torch's, and tracing may not keep that op")


def _weight_inputs() -> frozenset[int]:
    """Parameters and buffers, which Dynamo marks as static."""
    facts = traced_facts()
    return frozenset(() if facts is None else facts.static_input_indices)


def _changed_in_tracing(examples: Sequence[Any]) -> list[int]:
    return [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor) and not x.is_inference() and x._version]


def _mutated_inputs(count: int) -> Iterable[int]:
    """Which of the `count` inputs AOTAutograd saw change. If it merged or unpacked some, any may have."""
    facts = traced_facts()
    if facts is None:
        return range(count)
    in_backward = facts.indices_of_inputs_that_requires_grad_with_mutations_in_bw  # Despite the name, any input.
    changes = [info.mutates_data or n in in_backward for n, info in enumerate(facts.input_info)]
    if len(changes) != count:
        return range(count if any(changes) else 0)
    return [n for n in range(count) if changes[n]]
