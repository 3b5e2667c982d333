"""One run of torch.export that leaves the model as it was, and loses none of its assignments to tensors.

Export itself records only those to the outermost module's buffers, and really runs in-place ops on other tensors.
"""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, _trace
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from torch_backend._capture.recurrent_layers import recurrent_layers_kept_whole
from torch_backend._runtime.conform import PLAIN_TENSORS
from torch_backend._saved.argument_edits import Edit, WatchedArguments
from torch_backend._saved.export_errors import explaining_refusals
from torch_backend._saved.model_state import Slot, Snapshot, restored
from torch_backend._saved.saved_graph import same_type
from torch_backend._saved.torch_layers import fast_paths_taken
from torch_backend._saved.trees import describe


class ModelExport(NamedTuple):
    """Its last calls of `copy_` stand for assignments to the `assigned`. `unsaved` names other state that changed.

    The program returns a flat list. `results` tells how that nests, and each of the `edits` has such `items`.
    """

    program: ExportedProgram
    assigned: list[torch.Tensor]
    unsaved: list[str]
    results: Any
    edits: list[Edit]


def export_model(
    model: torch.nn.Module, example: Any, shapes: Any, rearrange: Callable[..., Any] | None = None
) -> ModelExport:
    """`example` is args and kwargs. `rearrange` takes the traced ones, and gives those that the model is to see."""
    args, kwargs = example
    recorder = _ChangeRecorder(rearrange)
    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_lock)
        real = stack.enter_context(restored(model))
        stack.enter_context(_writing_only_to_fakes())
        stack.enter_context(recurrent_layers_kept_whole())
        stack.enter_context(fast_paths_taken())
        # Export leaves out a `contiguous` that does nothing to the example, but other inputs have other strides.
        stack.enter_context(patch.object(FakeTensor, "contiguous", _contiguous))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The tensor attribute")
        no_hook = RemovableHandle(collections.OrderedDict())
        stack.enter_context(patch.object(_trace, "register_buffer_assignment_hook", lambda *_: no_hook))
        stack.enter_context(model.register_forward_pre_hook(recorder.before, prepend=True, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(recorder.after))
        stack.enter_context(explaining_refusals())
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    assigned = [real.value_in(slot) if isinstance(slot.old, FakeTensor) else slot.old for slot in recorder.assigned]
    return ModelExport(program, assigned, recorder.unsaved, recorder.results, recorder.edits)


def _contiguous(x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
    return torch.ops.aten.contiguous.default(x, memory_format=memory_format)


class _ChangeRecorder:
    """Hooks around the model's forward. They end the graph with a `copy_` for each tensor that it replaced."""

    def __init__(self, rearrange: Callable[..., Any] | None) -> None:
        self._rearrange, self._depth = rearrange, 0
        self.assigned: list[Slot] = []
        self.unsaved: list[str] = []
        self.results: Any = None
        self.edits: list[Edit] = []

    def before(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1  # The model may call itself.
        if self._depth > 1:
            return None
        self._snapshot = Snapshot(model)
        if self._rearrange:
            args, kwargs = self._rearrange(args, kwargs)
        self._arguments = WatchedArguments(dict(enumerate(args)) | kwargs)
        return args, kwargs

    def after(self, model: torch.nn.Module, args: Any, result: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return None
        self._record_assignments()
        edits, outputs = [*self._arguments.edits()], list[Any]()
        self.results = describe(result, outputs, [edit.container for edit in edits])
        self.edits = [edit._replace(container=None, items=describe(edit.items, outputs)) for edit in edits]
        return outputs

    def _record_assignments(self) -> None:
        changes = [part for slot in self._snapshot.changes() for part in _parts(slot) if not _is_traced_weight(part)]
        assigned = {}
        for slot in changes:
            if self._can_assign(slot.old, slot.new, changes):
                assigned[id(slot.old)] = slot
            else:
                self.unsaved.append(slot.name)
        self.assigned = [*assigned.values()]
        for slot in self.assigned:
            torch.ops.aten.copy_.default(slot.old, slot.new)
        self._snapshot.restore()

    def _can_assign(self, old: Any, new: Any, changes: list[Slot]) -> bool:
        """A weight keeps its type and shape, and the graph has one input for all the slots that hold it."""
        if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and same_type(old, new)):
            return False
        if old.grad_fn is not None:  # It is no state, but was computed from parameters, as by `weight_norm`.
            return False
        slots = sum(x is old for x in self._snapshot.tensors)
        return slots == sum(slot.old is old and slot.new is new for slot in changes)


def _parts(slot: Slot) -> list[Slot]:
    """A sequence that gives way to one as long, such as an LSTM's state, counts as assignments to its items."""
    old, new = slot.old, slot.new
    if not (isinstance(old, tuple | list) and type(old) is type(new) and len(old) == len(new)):
        return [slot]
    return [part for a, b in zip(old, new) if a is not b for part in _parts(slot._replace(old=a, new=b))]


def _is_traced_weight(slot: Slot) -> bool:
    """A module may keep a second reference to a parameter, and renew it on finding export's stand-in. RNNs do."""
    is_parameter = isinstance(slot.old, torch.nn.Parameter) and isinstance(slot.new, torch.nn.Parameter)
    return is_parameter and isinstance(slot.new, FakeTensor) and not isinstance(slot.old, FakeTensor)


def _written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that an op's schema says it changes."""
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs or {})
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, torch.Tensor)]


@contextlib.contextmanager
def _writing_only_to_fakes() -> Iterator[None]:
    dispatch = FakeTensorMode.dispatch
    versions: dict[int, tuple[torch.Tensor, int]] = {}

    def guarded(mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if real := {id(x): x for x in _written_by(op, args, kwargs) if type(x) in PLAIN_TENSORS}:
            for key, x in real.items():
                if not x.is_inference():
                    versions.setdefault(key, (x, x._version))
            fake = {key: mode.from_tensor(x, static_shapes=True) for key, x in real.items()}
            args, kwargs = tree_map_only(torch.Tensor, lambda x: fake.get(id(x), x), (args, kwargs))
        return dispatch(mode, op, types, args, kwargs or {})

    try:
        with patch.object(FakeTensorMode, "dispatch", guarded):
            yield
    finally:
        for x, version in reversed(versions.values()):
            torch._C._autograd._unsafe_set_version_counter((x,), (version,))
