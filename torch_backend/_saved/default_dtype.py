"""Write into a graph the types that it took from the default dtype, which may differ where it is built or run.

The default belongs to the whole process, so changing it for a while would change other threads' results.

    x = arange(4) / 3 + ones(4)    becomes    x = arange(4).to(float64) / 3 + ones(4, dtype=float64)
"""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_backend._lower.table import aten

_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.isin)


def pin_dtypes(graph: fx.Graph, default: torch.dtype | None) -> None:
    """The nodes' values tell most types. Only comparing whole numbers with a float needs the saver's `default`."""
    for node in [*graph.nodes]:
        if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
            continue
        schema = node.target._schema
        arguments = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
        values = [_value(x) for x in tree_leaves(arguments)]
        if schema.is_mutable or node.target.overloadpacket is aten.dequantize:
            continue
        if any(map(_is_inexact, values)) or any(isinstance(x, torch.dtype) for x in values):
            continue
        result = next(filter(_is_inexact, tree_leaves(node.meta.get("val"))), None)
        if result is not None:
            _pin(graph, node, arguments, result.dtype)
        elif default and node.target.overloadpacket in _COMPARISONS:
            if any(isinstance(x, float | torch.SymFloat) for x in values):
                _pin(graph, node, arguments, default)


def _pin(graph: fx.Graph, node: Any, arguments: dict[str, Any], dtype: torch.dtype) -> None:
    """For a call that has no floating-point tensor or dtype among its arguments."""
    names = [each.name for each in node.target._schema.arguments]

    def converted(x: Any) -> Any:
        with graph.inserting_before(node):
            if isinstance(value := _value(x), torch.Tensor):
                made = graph.call_function(aten._to_copy.default, (x,), {"dtype": dtype.to_real()})
                with value.fake_mode:  # type: ignore[attr-defined]
                    made.meta["val"] = value.to(dtype.to_real())
                return made
            return graph.call_function(aten.scalar_tensor.default, (x,), {"dtype": dtype, "device": "cpu"})

    if "dtype" in names:
        changes = {"dtype": dtype}
    elif node.target.overloadpacket is aten.where:
        node.target = aten.where.self
        changes = {name: converted(arguments[name]) for name in ("self", "other")}
    else:  # The other operands are promoted to the type of the first.
        tensors = [name for name, x in arguments.items() if isinstance(_value(x), torch.Tensor)]
        changes = {name: converted(arguments[name]) for name in tensors[:1]}
    for name, value in changes.items():
        if names.index(name) < len(node.args):
            node.update_arg(names.index(name), value)
        else:
            node.update_kwarg(name, value)


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
