"""Python's cycle collector runs seldom while a graph compiles.

Tracing makes millions of objects, and each full collection goes through all that torch and the model have imported.
"""

import contextlib
import gc
from collections.abc import Iterator

from torch._dynamo.callback import CallbackArgs, callback_handler

_ALLOCATIONS = 100_000  # Between two collections of the youngest objects. Python's default is 700.
_dynamos_compile = contextlib.ExitStack()


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _ALLOCATIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def collect_seldom_while_dynamo_traces() -> None:
    """Dynamo traces before it calls a backend, and builds guards after. `torch.compiler.reset` undoes this."""
    if _start not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_start)
        callback_handler.register_end_callback(_end)


def _start(_: CallbackArgs) -> None:
    _dynamos_compile.enter_context(collecting_seldom())


def _end(_: CallbackArgs) -> None:
    _dynamos_compile.close()
