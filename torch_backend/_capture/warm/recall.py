"""Find a graph in the cache, or else capture it and leave it there."""

import functools
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState

from torch_backend._capture.captured import Captured
from torch_backend._capture.fallback import LazyModule
from torch_backend._capture.floats import restart_with_constants
from torch_backend._capture.preliminaries import prepare_for_capture
from torch_backend._capture.warm.key import environment, gpus, graph_key
from torch_backend._capture.warm.size_guards import SizeGuards
from torch_backend._capture.warm.store import fetch, store
from torch_backend._ir.executable import Executable
from torch_backend._observe import log
from torch_backend._options import Options
from torch_backend._runtime.cache import make_key
from torch_backend._runtime.link import link
from torch_backend._runtime.script import Run
from torch_backend._runtime.toolchain import has_compiler

if TYPE_CHECKING:
    from torch_backend._capture.bundle import HeldBackward
    from torch_backend._capture.capture import Observer

_SLOTS = 32  # Compilations of one graph under different guards, or for distant sizes. Further ones replace the last.


@dataclass(frozen=True)
class _Remembered:
    """Without `captured`, tracing ended by asking Dynamo to start again, with the `floats` as constants."""

    guards: tuple[Any, ...]
    captured: Captured | None
    floats: frozenset[str]
    sizes: dict[str, int]
    guesses: tuple[Any, ...]


def recall(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    snapshot: bool = False,
    observe: "Observer | None" = None,
) -> tuple[Callable[..., Any], Captured | None]:
    """The function, and its data if that has a key. A `snapshot` gets data even without one.

    `observe` is shown each graph's stages, so with it the cache is written but not read.
    """
    prepare_for_capture(module, inputs, options)
    start, guards, key, slot = time.perf_counter(), SizeGuards(), None, 0
    later = functools.partial(recall_backward, lambda: module, options, observe=observe)
    try:
        key = graph_key(module, inputs, options, guards) if _may_cache(options) else None
        for slot in range(_SLOTS if key and not observe else 0):  # noqa: B007
            if (entry := fetch(make_key(f"{key} {slot}"))) is None:
                break
            if not guards.hold(entry.guards):
                continue
            if entry.captured is None:
                restart_with_constants(entry.floats)
                continue  # That restart is behind us, and left the graph as it was.
            if not (guards.are_near(entry.sizes) and guards.bear_out(entry.guesses)) and has_compiler():
                continue
            function = entry.captured.revived(later, lambda: module)
            guards.impose(entry.guards)
            log.summary("read a graph from the cache", time.perf_counter() - start, entry.captured.summary)
            return function, entry.captured
    except TensorifyScalarRestartAnalysis:
        raise
    except Exception as error:  # Whatever is wrong beyond the cache, capturing will say so.
        log.logger.info("restride: a graph is not read from the cache: %s", error)

    from torch_backend._capture.capture import Capture  # A warm start imports no stage of the compiler.

    def remember(captured: Captured | None) -> None:
        if key and (added := guards.added()) is not None:
            floats = frozenset(TensorifyState.force_specializations)
            store(make_key(f"{key} {slot}"), _Remembered(added, captured, floats, guards.sizes(), capture.guesses))

    capture = Capture(module, inputs, options, observe or _ignore, later=later if key or snapshot else None)
    try:
        function = capture.function()
    except TensorifyScalarRestartAnalysis:
        remember(None)
        raise
    if capture.captured is None or capture.captured.body is None:
        return function, None
    remember(capture.captured)
    return function, capture.captured if key or snapshot else None


def recall_backward(
    source: LazyModule, options: Options, held: "HeldBackward", observe: "Observer | None" = None
) -> tuple[Executable | None, Run]:
    """It has a key of its own, since a process may run the forward graph alone."""
    key = None
    try:
        if _may_cache(options):
            digest = hashlib.sha256(held.pickled_graph).hexdigest()
            key = make_key(environment(options), *gpus(source()), digest, repr(held.orders))
            if not observe and (executable := fetch(key)):
                return executable, link(executable)
    except Exception as error:
        log.logger.info("restride: a backward graph is not read from the cache: %s", error)

    from torch_backend._capture.capture import compile_backward

    executable, run = compile_backward(source, options, observe or _ignore, held)
    if key and executable:
        store(key, executable)
    return executable, run


def _ignore(outcome: object) -> None:
    pass


def _may_cache(options: Options) -> bool:
    """`verify` and the full log show the stages, so those must run."""
    return not (options.verify or log.logger.isEnabledFor(logging.DEBUG) or torch.compiler.config.force_disable_caches)
