"""What restride does around the whole of a compilation by Dynamo."""

import contextlib
from typing import Any

from torch._dynamo import symbolic_convert
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler

from torch_backend._capture.recompile_limit import exempt_duplicates
from torch_backend._runtime.collector import collecting_seldom

_dynamos_compile = contextlib.ExitStack()


def register_dynamo_callbacks() -> None:
    """Dynamo traces before it calls a backend, and builds guards after. `torch.compiler.reset` undoes this."""
    if _start not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_start)
        callback_handler.register_end_callback(_end)


def current_translator() -> Any:
    """Dynamo's, for the frame that this thread is compiling. None outside one, as in `aot_compile`'s backend."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def during_dynamos_compile(context: contextlib.AbstractContextManager[object]) -> None:
    """Enters `context` until the compilation ends, so that it holds through Dynamo's restarts."""
    _dynamos_compile.enter_context(context)


def _start(args: CallbackArgs) -> None:
    if args.callback_trigger is CallbackTrigger.DYNAMO:
        exempt_duplicates()
    during_dynamos_compile(collecting_seldom())


def _end(_: CallbackArgs) -> None:
    _dynamos_compile.close()
