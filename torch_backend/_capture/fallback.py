"""The ways back to eager for a whole graph or a single call, each announced once."""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo.exc import SkipFrame

from torch_backend import _platform
from torch_backend._observe.lines import lines_of
from torch_backend._observe.log import logger
from torch_backend._options import Options
from torch_backend.errors import BuildError, FallbackError, Rejected, RestrideError, warn

OVERLAP = "an input that the graph changes shares memory with another input"
DUAL = "an input carries a forward-mode tangent"
OVERRIDDEN = "a kernel or an autocast rule was registered or removed after it was compiled"
TRANSFORMED = "its backward pass is given batched gradients or forward-mode tangents"
_warned: set[str] = set()

LazyModule = Callable[[], fx.GraphModule]  # One that was stored is read only if it is needed.


def excuse(error: Exception, source: LazyModule, options: Options) -> str:
    """Report why a graph is not compiled, or raise if the user must act: under `strict`, or for a bad setting."""
    reason = str(error).strip() or type(error).__name__
    if isinstance(error, Rejected):
        if options.strict:
            raise FallbackError(f"restride: strict is set, and a whole graph would run in eager: {reason}") from error
        _warn_once(reason, _place_of(source()))
    elif options.strict or (isinstance(error, RestrideError) and not isinstance(error, BuildError)):
        raise error
    else:
        _warn_once(reason if isinstance(error, BuildError) else f"{type(error).__name__}: {reason} (a bug of ours)")
    return reason


def skip_unsupported_platform(options: Options) -> None:
    if options.strict:
        _platform.require_supported("compile")
    if not _platform.is_supported():
        _warn_once(_platform.NEEDS_LINUX)
        raise SkipFrame(_platform.NEEDS_LINUX)


def announced(graph: LazyModule, source: LazyModule, reason: str) -> Callable[..., Any]:
    """For the calls that a compiled graph cannot serve. `source` is Dynamo's graph, which has the user's lines."""
    place = functools.cache(lambda: _place_of(source()))

    def run(*args: Any) -> Any:
        _warn_once(reason, place())
        return graph().forward(*args)

    return run


def say_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message)


def _place_of(module: fx.GraphModule) -> str:
    lines = lines_of(module.graph.nodes)
    return f"The graph at {lines[0].file}:{lines[0].number}: " if lines else ""


def _warn_once(reason: str, place: str = "") -> None:
    if (message := f"running in eager. {place}{reason}") not in _warned:
        _warned.add(message)
        if reason in (OVERLAP, OVERRIDDEN):  # These are supported, and must still work where warnings are errors.
            logger.warning("restride: %s", message)
        else:
            warn(message)
