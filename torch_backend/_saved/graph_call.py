"""One saved graph, for inputs of one set of sizes: their layouts, their overlaps, and the model's state."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd.graph import increment_version

from torch_backend._capture.overlap import overlap
from torch_backend._runtime.conform import as_traced
from torch_backend._runtime.script import Run
from torch_backend._saved.argument_edits import apply_edits
from torch_backend._saved.compiled_variant import CompiledVariant, Effects
from torch_backend._saved.domain import dense_like, evaluate
from torch_backend._saved.loaded_state import LoadedState
from torch_backend._saved.loaded_weights import LoadedWeights, WeightNumber
from torch_backend._saved.returned_views import moved_view
from torch_backend._saved.trees import assembler

_CPU = torch.device("cpu")


class Shortcut(NamedTuple):
    """Both take the inputs. `applies` is Dynamo's native guard: it compares each tensor's type, dtype, device, sizes,
    strides and `requires_grad`, and its dispatch keys together with the thread's. It does not see dispatch modes."""

    applies: Callable[..., bool]
    call: Callable[..., Any]


class GraphCall:
    """Positions are among the graph's arguments: its weights, and then its inputs.

    `eager` gives the graph as a function, and the weights that its last outputs replace.
    """

    def __init__(
        self,
        graph: Mapping[str, Any],
        symbols: Mapping[str, int],
        weights: LoadedWeights,
        compiled: tuple[Run, CompiledVariant] | None,
        eager: Callable[[], Any],
    ) -> None:
        self._symbols, self._eager = [*symbols.values()], eager
        self._numbers, self._assemble = graph["weights"], assembler(graph["results"])
        self._described = weights.described
        self._edits = graph.get("edits", ())
        self._edited_items = [assembler(edit["items"]) for edit in self._edits]
        count = len(self._numbers)
        self._layouts = {n: layout_of(x, symbols) for n, x in enumerate(graph["inputs"], count) if "dtype" in x}
        self._run = compiled[0] if compiled else None
        self._effects = compiled[1].effects if compiled else _assumed_effects(graph)
        self._calls_torch = not compiled or compiled[1].calls_torch
        self._views = [(n, x.base, x.maker(symbols)) for n, x in self._effects.views.items() if x.is_known]
        exposed = {*self._effects.assigned, *(view.base for view in self._effects.views.values())}
        self._exposed = [n for n in exposed if n < count]
        # A program's weights are the state's, or the same in every call.
        self._own = {n: x for n, x in enumerate(self._numbers) if self._described[x]["changes"] or n in exposed}
        read = compiled[1].weights_read if compiled else ()
        self._weights = [
            weights.tensor(number) if n in read and n not in self._own else WeightNumber(number)
            for n, number in enumerate(self._numbers)
        ]

    def __call__(self, state: LoadedState, inputs: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
        """`inputs` are the leaves of the caller's `arguments`."""
        with state.lock if state.tensors else contextlib.nullcontext():
            outputs, assigned = self._run_any_layout(state, [*self._weights_of(state), *inputs])
            for n, x in zip(assigned, outputs[len(outputs) - len(assigned) :], strict=True):
                state.assign(self._numbers[n], x)
        if self._edits:
            outputs += apply_edits(arguments, self._edits, [assemble(outputs) for assemble in self._edited_items])
        return self._assemble(outputs)

    def _weights_of(self, state: LoadedState) -> list[Any]:
        weights = [*self._weights]
        for n, number in self._own.items():
            weights[n] = state.tensor(number)
        if self._exposed:
            state.share(weights[n] for n in self._exposed)
        return weights

    def shortcut(self, state: LoadedState, inputs: Sequence[Any]) -> "Shortcut | None":
        """For inputs like these, with which a call has just succeeded. None unless its program is all it needs."""
        if self._run is None or self._edits or self._effects.unsettled or state.tensors:
            return None
        for n, x in enumerate(inputs, len(self._numbers)):
            if type(x) is not torch.Tensor or x.requires_grad or as_traced(x, *self._layouts[n], _CPU, "") is not x:
                return None
        run, assemble = self._run, self._assemble
        fixed = [*self._symbols, *self._weights]

        def call(*inputs: Any) -> Any:
            return assemble(run([*fixed, *inputs]))

        def call_in_inference(*inputs: Any) -> Any:
            with torch.no_grad(), torch._C._DisableAutocast():
                return call(*inputs)

        guards = TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return Shortcut(guards.check, call_in_inference if self._calls_torch else call)

    def _run_any_layout(self, state: LoadedState, given: list[Any]) -> tuple[list[Any], Sequence[int]]:
        """The outputs, and the positions of the weights that the last of them replace."""
        layouts, changed = self._layouts, self._effects.changed
        if state.shared:  # These are like inputs: they may overlap others, and an assigned one may have any strides.
            shared = {n: number for n, number in enumerate(self._numbers) if number in state.shared}
            for n, number in shared.items():
                given[n] = state.tensor(number)
            layouts = layouts | {n: _weight_layout(self._described[number]) for n, number in shared.items()}
        if not changed.isdisjoint(layouts) and overlap((given[n], n in changed) for n in layouts):
            return self._run_eager(state, given)  # Kernels take what they change to lie apart from the rest.
        laid_out, copied = [*given], []
        for n, layout in layouts.items():
            laid_out[n] = as_traced(given[n], *layout, _CPU, "An input")
            if laid_out[n] is not given[n]:
                copied.append(n)
        if not self._effects.layout_bound.isdisjoint(copied):
            return self._run_eager(state, given)
        outputs, assigned = self._run_saved_layout(state, laid_out)
        for n in copied:
            if n in changed:
                given[n].copy_(laid_out[n])
            outputs = [moved_view(x, laid_out[n], given[n]) if _is_alias(x, laid_out[n]) else x for x in outputs]
        return outputs, assigned

    def _run_saved_layout(self, state: LoadedState, arguments: list[Any]) -> tuple[list[Any], Sequence[int]]:
        # A tracer would not see kernels, and would take their results for empty tensors.
        if self._run is None or torch._C._is_tracing() or _is_making_a_graph():
            return self._run_eager(state, arguments)
        outputs = [*self._run([*self._symbols, *arguments])]
        if self._effects.changed:
            increment_version([arguments[n] for n in self._effects.changed])
        for n, base, make in self._views:
            outputs[n] = make(arguments[base])
        return outputs, self._effects.assigned

    def _run_eager(self, state: LoadedState, arguments: list[Any]) -> tuple[list[Any], Sequence[int]]:
        forward, assigned = self._eager()
        arguments = [state.tensor(x.number) if isinstance(x, WeightNumber) else x for x in arguments]
        outputs = [*forward(*arguments)]
        state.share([*outputs, *(arguments[n] for n in assigned)])
        return outputs, assigned


def layout_of(described: Mapping[str, Any], symbols: Mapping[str, int]) -> tuple[Any, Any, torch.dtype]:
    shape = tuple(evaluate(size, symbols) for size in described["sizes"])
    return shape, tuple(dense_like(shape, described["order"])), getattr(torch, described["dtype"])


def _weight_layout(described: Mapping[str, Any]) -> tuple[Any, Any, torch.dtype]:
    return tuple(described["shape"]), tuple(described["strides"]), getattr(torch, described["dtype"])


def _assumed_effects(graph: Mapping[str, Any]) -> Effects:
    """For a graph without kernels. It may change any weight, and running it shows what it returns and assigns."""
    count = len(graph["weights"])
    changed = frozenset((*range(count), *(count + n for n in graph["changed_inputs"])))
    return Effects(changed, {}, (), frozenset(count + n for n in graph.get("layout_bound_inputs", ())))


def _is_making_a_graph() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def _is_alias(x: Any, y: torch.Tensor) -> bool:
    return isinstance(x, torch.Tensor) and torch._C._is_alias_of(x, y)  # type: ignore[attr-defined]
