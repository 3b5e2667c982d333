"""Which calls eager refuses for their dtypes. Tracing lets many through, and a rule would then compute something.

The real op is run on miniatures. Those may be wrong for it in other ways, so its error counts only if the same call
passes in float32.
"""

from typing import Any

import torch
from torch import Tensor, fx

from torch_backend._ir.graph import leaves
from torch_backend._lower.miniature import MOST_RANK, Miniature, named, run, selector_type, stand_in, traced_value
from torch_backend._lower.nodes import is_view
from torch_backend.errors import Rejected

# A window of one element fits any miniature.
_WINDOW = {"kernel_size": 1, "stride": 1, "dilation": 1, "padding": 0, "pad": 0}


def check_dtypes(node: fx.Node) -> None:
    """Raise `Rejected` if eager would raise. The call then stays in eager, which gives its own error."""
    op: Any = node.target
    if op.namespace != "aten" or is_view(node) or op is torch.ops.aten.view_copy.dtype or not _can_shrink(op):
        return
    arguments = named(op, *fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val")))
    tensors = [(name, x) for name, value in arguments.items() for x in leaves([value]) if isinstance(x, Tensor)]
    if all(x.dtype == _usual_type(op, name, x) for name, x in tensors):
        return
    devices = [x.device for x in leaves([node.meta["val"], list(arguments.values())]) if isinstance(x, Tensor)]
    if not all(map(_is_at_hand, devices)):
        return
    for extent in (2, 1) if all(x.dim() <= MOST_RANK for _, x in tensors) else (1,):
        error = run(op, _shrunk(op, arguments, extent, usual=False))
        if not isinstance(error, str):
            return
        if not isinstance(run(op, _shrunk(op, arguments, extent, usual=True)), str):
            raise Rejected(f"eager refuses these types: {error}", "convert the operands to a type that the op takes")


def _can_shrink(op: Any) -> bool:
    """The gradients of norms and windows trust that their operands fit together, and their forward ops are checked."""
    return "backward" not in op._opname or not any(part in op._opname for part in ("norm", "pool", "pad", "unfold"))


def _is_at_hand(device: torch.device) -> bool:
    """Tracing may name a GPU that is not there."""
    return device.type == "cpu" or (torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing())


def _usual_type(op: Any, name: str, x: Tensor) -> torch.dtype:
    return torch.bool if (name, x.dtype) == ("indices", torch.bool) else selector_type(op, name) or torch.float32


def _shrunk(op: Any, arguments: dict[str, Any], extent: int, usual: bool) -> dict[str, Any]:
    """No size is above `extent`, be it a tensor's or an argument. With `usual`, the tensors have their usual types."""
    integers = {parameter.name for parameter in op._schema.arguments if "int" in str(parameter.type)}

    def shrunk(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape = tuple(min(traced_value(size, extent), extent) for size in value.shape)
            return Miniature(shape, _usual_type(op, name, value) if usual else value.dtype, value.device)
        if isinstance(value, list | tuple):
            return tuple(shrunk(name, item) for item in value)
        if name in integers and isinstance(value, int | torch.SymInt) and "dim" not in name:
            return _WINDOW.get(name, max(-extent, min(traced_value(value, extent), extent)))
        return 0 if name == "correction" else stand_in(value)  # Or else a short row draws a warning.

    return {name: shrunk(name, value) for name, value in arguments.items()}
