"""Trace recurrent layers without unrolling them, so that their length stays symbolic.

lstm(x, states, parameters, ...)    =>    for each layer: x = restride.recurrence(linear(x, weight_ih, bias_ih), ...)

Torch traces them through Python kernels, which take one step at a time. Dynamo does so before it calls a backend, so
ours stay registered in their place. They pass the call on to torch's unless the trace is for restride.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import unimplemented
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_backend._capture.dynamo_callbacks import current_translator
from torch_backend._capture.recompile_limit import is_restride
from torch_backend._ops.recurrent import GATES, plain_recurrence, recurrence, recurrent_layers
from torch_backend.errors import Rejected

_TRAINED = "a recurrent layer is trained by torch's own op"
_is_ours = contextvars.ContextVar("is_ours", default=False)


class _Call(NamedTuple):
    """The arguments of torch's op, with `x` as [step, row, element]."""

    cell: str
    x: Tensor
    states: list[Tensor]
    parameters: list[Tensor]
    has_biases: bool
    layers: int
    both_ways: bool

    @property
    def tensors(self) -> list[Tensor]:
        return [self.x, *self.states, *self.parameters]

    @property
    def directions(self) -> int:
        return 2 if self.both_ways else 1


@functools.cache
def register_recurrent_kernels() -> None:
    for cell in GATES:
        op = getattr(torch.ops.aten, cell).input
        for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
            op.py_kernels[key] = functools.partial(_traced, cell, op.py_kernels[key])
        op._dispatch_cache.clear()


@contextlib.contextmanager
def recurrent_layers_kept_whole() -> Iterator[None]:
    register_recurrent_kernels()
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def _our_dynamo_frame() -> Any:
    """The frame that Dynamo is tracing, if restride is to compile it."""
    frame = current_translator()
    if frame is None or frame.output.compiler_fn is None:
        return None
    return frame if is_restride(innermost_backend(frame.output.compiler_fn)) else None


def _traced(cell: str, unrolled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    frame = _our_dynamo_frame()
    if kwargs or not (frame or _is_ours.get()):  # The dispatcher passes no keywords, but `decompose` may.
        return unrolled(*args, **kwargs)
    x, states, parameters, has_biases, layers, dropout, is_training, both_ways, batch_first = args
    if x.dim() != 3 or torch._C._are_functorch_transforms_active():
        return unrolled(*args)
    states = [*states] if cell == "lstm" else [states]
    call = _Call(cell, x.transpose(0, 1) if batch_first else x, states, [*parameters], has_biases, layers, both_ways)
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in call.tensors)
    drops = is_training and dropout != 0 and layers > 1
    if is_trained or drops or torch.is_autocast_enabled(x.device.type) or not _is_well_formed(call):
        if is_trained and _is_ours.get():
            raise Rejected(_TRAINED)
        if not _is_ours.get() and not (frame.one_graph or frame.error_on_graph_break):
            reason = _TRAINED if is_trained else "this call of a recurrent layer is left to torch's own op"
            unimplemented(gb_type=reason, context=cell, explanation="It is faster than its steps are.", hints=[])
        return unrolled(*args)
    is_generated = x.device.type == "cpu" and x.dtype == torch.float32
    output, *final = _layer_by_layer(call) if is_generated else recurrent_layers(*call)
    return output.transpose(0, 1) if batch_first else output, *final


def _is_well_formed(call: _Call) -> bool:
    """Whether the tensors are plain and fit each other. If not, torch has its own results and errors."""
    x, states = call.x, call.states
    if any(is_traceable_wrapper_subclass(y) or (y.dtype, y.device) != (x.dtype, x.device) for y in call.tensors):
        return False
    if len(states) != (2 if call.cell == "lstm" else 1) or any(state.dim() != 3 for state in states):
        return False
    width, units = states[0].shape[2], states[-1].shape[2]
    gates = GATES[call.cell] * units
    shapes: list[Any] = [(call.layers * call.directions, x.shape[1], state.shape[2]) for state in states]
    for layer in range(call.layers):
        weights = [(gates, call.directions * width if layer else x.shape[2]), (gates, width)]
        biases = [(gates,), (gates,)] if call.has_biases else []
        shapes += [*weights, *biases, *([] if width == units else [(width, units)])] * call.directions
    given = [tuple(each.shape) for each in call.tensors[1:]]
    return call.layers > 0 and not guard_or_false(x.numel() == 0) and guard_or_false(sym_eq(given, shapes))


def _layer_by_layer(call: _Call) -> list[Tensor]:
    x, directions, width = call.x, call.directions, call.states[0].shape[2]
    initial, hidden, memories = torch.cat(call.states, 2), list[Tensor](), list[Tensor]()
    # A single step is a few ordinary products, which read live weights where they lie.
    run = plain_recurrence if statically_known_true(x.shape[0] == 1) else recurrence
    for layer, parameters in enumerate(_parts(call.parameters, call.layers)):
        input_weights, weights, *rest = map(list, zip(*_parts(parameters, directions), strict=True))
        input_biases, biases, *projections = rest if call.has_biases else [[None] * directions, [], *rest]
        rows = x.flatten(0, 1)
        inputs = [torch.ops.aten.linear(rows, *pair) for pair in zip(input_weights, input_biases, strict=True)]
        inputs = [each.unflatten(0, x.shape[:2]) for each in inputs]
        first = initial[layer * directions : (layer + 1) * directions]
        outputs = run(call.cell, inputs, first, weights, biases, projections[0] if projections else [])
        if call.cell == "lstm":
            memories += outputs[0].unbind(1)
            outputs = outputs[1:]
        outputs = outputs[..., :width]
        hidden += [outputs[-1, :, 0], outputs[0, :, 1]] if call.both_ways else [outputs[-1, :, 0]]
        x = outputs.flatten(2)
    output = x.clone(memory_format=torch.contiguous_format)
    return [output, *(torch.stack(states) for states in (hidden, memories) if states)]


def _parts(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    length = len(items) // count
    return [items[n * length : (n + 1) * length] for n in range(count)]
