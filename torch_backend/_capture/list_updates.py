"""In-place ops on lists go member by member in eager, so each member sees the writes of those before it.

Tracing reads all the members first. So where two positions share memory, the op is called once for each.

_foreach_add_([a, b, a], [x, y, z])  =>  _foreach_add_([a], [x]); _foreach_add_([b], [y]); _foreach_add_([a], [z])
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import _has_storage
from torch.multiprocessing.reductions import StorageWeakRef

aten = torch.ops.aten
_FAMILIES = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")


def is_list_update(node: fx.Node) -> bool:
    op = getattr(node.target, "overloadpacket", node.target)
    name = getattr(op, "__name__", "")
    if node.op != "call_function" or not (name.startswith(_FAMILIES) and name.endswith("_")):
        return False
    return op is getattr(aten, name, None) or op is getattr(torch._C._VariableFunctions, name, None)


def in_order(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op` as eager runs it. Sharing is judged in the trace, since Dynamo takes some aliases for copies."""

    def list_update(*args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.values())
        if not positions_share_memory(operands):
            return op(*args, **kwargs)
        count = max(len(x) for x in operands if isinstance(x, list | tuple))
        results = [
            op(*(_member(x, n, count) for x in args), **{name: _member(x, n, count) for name, x in kwargs.items()})
            for n in range(count)
        ]
        return None if results[0] is None else [members[0] for members in results]

    return list_update


def _member(operand: Any, n: int, count: int) -> Any:
    """Scalars may come as a list, or as a tensor with one for each member."""
    is_list = isinstance(operand, list | tuple) or (isinstance(operand, Tensor) and operand.shape == (count,))
    return operand[n : n + 1] if is_list else operand


def positions_share_memory(operands: Sequence[Any]) -> bool:
    """A tensor outside the lists is read at every position. One whose memory is unknown may share it."""
    positions: dict[StorageWeakRef, int | None] = {}
    for operand in operands:
        members: Any = enumerate(operand) if isinstance(operand, list | tuple) else [(None, operand)]
        for n, x in members:
            if not isinstance(x, Tensor):
                continue
            if not _has_storage(x) or positions.setdefault(StorageWeakRef(x.untyped_storage()), n) != n:
                return True
    return False
