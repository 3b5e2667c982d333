"""Which values each kernel is compared on, and the watcher that compares them.

A kernel is judged on what it really read. Its excerpt of the ATen graph runs in eager, starting from the values
that earlier steps produced, so rounding never builds up along a model and random numbers are drawn only once.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_backend._graph.group import expansion
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, Memory, Opaque, Operand, touched
from torch_backend._ir.view import Computed, Read, Stored, View
from torch_backend._lower.complexes import is_complex
from torch_backend._lower.nodes import is_library
from torch_backend._lower.translate import Translation
from torch_backend._observe.lines import lines_of
from torch_backend._observe.origins import Origins, copied_from
from torch_backend._observe.verify.repro import write_repro
from torch_backend._observe.verify.tolerance import compare
from torch_backend._observe.watch import Watcher, unobserved
from torch_backend._runtime.kernels import Loaded
from torch_backend._symbolic.extents import value_of
from torch_backend._symbolic.index import Index, dot
from torch_backend._symbolic.layout import linear_form
from torch_backend.errors import VerificationError

aten = torch.ops.aten


@dataclass(frozen=True)
class _Check:
    """`excerpt` takes the values of `operands`, and returns what should be in each of `results`."""

    excerpt: fx.GraphModule
    operands: list[Any]
    results: list[Memory]
    nodes: list[fx.Node]


def verifier(translation: Translation, fused: FusedGraph, kernels: Mapping[int, Loaded]) -> Callable[[], Watcher]:
    return functools.partial(_Verifier, _Plan(translation, fused, kernels))


class _Plan:
    """`places` has where each value that excerpts may start from lies, and after which step; -1 for an input."""

    def __init__(self, translation: Translation, fused: FusedGraph, kernels: Mapping[int, Loaded]) -> None:
        self.translation, self.fused, self.kernels = translation, fused, kernels
        self.origins = Origins(translation)
        self.places: dict[View | Opaque, tuple[int, Operand | Opaque]] = {}
        self.checks: dict[int, _Check] = {}
        launches = {n: step for n, step in enumerate(fused.steps) if isinstance(step, FusedKernel)}
        self.overwritten = {store.buffer for launch in launches.values() for store in launch.kernel.stores}
        self.overwritten |= {
            step.results[0][1].buffer for step in fused.steps if isinstance(step, EagerCall) and step.into
        }
        self._note_eager_values()
        finished = {view: n for n, launch in launches.items() for view in launch.stored}  # The last part's launch.
        for number, launch in launches.items():
            stored = {
                v: m for v, m in launch.stored.items() if finished[v] == number and m.buffer in launch.kernel.buffers
            }
            results = [(source, memory) for view, memory in stored.items() if (source := self._result_in(view))]
            if check := self._check(number, results):
                self.checks[number] = check
            for view, memory in results:
                self.places.setdefault(view, (number, Operand(memory)))
        self.last_use = {operand: n for n, check in self.checks.items() for operand in check.operands}

    def _note_eager_values(self) -> None:
        """Inputs, and those results of eager calls that are still there when the next step begins."""
        steps = self.fused.steps
        ready = dict.fromkeys([*self.translation.inputs, *self.fused.signature.constants], -1)
        made: dict[str, int] = {}
        for number, step in enumerate(steps):
            used = [buffer.name for buffer in touched(step)]
            used += (
                [leaf.name for leaf in step.inputs if isinstance(leaf, Opaque)] if isinstance(step, EagerCall) else []
            )
            ready |= {name: made[name] for name in used if name in made}
            if isinstance(step, EagerCall):
                names = [step.name, *(binding.name for binding in step.bindings)]
                names += [memory.buffer.name for _, memory in step.results]
                made |= dict.fromkeys(names, number)
        for view, (node, _) in self.origins.results.items():
            if any(map(self.origins.is_folded, node.users)):  # Its memory holds its user's result.
                continue
            if isinstance(view, Stored) or is_library(node.target) or self.origins.is_folded(node):
                if (place := self._left_by_eager(view)) and place.memory.buffer.name in ready:
                    self.places[view] = ready[place.memory.buffer.name], place
        for value in self.translation.values.values():
            if isinstance(value, Opaque) and value.name in ready:
                self.places[value] = ready[value.name], value

    def _left_by_eager(self, view: View) -> Operand | None:
        """None if a kernel finishes the library's result. The excerpt then repeats the whole op."""
        if 0 in view.shape and not isinstance(view, Stored):
            return None
        read = view[view.own_indices]
        while isinstance(read, Read) and isinstance(read.view, Computed):
            read = expansion(read)
        if not (isinstance(read, Read) and isinstance(read.view, Stored)):
            return None
        memory = self.translation.graph.memory_of[read.view]
        if read.view is view:
            return Operand(memory)
        form = linear_form(dot(read.indices, memory.strides), view.own_indices)
        return form and Operand(memory, (view.shape, *form))

    def _result_in(self, view: View | None) -> View | None:
        """A value from inside a rule, such as a softmax's maximum, is judged with the kernel that finishes the op."""
        while view is not None and view not in self.origins.results:
            view = copied_from(view)
        return view

    def _check(self, number: int, results: Sequence[tuple[View, Memory]]) -> _Check | None:
        wanted = [(*self.origins.results[view], memory) for view, memory in results]
        if not wanted:
            return None
        values, needed, operands = self.translation.values, set(), {}
        pending = [node for node, _, _ in wanted]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                if self._is_known(values[node], number):
                    operands[node] = values[node]
                else:
                    pending += node.all_input_nodes
        ordered = [node for node in values if node in needed]
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in ordered if node in operands}
        for node, copy in copies.items():
            copy.meta["val"] = node.meta.get("val")
        given = [operands[node] for node in copies]
        for node in ordered:
            if node not in operands:
                copies[node] = _for_any_layout(graph.node_copy(node, copies.__getitem__))
        outputs = [
            copies[node] if position is None else graph.call_function(operator.getitem, (copies[node], position))
            for node, position, _ in wanted
        ]
        for n, (node, position, _) in enumerate(wanted):
            if is_complex(node.meta["val"] if position is None else node.meta["val"][position]):
                outputs[n] = graph.call_function(aten.view_as_real.default, (outputs[n],))
        graph.output(tuple(outputs))
        computed = [node for node in ordered if node not in operands]
        return _Check(fx.GraphModule({}, graph), given, [memory for _, _, memory in wanted], computed)

    def _is_known(self, value: Any, step: int) -> bool:
        if isinstance(value, View | Opaque):
            return value in self.places and self.places[value][0] < step
        return isinstance(value, int | Index)


