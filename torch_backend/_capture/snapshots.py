"""Which values of its inputs the backward pass sees, when the program changes them after the forward pass.

Eager's backward reads what it saved as it is by then, and nothing else. So what we compute again must start from a
snapshot, which is a copy made in the forward pass. A version counter cannot stand in for one: fused optimizers, batch
norms and writes through `.data` leave it as it was.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch.multiprocessing.reductions import StorageWeakRef

from torch_backend._ir.graph import leaves
from torch_backend._lower.nodes import is_view, owns_memory
from torch_backend._lower.table import aten

_SNAPSHOT = "restride_snapshot"
_UNCHECKED = "saved_tensor_with_no_vc_check"  # Torch's mark on what a custom function keeps as an attribute of `ctx`.


class Snapshots:
    """It prepares the joint graph when it is made, and `finish` completes the forward graph that is cut from it."""

    def __init__(self, joint: fx.Graph, weights: Collection[fx.Node]) -> None:
        """`weights` are the inputs that an optimizer or a module may change at any time."""
        self._saved_by_eager = _storages(filter(_is_read_by_backward, joint.nodes))
        inputs = [node for node in joint.find_nodes(op="placeholder") if _storages([node]) and _is_forward(node)]
        state = _read_state_late(joint, inputs)
        self._state = _storages(state)
        for node in inputs:
            # An activation that eager saves must stay as it is for eager's sake too.
            if node in state or node in weights or not _storages([node]) & self._saved_by_eager:
                _read_through_snapshots(node, checkpoints_too=node in state)

    def finish(self, forward: fx.GraphModule, count: int) -> None:
        """The first `count` outputs go to the caller, and the rest are saved."""
        graph = forward.graph
        for node in snapshots_in(graph):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")  # type: ignore[arg-type]
            node.target = aten.clone.default
            if not node.users:
                graph.erase_node(node)
        self._copy_what_may_change(graph, count)
        forward.recompile()

    def _copy_what_may_change(self, graph: fx.Graph, count: int) -> None:
        """Save a copy of an output that eager does not save, and of an input that the graph writes."""
        output = graph.output_node()
        inputs, results = graph.find_nodes(op="placeholder"), leaves(output.args)
        returned = [node for node in results[:count] if isinstance(node, fx.Node)]
        changed = _storages(write.args[0] for write in _writes(graph))
        # An output that is only a view gets a version counter of its own, so a change to it would go unnoticed.
        versioned = _storages([*inputs, *filter(owns_memory, returned)])
        safe = ((self._saved_by_eager & versioned) - changed) | self._state
        exposed = _storages([*inputs, *returned]) - safe
        for position, node in enumerate(results[count:], count):
            if _storages([node]) & exposed:
                results[position] = _added_after(node, aten.clone.default, node.meta["val"].clone())
                results[position].meta = node.meta | results[position].meta
        output.args = (tuple(results),)


def snapshots_in(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.meta.get(_SNAPSHOT)]


def _read_through_snapshots(source: fx.Node, checkpoints_too: bool) -> None:
    """The partitioner then weighs a copy against saving later values. Eager runs a checkpoint again on the input."""
    for view in _with_views(source):
        readers = [
            user
            for user in view.users
            if _is_forward(user)
            and user.op == "call_function"
            and not (_is_alias(user) or isinstance(user.meta.get("val"), torch.SymInt))
            and not _only_writes(user, view)
            and (checkpoints_too or not partitioners.must_recompute(user))
        ]
        if readers and _storages([view]):
            snapshot = _added_after(view, aten.alias_copy.default, view.meta["val"].clone())
            snapshot.meta |= {_SNAPSHOT: True, "partitioner_tag": "is_forward"}
            for reader in readers:
                reader.replace_input_with(view, snapshot)


def _read_state_late(joint: fx.Graph, inputs: Sequence[fx.Node]) -> list[fx.Node]:
    """Returns the inputs that custom functions write in the backward pass, or keep on `ctx`.

    Tracing takes the backward pass to follow at once, on the values that the forward pass left. Other calls may come
    between the two, so these reads are moved to the input itself.
    """
    after_forward = {write.args[0]: write.args[1] for write in _writes(joint) if _is_forward(write)}
    written = {write.args[0] for write in _writes(joint) if not _is_forward(write)}
    state = []
    for node in inputs:
        views = _with_views(after_forward.get(node, node))  # type: ignore[arg-type]
        is_unchecked = any(each.meta.get(_UNCHECKED) for each in (node, *views))
        if not (is_unchecked or node in written):
            continue
        state.append(node)
        node.meta[_UNCHECKED] = is_unchecked
        late: dict[fx.Node, fx.Node] = {}
        for view in views:
            readers = [user for user in view.users if not (_is_forward(user) or _only_writes(user, view))]
            if late:
                with joint.inserting_after(view):
                    late[view] = joint.node_copy(view, lambda arg, late=late: late.get(arg, arg))  # type: ignore[misc]
            else:
                late[view] = _added_after(node, aten.alias.default, node.meta["val"])
            late[view].meta["partitioner_tag"] = "must_be_in_backward"
            for reader in readers:
                reader.replace_input_with(view, late[view])
    return state


def _with_views(source: fx.Node) -> list[fx.Node]:
    """It and the forward pass's views of it, each after its base."""
    found = [source]
    for node in found:
        found += [user for user in node.users if _is_alias(user) and user.args[0] is node and _is_forward(user)]
    return found


def _is_alias(node: fx.Node) -> bool:
    return is_view(node) or (node.op == "call_function" and not owns_memory(node))


def _added_after(source: fx.Node, op: Any, value: torch.Tensor) -> fx.Node:
    graph = source.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if source.op == "placeholder" else source):
        node = graph.call_function(op, (source,))
    node.meta["val"] = value
    return node


def _writes(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=aten.copy_.default)


def _only_writes(user: fx.Node, node: fx.Node) -> bool:
    return user.target is aten.copy_.default and user.args[0] is node


def _is_forward(node: fx.Node) -> bool:
    """What a custom function's backward does has no tag."""
    return node.op == "output" or node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def _is_read_by_backward(node: fx.Node) -> bool:
    """Before the cut, these are the tensors that eager's autograd saves."""
    return any(
        (not _is_forward(user) or partitioners.must_recompute(user))
        and not isinstance(user.meta.get("val"), torch.SymInt)
        for user in node.users
    )


def _storages(nodes: Iterable[Any]) -> set[StorageWeakRef]:
    values = (node.meta.get("val") for node in nodes if isinstance(node, fx.Node))
    return {
        StorageWeakRef(x.untyped_storage()) for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided
    }
