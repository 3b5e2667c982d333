"""The code of a loaded model: what its file has, or else what can be built here, or else eager."""

import hashlib
import importlib
import itertools
import os
import pickle
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_backend._capture.warm.torch_functions import torch_functions
from torch_backend._ir import pickling
from torch_backend._observe import progress
from torch_backend._options import Options
from torch_backend._runtime import toolchain
from torch_backend._runtime.cache import Cache, make_key
from torch_backend._runtime.identity import builder, kernel_interface, processor, torch_build
from torch_backend._runtime.link import link
from torch_backend._runtime.script import Run
from torch_backend._saved.compiled_variant import CompiledVariant
from torch_backend._saved.loaded_weights import LoadedWeights
from torch_backend._target import can_run, preference, target_for
from torch_backend.errors import BuildError, Rejected, warn

if TYPE_CHECKING:
    from torch_backend._saved.saved_graph import SavedGraph

_importing = threading.Lock()


def best_target(manifest: Mapping[str, Any]) -> str | None:
    """Of those that the file has kernels for. A build may use fewer features than its target allowed."""
    if manifest.get("interface") != kernel_interface() or (
        manifest["calls_torch"] and manifest["torch"] != torch_build()
    ):
        return None
    here, needs = target_for(torch.device("cpu")).name, manifest["features"]
    usable = [name for name in manifest["targets"] if can_run(needs[name], here)]
    return max(usable, key=lambda name: preference(needs[name]), default=None)


class VariantCache:
    """Graphs go by their numbers. `graphs` and `build` are the file's members."""

    def __init__(
        self,
        path: str,
        manifest: Mapping[str, Any],
        graphs: Sequence[bytes],
        build: bytes | None,
        weights: LoadedWeights,
    ) -> None:
        self._path, self._manifest, self._graphs, self._weights = path, manifest, graphs, weights
        built = pickle.loads(build) if build else {}
        self._variants = [[built[n]] if n in built else [] for n in range(len(graphs))]
        self._linked: dict[CompiledVariant, Run] = {}
        self._read: dict[int, SavedGraph] = {}
        self._cannot_build = False
        self._lock = threading.Lock()

    def compiled(self, number: int, symbols: Mapping[str, int]) -> tuple[Run, CompiledVariant] | None:
        with self._lock:
            variant = next((each for each in self._variants[number] if each.serves(symbols)), None)
            try:
                if variant is None:
                    if self._cannot_build:
                        return None
                    self._variants[number].append(variant := self._rebuilt(number, symbols))
                if variant not in self._linked:
                    self._linked[variant] = link(variant.executable, keep=self._weights.keep)
                return self._linked[variant], variant
            except (BuildError, Rejected) as error:
                is_news, self._cannot_build = not self._cannot_build, True
                if is_news:
                    warn(f"running in eager. {self._path} has no kernels for this machine, restride or input: {error}")
                return None

    def eager(self, number: int) -> "SavedGraph":
        if number not in self._read:
            self._read[number] = self.read(number)
        return self._read[number]

    def read(self, number: int) -> "SavedGraph":
        _import_compiler()
        from torch_backend._saved.saved_graph import read_graph

        return read_graph(self._graphs[number], self._manifest["graphs"][number])

    def _rebuilt(self, number: int, symbols: Mapping[str, int]) -> CompiledVariant:
        manifest = self._manifest
        graph, weights, settings = manifest["graphs"][number], manifest["weights"], manifest["options"]
        cache, target = Cache("graph"), target_for(torch.device("cpu"))
        meaning = hashlib.sha256(self._graphs[number]).hexdigest(), graph, weights, settings, torch.get_default_dtype()
        functions = [*torch_functions()]
        for slot in itertools.count():
            key = make_key(builder(), processor(), repr((target, os.environ.get("CXX"), meaning, slot)), *functions)
            if not (data := cache.fetch(key)):
                break
            if (variant := pickle.loads(data)).serves(symbols):
                return variant
        if not can_run(target.name):
            raise Rejected(f"a saved model does not run on {target.name}")
        toolchain.cxx_command()  # Raises if there is no compiler, before the seconds of tracing.
        _import_compiler()
        from torch_backend._saved.retrace import compile_variants, retrace

        with progress.shown("tracing"):
            trace = retrace(self.read(number), graph, weights, symbols)
            (variant,) = compile_variants([trace], weights, Options(**settings), target.name)
        cache.store([key], pickling.dumps(variant))
        return variant


def _import_compiler() -> None:
    """Torch's compiler has cycles of imports, and threads that enter them at different places get halves of modules."""
    with _importing:
        importlib.import_module("torch._dynamo")
        importlib.import_module("torch_backend._saved.retrace")
