"""A saved model's file, read and checked: what all copies of a loaded model share."""

import functools
import os
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_backend._ir.names import resolve
from torch_backend._runtime.collector import collecting_seldom
from torch_backend._runtime.identity import kernel_interface, torch_build
from torch_backend._saved import archive
from torch_backend._saved.domain import choose_graph
from torch_backend._saved.graph_call import GraphCall
from torch_backend._saved.loaded_weights import LoadedWeights
from torch_backend._saved.variant_cache import VariantCache, best_target
from torch_backend._target import target_for
from torch_backend.errors import ModelFileError, RestrideError

_REMEMBERED_SHAPES = 1024


class ModelFile:
    """`call_for(in_eager, *given)` has the number of the graph for inputs of these shapes, and what runs it."""

    def __init__(
        self, manifest: Mapping[str, Any], weights: LoadedWeights, code: VariantCache, backend: str = "restride"
    ) -> None:
        self.manifest, self.weights, self.code = manifest, weights, code
        functions = functools.cache(functools.partial(_function, code, backend))
        prepare = functools.partial(
            _prepare, manifest["graphs"], weights, code if backend == "restride" else None, functions
        )
        self.call_for = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(prepare)

    def through(self, backend: str) -> "ModelFile":
        """With its graphs run in eager, or by another backend of torch.compile, for comparison."""
        return ModelFile(self.manifest, self.weights, self.code, backend)


def open_model_file(path: str | os.PathLike[str]) -> ModelFile:
    target_for(torch.device("cpu"))  # A bad setting is no fault of the file's.
    with archive.reading(path) as reader, torch.inference_mode(False), collecting_seldom():
        manifest = reader.manifest
        _require_custom_ops(path, manifest["graphs"])
        graphs = [reader.read(graph["member"]) for graph in manifest["graphs"]]
        if any(graph.get("crc32", crc) != crc for graph, crc in zip(manifest["graphs"], map(zlib.crc32, graphs))):
            raise ValueError("a graph is not the one that was saved")
        absent = manifest.get("packed", {}).keys() | manifest.get("zeros", {}).keys()
        blocks = reader.blocks([*dict.fromkeys(x["block"] for x in manifest["weights"] if x["block"] not in absent)])
        prepared = pickle.loads(reader.read("prepared")) if manifest.get("interface") == kernel_interface() else {}
        weights = LoadedWeights(manifest, blocks, prepared)
        build = reader.read(f"builds/{target}") if (target := best_target(manifest)) else None
        code = VariantCache(os.fspath(path), manifest, graphs, build, weights)
    if manifest.get("torch") != torch_build():  # Reading takes seconds, and the torch that wrote them is sure to.
        _require_readable_graphs(path, code, len(graphs))
    return ModelFile(manifest, weights, code)


def _require_custom_ops(path: str | os.PathLike[str], graphs: Sequence[Mapping[str, Any]]) -> None:
    for op in {op for graph in graphs for op in graph["ops"]}:
        try:
            resolve(f"torch:ops.{op}")
        except AttributeError:
            raise RestrideError(f"restride: {path} calls the custom op {op}: import its library first") from None


def _require_readable_graphs(path: str | os.PathLike[str], code: VariantCache, count: int) -> None:
    try:
        for number in range(count):
            code.eager(number)
    except (RestrideError, MemoryError):
        raise
    except Exception as error:
        raise ModelFileError(
            f"restride: torch {torch.__version__} cannot read the graph in {path} ({type(error).__name__}: {error}). "
            "Load it with the torch that saved it or a later one, or save the model again"
        ) from error


def _function(code: VariantCache, backend: str, number: int) -> tuple[Callable[..., Any], Sequence[int]]:
    module, assigned = code.eager(number)
    return module.forward if backend in ("restride", "eager") else torch.compile(
        module.forward, backend=backend
    ), assigned


def _prepare(
    graphs: Sequence[Mapping[str, Any]],
    weights: LoadedWeights,
    code: VariantCache | None,
    functions: Callable[[int], Any],
    in_eager: bool,
    *given: Any,
) -> tuple[int, GraphCall]:
    number, symbols = choose_graph(graphs, given)
    with collecting_seldom():
        compiled = code.compiled(number, symbols) if code and not in_eager else None
        return number, GraphCall(graphs[number], symbols, weights, compiled, functools.partial(functions, number))
