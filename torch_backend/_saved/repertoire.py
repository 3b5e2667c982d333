"""The code of a loaded model: what its file has, or else what can be built here, or else eager."""

import functools
import hashlib
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_backend._ir import pickling
from torch_backend._ir.executable import Script
from torch_backend._observe import progress
from torch_backend._options import Options
from torch_backend._runtime import toolchain
from torch_backend._runtime.cache import Cache, make_key
from torch_backend._runtime.identity import builder, processor
from torch_backend._runtime.link import link
from torch_backend._runtime.script import Run
from torch_backend._saved.compiled_variant import CompiledVariant
from torch_backend._target import cpu_target_names, target_for
from torch_backend.errors import BuildError, Rejected, warn


def best_target(manifest: Mapping[str, Any]) -> str | None:
    """Of those that the file has kernels for."""
    target, names = target_for(torch.device("cpu")).name, cpu_target_names()
    usable = names[: names.index(target) + 1] if target in names and manifest["builder"] == builder() else ()
    return next((name for name in reversed(usable) if name in manifest["targets"]), None)


class Repertoire:
    """Graphs go by their numbers. `graphs` and `build` are the file's members."""

    def __init__(self, path: str, manifest: Mapping[str, Any], graphs: Sequence[bytes], build: bytes | None) -> None:
        self._path, self._manifest, self._graphs = path, manifest, graphs
        built = pickle.loads(build) if build else {}
        self._variants = [[built[n]] if n in built else [] for n in range(len(graphs))]
        self._kept: dict[tuple[Any, ...], Any] = {}
        self._cannot_build = False
        self._lock = threading.Lock()
        self._linked = functools.cache(self._link)
        self.eager = functools.cache(self._eager)

    def compiled(self, number: int, symbols: Mapping[str, int]) -> Run | None:
        with self._lock:
            variant = next((each for each in self._variants[number] if each.serves(symbols)), None)
            try:
                if variant is None and not self._cannot_build:
                    self._variants[number].append(variant := self._rebuilt(number, symbols))
                return variant and self._linked(variant)
            except (BuildError, Rejected) as error:
                is_news, self._cannot_build = not self._cannot_build, True
                if is_news:
                    warn(f"running in eager. {self._path} has no kernels for this machine, restride or input: {error}")
                return None

    def _rebuilt(self, number: int, symbols: Mapping[str, int]) -> CompiledVariant:
        manifest = self._manifest
        graph, weights, settings = manifest["graphs"][number], manifest["weights"], manifest["options"]
        cache, target = Cache("graph"), target_for(torch.device("cpu"))
        meaning = hashlib.sha256(self._graphs[number]).hexdigest(), graph, weights, settings, torch.get_default_dtype()
        for slot in itertools.count():
            key = make_key(builder(), processor(), repr((target, os.environ.get("CXX"), meaning, slot)))
            if not (data := cache.fetch(key)):
                break
            if (variant := pickle.loads(data)).serves(symbols):
                return variant
        if target.name not in cpu_target_names():
            raise Rejected(f"a saved model does not run on {target.name}")
        toolchain.cxx_command()  # Raises if there is no compiler, before the seconds of tracing.
        from torch_backend._saved.retrace import compile_variants, retrace

        with progress.shown("tracing"), torch.inference_mode(False):
            trace = retrace(self._graphs[number], graph, weights, symbols)
            (variant,) = compile_variants([trace], weights, Options(**settings), target.name)
        cache.store([key], pickling.dumps(variant))
        return variant

    def _link(self, variant: CompiledVariant) -> Run:
        constants = tuple(map(id, variant.executable.constants.values()))
        return link(variant.executable, keep=functools.partial(self._keep, constants))

    def _eager(self, number: int) -> Callable[..., Any]:
        from torch_backend._saved.retrace import read_graph

        return read_graph(self._graphs[number]).forward

    def _keep(self, constants: tuple[int, ...], compute: Callable[..., Any], script: Script) -> Callable[..., Any]:
        """Nothing can change these weights, and the variants share what they make of them."""
        results: list[Any] = []

        def kept(*weights: torch.Tensor) -> Any:
            if not results:
                key = constants, repr(script), *((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in weights)
                if key not in self._kept:
                    self._kept[key] = compute(*weights)
                results.append(self._kept[key])
            return results[0]

        return kept
