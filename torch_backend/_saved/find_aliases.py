"""Which of a graph's results are views of its arguments. The functional graph would give copies of some."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.multiprocessing.reductions import StorageWeakRef

from torch_backend._lower.table import aten
from torch_backend._saved.returned_views import ReturnedView
from torch_backend.errors import Rejected

_VIEW_OR_COPY = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)  # As the strides decide.


def find_aliases(
    module: fx.GraphModule, fakes: Sequence[Any], skipped: int, changed: Collection[int], text: Callable[[Any], Any]
) -> tuple[dict[int, ReturnedView], frozenset[int]]:
    """The views by output, and the changed or returned arguments that other strides might have had copied.

    Arguments count from after the first `skipped`. `text` writes a size in the graph's symbols.
    """
    arguments = fakes[skipped:]
    positions = {_storage(x): n for n, x in enumerate(arguments) if _storage(x)}
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    try:
        with enable_python_dispatcher():
            outputs = interpreter.run(*fakes)
    except Exception as error:
        raise Rejected(f"its views cannot be traced: {error}".splitlines()[0]) from error
    views = {}
    for number, x in enumerate(outputs):
        if (base := positions.get(_storage(x))) is not None:
            place = (*map(text, x.shape),), (*map(text, x.stride()),), text(x.storage_offset())
            views[number] = ReturnedView(base, x is arguments[base], *place, x.dtype, x.is_conj(), x.is_neg())
            if base in changed and not views[number].is_known:
                raise Rejected("it returns a part of a tensor that it changes, and data decides which part")
    reshaped = [
        x for node, x in interpreter.env.items() if getattr(node.target, "overloadpacket", None) in _VIEW_OR_COPY
    ]
    visible = {*changed, *(view.base for view in views.values())}
    return views, frozenset(n for x in reshaped if (n := positions.get(_storage(x))) in visible)


def drop_views(functional: fx.GraphModule, views: Mapping[int, ReturnedView]) -> None:
    """The caller makes them from the arguments."""
    output: Any = functional.graph.output_node()
    output.args = (tuple(None if n in views and views[n].is_known else x for n, x in enumerate(output.args[0])),)


def _storage(x: Any) -> StorageWeakRef | None:
    return StorageWeakRef(x.untyped_storage()) if isinstance(x, torch.Tensor) and x.layout == torch.strided else None
