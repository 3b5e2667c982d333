"""In-place ops on lists go member by member in eager, so each member sees the writes of those before it.

Tracing reads all the members first. So where two positions share memory, the op is called once for each.

_foreach_add_([a, b, a], [x, y, z])  =>  _foreach_add_([a], [x]); _foreach_add_([b], [y]); _foreach_add_([a], [z])
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, _foreach_add_, _foreach_addcmul_, _foreach_mul, _foreach_sub, _refs, full_like, fx, tensor
from torch._C import _has_storage
from torch.multiprocessing.reductions import StorageWeakRef

aten = torch.ops.aten
_FAMILIES = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
# In Dynamo's formulas for a lerp: with a small weight, a large one, a large symbolic one, and a tensor.
_FIRST_USES_OF_WEIGHT = (full_like, tensor, _refs.tensor, "abs")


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
        if not _positions_share_memory(operands):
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


def _positions_share_memory(operands: Sequence[Any]) -> bool:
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


def rejoin_lerps(module: fx.GraphModule) -> None:
    """Dynamo itself breaks up a `_foreach_lerp_` with one weight, and takes all the differences before any write.

    Where positions share memory, this puts the op back, in `module` itself since that may be run in eager.
    """
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        for difference in part.graph.find_nodes(op="call_function", target=_foreach_sub):
            if _positions_share_memory(fx.map_arg(difference.args, lambda node: node.meta.get("example_value"))):
                if _rejoin_lerp(difference):
                    part.recompile()


def _rejoin_lerp(difference: fx.Node) -> bool:
    """The pieces follow `difference`, and all come from the same place in the program as it does."""
    graph, place = difference.graph, difference.meta.get("stack_trace")
    pieces = [difference]
    while place and (node := pieces[-1].next).meta.get("stack_trace") == place and node.target is not _foreach_sub:
        pieces.append(node)
    if (first_use := _first_use_of_weight(pieces, place or "")) is None:
        return False
    (ends, starts), weight = difference.args, first_use.args[-1]
    with graph.inserting_after(pieces[-1]):
        if isinstance(weight, fx.Node) and isinstance(weight.meta.get("example_value"), Tensor):
            graph.call_function(aten._foreach_lerp_.List, (starts, ends, [weight] * len(ends)))  # type: ignore[arg-type]
        else:
            graph.call_function(aten._foreach_lerp_.Scalar, (starts, ends, weight))
    for piece in reversed(pieces):
        if piece.target is operator.getitem and piece.all_input_nodes[0].target is _foreach_add_:
            piece.replace_all_uses_with(starts[piece.args[1]])  # type: ignore[index, arg-type]
        if not piece.users:
            graph.erase_node(piece)
    return True


def _first_use_of_weight(pieces: Sequence[fx.Node], place: str) -> fx.Node | None:
    """None unless the pieces are Dynamo's formula for a lerp."""
    targets = [piece.target for piece in pieces]
    if _foreach_addcmul_ in targets:
        return next((piece for piece in pieces if piece.target in _FIRST_USES_OF_WEIGHT), None)
    # Torch 2.11's formula is so plain that a program may write it too. Only the source line tells the two apart.
    line = place.rpartition("File ")[2].partition("\n")[2]
    is_lerp = _foreach_mul in targets and _foreach_add_ in targets and "_foreach_lerp_" in line
    return pieces[targets.index(_foreach_mul)] if is_lerp else None
