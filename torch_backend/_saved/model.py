"""`torch_backend.load`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_backend._ops.overrides import watcher
from torch_backend._platform import require_supported
from torch_backend._saved.domain import empty_stand_ins, given
from torch_backend._saved.graph_call import Shortcut
from torch_backend._saved.loaded_state import LoadedState
from torch_backend._saved.model_file import ModelFile, open_model_file
from torch_backend._saved.trees import Flattened, LeafPath, path_text, sibling_groups
from torch_backend.errors import RestrideError


def load(path: str | os.PathLike[str]) -> "SavedModel":
    """The model that `torch_backend.save` wrote. The file holds native code: load only files that you trust."""
    require_supported("load a model")
    file = open_model_file(path)
    return SavedModel(file, LoadedState.as_saved(file.weights))


class SavedModel:
    """Nothing that it holds refers back to it, so dropping it frees its memory at once."""

    def __init__(self, file: ModelFile, state: LoadedState) -> None:
        self._file, self._state = file, state
        self._names, self._graphs = file.manifest["arguments"], file.manifest["graphs"]
        self._paths = [tuple(each["path"]) for each in self._graphs[0]["inputs"]]
        # A file that does not say which orders its model reads may read any, and may take keywords as `**kwargs`.
        unknown = sibling_groups(self._paths, {path[0] for path in self._paths} - {*self._names})
        self._ordered = [graph.get("ordered", unknown) for graph in self._graphs]
        self._has_overrides = watcher(frozenset())
        # The last call's shortcut, after its number of positional arguments and its keywords.
        self._last: tuple[int, list[str], Shortcut] | None = None

    def fresh(self) -> "SavedModel":
        """A model with the same weights, and a state of its own that starts as it was saved."""
        return SavedModel(self._file, LoadedState.as_saved(self._file.weights))

    def fork(self) -> "SavedModel":
        """A model with the same weights, and a state of its own that starts as this one's is now."""
        return SavedModel(self._file, self._state.copy())

    def __deepcopy__(self, memo: Any) -> "SavedModel":
        return self.fork()

    def __repr__(self) -> str:
        return f"<restride model of {', '.join(map(path_text, self._paths))}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        if self._last:
            positional, keywords, (applies, call) = self._last
            if len(args) == positional and [*kwargs] == keywords and applies(*args, *kwargs.values()):
                if not (self._state.tensors or self._state.shared or self._has_overrides() or _is_observed()):
                    return call(*args, *kwargs.values())
        return self._call(args, kwargs)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[LeafPath, Any]]:
        """The arguments by name, and their leaves."""
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            raise RestrideError(f"restride: too many arguments; the model was saved for ({', '.join(self._names)})")
        return arguments, self._leaves(arguments)

    def _inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [*map(self._bind(args, kwargs)[1].__getitem__, self._paths)]

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments, leaves = self._bind(args, kwargs)
        inputs = [leaves[path] for path in self._paths]
        number, call = self._file.call_for(self._has_overrides(), *map(given, inputs))
        if [*leaves] != self._paths:
            for group in self._ordered[number]:
                _check_order([self._paths[n] for n in group], leaves)
        with torch.no_grad(), torch._C._DisableAutocast():
            result = call(self._state, inputs, arguments)
        # Only where each argument is itself an input, and they come in the saved order.
        if [(name,) for name in arguments] == self._paths and (shortcut := call.shortcut(self._state, inputs)):
            self._last = len(args), [*kwargs], shortcut
        return result

    def _leaves(self, arguments: Mapping[str, Any]) -> dict[LeafPath, Any]:
        flat = Flattened(arguments)
        leaves, general = flat.leaves, self._graphs[0]
        for path, text in general.get("contexts", ()):
            context = flat.contexts.get(tuple(path), text)
            if context is not text and repr(context) != text and any(each[0] == path[0] for each in leaves):
                raise RestrideError(f"restride: {path_text(path)} holds {context}, but the model was saved for {text}")
        if len(leaves) < len(self._paths):
            leaves = self._with_empty_tensors(arguments, leaves)
        if len(leaves) != len(self._paths) or not all(path in leaves for path in self._paths):
            found, saved = (", ".join(map(path_text, paths)) for paths in (leaves, self._paths))
            raise RestrideError(f"restride: the arguments are ({found}), but the model was saved for ({saved})")
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            for path, x in leaves.items():
                if isinstance(x, torch.Tensor) and _wants_gradient(x):
                    raise RestrideError(f"restride: a saved model gives no gradients: detach {path_text(path)}")
        return leaves

    def _with_empty_tensors(self, arguments: Mapping[str, Any], leaves: dict[LeafPath, Any]) -> dict[LeafPath, Any]:
        missing = {name for name in arguments if name not in {path[0] for path in leaves}}
        missing &= {path[0] for path in self._paths}
        for graph in self._graphs:
            if missing and missing <= {*graph.get("empty", ())}:
                whole = leaves | empty_stand_ins(self._graphs[0], graph["zeros"], missing, leaves)
                return {path: x for name in arguments for path, x in whole.items() if path[0] == name}
        return leaves


def _is_observed() -> bool:
    """By a dispatch mode, a tracer or forward-mode autograd."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing() or forward_ad._current_level >= 0


def _wants_gradient(x: torch.Tensor) -> bool:
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def _check_order(group: Sequence[LeafPath], leaves: Mapping[LeafPath, Any]) -> None:
    members = set(group)
    if (found := [path for path in leaves if path in members]) != group:
        order, saved = (", ".join(map(path_text, paths)) for paths in (found, group))
        raise RestrideError(f"restride: the order is ({order}), but the model may read it, and was saved for ({saved})")