def _for_any_layout(node: fx.Node) -> fx.Node:
    """Operands have our strides, which need not be the traced ones. Memory that eager leaves unset, we zero."""
    if node.target in (aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    if "norm_backward" in getattr(node.target, "__name__", ""):  # These read saved statistics as if contiguous.
        with node.graph.inserting_before(node):
            for operand in node.all_input_nodes:
                if isinstance(operand.meta.get("val"), torch.Tensor):
                    node.replace_input_with(operand, node.graph.call_method("contiguous", (operand,)))
    if "empty" in getattr(node.target, "__name__", ""):
        return node.graph.call_function(aten.zeros_like.default, (node,))
    return node


class _Verifier(Watcher):
    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._known: dict[Any, Any] = {}
        self._awaited = {value: place for value, place in plan.places.items() if value in plan.last_use}

    @contextlib.contextmanager
    def step(self, number: int, variables: Mapping[str, Any]) -> Iterator[None]:
        variables = {**self._plan.fused.signature.constants, **variables}
        self._keep(number - 1, variables)
        yield
        if check := self._plan.checks.get(number):
            operands = [
                self._known[operand] if operand in self._plan.places else value_of(operand, variables)
                for operand in check.operands
            ]
            with unobserved():
                self._judge(number, operands, [variables[memory.buffer.name].detach() for memory in check.results])
            for operand in check.operands:
                if self._plan.last_use[operand] == number:
                    self._known.pop(operand, None)
        if number in self._plan.kernels:
            self._keep(number, variables)

    @unobserved()
    def _keep(self, finished: int, variables: Mapping[str, Any]) -> None:
        """Hold on to the values that exist by now, with copies of those whose memory may be used again."""
        for value, (step, place) in list(self._awaited.items()):
            if step <= finished:
                del self._awaited[value]
                if isinstance(place, Opaque):
                    self._known[value] = variables[place.name]
                    continue
                tensor = variables[place.memory.buffer.name].detach()
                if place.geometry:
                    shape, strides, (offset,) = (
                        [value_of(extent, variables) for extent in part]
                        for part in (*place.geometry[:2], place.geometry[2:])
                    )
                    tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
                self._known[value] = (
                    tensor.clone() if step >= 0 or place.memory.buffer in self._plan.overwritten else tensor
                )

    def _judge(self, number: int, operands: list[Any], results: list[torch.Tensor]) -> None:
        plan = self._plan
        check, code, launch = plan.checks[number], plan.kernels[number].code, plan.fused.steps[number]
        assert isinstance(launch, FusedKernel)
        mismatch = compare(check.excerpt, operands, results)
        if mismatch is None:
            return
        dynamic = any(isinstance(extent, Index) for memory in check.results for extent in memory.shape)
        dynamic |= any(isinstance(e, Index) for v in check.operands if isinstance(v, View) for e in v.shape)
        try:
            script = write_repro(check.excerpt, operands, results, mismatch, code.source.text, dynamic)
            ending = f"To reproduce it: python {script}"
        except OSError as error:
            ending = f"No script could be written to reproduce it: {error}"
        nodes = dict.fromkeys([*check.nodes, *plan.origins.nodes(launch)])
        lines = [
            f"restride: the kernel {plan.origins.name(launch)} ({code.schedule.tactic}) differs from eager.",
            mismatch.description,
            *(f'  File "{line.file}", line {line.number}\n    {line.text}' for line in lines_of(nodes)),
            ending,
        ]
        raise VerificationError("\n".join(lines))
