"""Torch's ways to store a compiled function whole, with Dynamo's work: `aot_compile` and `caching_precompile`."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext

from torch_backend._capture.captured import Captured
from torch_backend._capture.warm.recall import recall_backward
from torch_backend._ir import pickling
from torch_backend._options import Options
from torch_backend._runtime.identity import builder
from torch_backend._target import CpuTarget, can_run, target_for
from torch_backend.errors import RestrideError


class Shippable(SerializableCallable):
    """What `aot_compile` needs from a backend."""

    def __init__(self, function: Callable[..., Any], packed: Callable[[], bytes]) -> None:
        self._function, self._packed = function, packed

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Shippable") -> bytes:
        return fn._packed()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Shippable":
        return cls(_unpack(data), lambda: data)


class _Precompiled(BackendCacheArtifact[Any]):
    def after_deserialization(self) -> Callable[..., Any]:
        return _unpack(self.content)


def offer_to_precompile(module: fx.GraphModule, captured: Captured, options: Options) -> None:
    if name := getattr(module, "_backend_id", None):
        PrecompileContext.record_artifact(_Precompiled(name, pack(module, captured, options)))


def pack(module: fx.GraphModule, captured: Captured | None, options: Options) -> bytes:
    """Dynamo's graph goes along, for the calls that must run in eager."""
    if captured is None:
        raise RestrideError("restride: this function cannot be stored. At INFO, the restride logger gives the reason")
    target = target_for(torch.device("cpu"))
    needed = target.name if isinstance(target, CpuTarget) else "generic"
    return pickle.dumps((builder(), needed, pickling.dumps((captured, options, pickling.dumps(module)))))


def _unpack(data: bytes) -> Callable[..., Any]:
    made_by, target, body = pickle.loads(data)
    if made_by != builder() or not can_run(target):
        here = target_for(torch.device("cpu")).name
        raise RestrideError(
            f"restride: this function was compiled for {target} by {made_by}. Here there is {here} "
            f"and {builder()}. Compile it again, or use torch_backend.save, whose files are rebuilt where need be."
        )
    captured, options, graph = pickle.loads(body)
    source = functools.cache(lambda: pickle.loads(graph))
    return captured.revived(functools.partial(recall_backward, source, options), source)
