"""Keep compilations that the user did not cause from using up Dynamo's recompile limit.

Dynamo looks in its cache before it takes its lock, and not again after. So each thread that waited for the lock
compiles the frame once more. Past the limit, eight by default, the frame runs in eager for any input that is new.
"""

import inspect
import weakref
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frames
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import innermost_backend

# Dynamo counts an entry only against calls whose local variables are the objects that the entry names.
_NO_CALL = {"<restride>": weakref.ref(torch)}


def exempt(entry: Any) -> None:
    """The entry serves calls as before, and counts only towards `accumulated_recompile_limit`."""
    entry.guard_manager.id_matched_objs = _NO_CALL


def exempt_duplicates() -> None:
    """As Dynamo starts on a frame: the entry that it will make takes the place of those that already serve the call."""
    arguments = _arguments_of_dynamos_compile()
    if not {"code", "locals", "compiler_fn"} <= arguments.keys():
        return
    backend = innermost_backend(arguments["compiler_fn"])
    if not is_restride(backend):
        return
    region = getattr(frames, "get_eval_frame_isolate_recompiles_id", lambda: None)()
    for entry in frames._debug_get_cache_entry_list(arguments["code"]):
        is_in_reach = getattr(entry, "isolate_recompiles_id", None) == region and entry.backend == backend
        if is_in_reach and entry.guard_manager.check(arguments["locals"]):
            exempt(entry)


def is_restride(backend: Any) -> bool:
    return getattr(backend, "compiler_name", getattr(backend, "__name__", None)) == "restride"


def _arguments_of_dynamos_compile() -> dict[str, Any]:
    """A callback is not told the frame. A backend is, but never sees a frame that breaks before its first op."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "_compile" and frame.f_globals is vars(convert_frame)):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
