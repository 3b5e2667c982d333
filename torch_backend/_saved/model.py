"""`torch_backend.load`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_backend._capture.overlap import Watch, guarded
from torch_backend._ir.names import resolve
from torch_backend._runtime.conform import as_traced
from torch_backend._saved import archive
from torch_backend._saved.domain import Given, choose_graph, dense_like
from torch_backend._saved.repertoire import Repertoire, best_target
from torch_backend._saved.trees import assembler, leaves_by_path, path_text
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
        weights = read_weights(reader, manifest["weights"])
    for op in {op for graph in manifest["graphs"] for op in graph["ops"]}:
        try:
            resolve(f"torch:ops.{op}")
        except AttributeError:
            raise RestrideError(f"restride: {path} calls the custom op {op}: import its library first") from None
    return SavedModel(manifest, weights, Repertoire(os.fspath(path), manifest, graphs, build))


class SavedModel:
    def __init__(self, manifest: Mapping[str, Any], weights: Sequence[torch.Tensor], code: Repertoire) -> None:
        self._names, self._graphs, self._weights, self._code = manifest["arguments"], manifest["graphs"], weights, code
        self._paths = [tuple(each["path"]) for each in self._graphs[0]["inputs"]]
        self._prepared = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(self._prepare)

    def __repr__(self) -> str:
        return f"<restride model of {', '.join(map(path_text, self._paths))}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._leaves(args, kwargs)
        run = self._prepared(*(Given(x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in inputs))
        with torch.no_grad(), torch._C._DisableAutocast():
            return run(inputs)

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            raise RestrideError(f"restride: too many arguments; the model was saved for ({', '.join(self._names)})")
        leaves = leaves_by_path(arguments)
        if len(leaves) != len(self._paths) or not all(path in leaves for path in self._paths):
            given, saved = (", ".join(map(path_text, paths)) for paths in (leaves, self._paths))
            raise RestrideError(f"restride: the arguments are ({given}), but the model was saved for ({saved})")
        for path, x in leaves.items() if torch.is_grad_enabled() else ():
            if isinstance(x, torch.Tensor) and x.requires_grad:
                raise RestrideError(f"restride: a saved model gives no gradients: detach {path_text(path)}")
        return [leaves[path] for path in self._paths]

    def _prepare(self, *given: Any) -> Callable[[list[Any]], Any]:
        """The function for inputs of these shapes."""
        number, symbols = choose_graph(self._graphs, given)
        graph, run = self._graphs[number], self._code.compiled(number, symbols)
        weights = [self._weights[n] for n in graph["weights"]]
        first, assemble = [*symbols.values(), *weights], assembler(graph["results"])
        tensors = [(n, x, each["order"]) for n, (x, each) in enumerate(zip(given, graph["inputs"])) if "dtype" in each]
        layouts = [(n, tuple(x.shape), tuple(dense_like(x.shape, order)), x.dtype) for n, x, order in tensors]
        changed = [n for n, _, _ in tensors if n in graph["changed_inputs"]]

        def eager(*inputs: Any) -> Any:
            return self._code.eager(number)(*weights, *inputs)

        def in_saved_layout(*inputs: Any) -> Any:
            laid_out = [*inputs]
            for n, shape, strides, dtype in layouts:
                laid_out[n] = as_traced(inputs[n], shape, strides, dtype, _CPU, "An input")
            outputs = run([*first, *laid_out]) if run else eager(*laid_out)
            for n in changed:
                if laid_out[n] is not inputs[n]:
                    inputs[n].copy_(laid_out[n])
                torch.autograd.graph.increment_version(inputs[n])
            return outputs

        watch = Watch([], [(n, n in changed) for n, _, _ in tensors]) if changed else None
        checked = guarded(in_saved_layout, eager, watch)
        return lambda inputs: assemble(checked(*inputs))
