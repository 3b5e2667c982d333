"""`torch_backend.load`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_backend._ir.names import resolve
from torch_backend._ops.overrides import watcher
from torch_backend._saved import archive
from torch_backend._saved.domain import Given, GivenFloat, choose_graph, empty_stand_ins
from torch_backend._saved.graph_call import GraphCall, Shortcut
from torch_backend._saved.loaded_weights import LoadedWeights
from torch_backend._saved.trees import Flattened, LeafPath, path_text, sibling_groups
from torch_backend._saved.variant_cache import VariantCache, best_target
from torch_backend._saved.weight_table import read_weights
from torch_backend._target import target_for
from torch_backend.errors import RestrideError

_REMEMBERED_SHAPES = 1024
_CPU = torch.device("cpu")


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The model that `torch_backend.save` wrote. The file holds native code: load only files that you trust."""
    target_for(_CPU)  # A bad setting is no fault of the file's.
    with archive.reading(path) as reader, torch.inference_mode(False):
        manifest = reader.manifest
        build = reader.read(f"builds/{target}") if (target := best_target(manifest)) else None
        graphs = [reader.read(graph["member"]) for graph in manifest["graphs"]]
        weights = LoadedWeights(read_weights(reader, manifest["weights"]))
    for op in {op for graph in manifest["graphs"] for op in graph["ops"]}:
        try:
            resolve(f"torch:ops.{op}")
        except AttributeError:
            raise RestrideError(f"restride: {path} calls the custom op {op}: import its library first") from None
    return SavedModel(manifest, weights, VariantCache(os.fspath(path), manifest, graphs, build, weights))


class SavedModel:
    """Nothing that it holds refers back to it, so dropping it frees its memory at once."""

    def __init__(self, manifest: Mapping[str, Any], weights: LoadedWeights, code: VariantCache) -> None:
        self._names, self._weights, self._code = manifest["arguments"], weights, code
        self._graphs = manifest["graphs"]
        self._paths = [tuple(each["path"]) for each in manifest["graphs"][0]["inputs"]]
        # A file that does not say which orders its model reads may read any, and may take keywords as `**kwargs`.
        unknown = sibling_groups(self._paths, {path[0] for path in self._paths} - {*self._names})
        self._ordered = [graph.get("ordered", unknown) for graph in manifest["graphs"]]
        self._has_overrides = watcher(frozenset())
        prepare = functools.partial(_prepare, manifest["graphs"], weights, code)
        self._prepared = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(prepare)
        self._last: tuple[int, list[str], Shortcut] | None = (
            None  # With its number of positional arguments, and keywords.
        )

    def __repr__(self) -> str:
        return f"<restride model of {', '.join(map(path_text, self._paths))}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        if self._last:
            positional, keywords, (applies, call) = self._last
            if len(args) == positional and [*kwargs] == keywords and applies(*args, *kwargs.values()):
                if not (self._weights.shared or self._has_overrides() or _is_observed()):
                    return call(*args, *kwargs.values())
        return self._call(args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            raise RestrideError(f"restride: too many arguments; the model was saved for ({', '.join(self._names)})")
        leaves = self._leaves(arguments)
        inputs = [leaves[path] for path in self._paths]
        number, call = self._prepared(self._has_overrides(), *map(_given, inputs))
        if [*leaves] != self._paths:
            for group in self._ordered[number]:
                _check_order([self._paths[n] for n in group], leaves)
        with torch.no_grad(), torch._C._DisableAutocast():
            result = call(inputs, arguments)
        # Only where each argument is itself an input, and they come in the saved order.
        if [(name,) for name in arguments] == self._paths and (shortcut := call.shortcut(inputs)):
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
            given, saved = (", ".join(map(path_text, paths)) for paths in (leaves, self._paths))
            raise RestrideError(f"restride: the arguments are ({given}), but the model was saved for ({saved})")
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


def _prepare(
    graphs: Sequence[Mapping[str, Any]], weights: LoadedWeights, code: VariantCache, in_eager: bool, *given: Any
) -> tuple[int, GraphCall]:
    """The number of the graph for inputs of these shapes, and the function that runs it."""
    number, symbols = choose_graph(graphs, given)
    compiled = None if in_eager else code.compiled(number, symbols)
    eager = functools.partial(code.eager, number)
    return number, GraphCall(graphs[number], symbols, weights, compiled, eager)


def _is_observed() -> bool:
    """By a dispatch mode, a tracer or forward-mode autograd."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing() or forward_ad._current_level >= 0


def _given(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return Given(x.dtype, x.shape)
    return GivenFloat(repr(x)) if isinstance(x, float) else x


def _wants_gradient(x: torch.Tensor) -> bool:
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def _check_order(group: Sequence[LeafPath], leaves: Mapping[LeafPath, Any]) -> None:
    members = set(group)
    if (found := [path for path in leaves if path in members]) != group:
        given, saved = (", ".join(map(path_text, paths)) for paths in (found, group))
        raise RestrideError(f"restride: the order is ({given}), but the model may read it, and was saved for ({saved})")
