"""Split a joint graph into a forward and a backward, which computes cheap values again rather than saving them."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import compile_utils, partitioners
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from torch_backend._ir.graph import leaves
from torch_backend._lower.nodes import owns_memory, packet_of
from torch_backend._lower.saved import mark_saved
from torch_backend._lower.table import RULES, aten
from torch_backend._ops.random import random_mask, random_seed
from torch_backend._ops.whole import circular_pad

# Torch's partitioner expects ops to have been decomposed, so its lists lack these.
_VIEWS = "transpose split_with_sizes unbind diagonal unfold _unsafe_view"
_CHEAP = """
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d cat stack roll flip repeat tril pixel_shuffle pixel_unshuffle channel_shuffle slice_scatter
    select_scatter copy fill ones_like new_ones new_full masked_fill floor_divide leaky_relu hardtanh hardsigmoid
    hardswish elu _prelu_kernel _native_batch_norm_legit_no_training
"""
_OURS = (random_mask, circular_pad)


def partition(
    examples: Sequence[Any], joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The cut is where the fewest bytes have to be saved. `examples` are the inputs of Dynamo's graph."""
    for node in joint.graph.find_nodes(op="call_function", target=random_seed):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # Checkpointing then needs no generator state.
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")  # A saved view would fix a layout.
    joint.graph.eliminate_dead_code()
    saved_by_eager = _storages(filter(_is_read_by_backward, joint.graph.nodes))
    draws = [packet_of(node) for node in joint.graph.nodes if _may_draw(node)]
    op_lists, choose = _with_our_ops(partitioners.get_default_op_list()), partitioners.choose_saved_values_set

    def choose_with_draws(graph: fx.Graph, info: Any, *args: Any, **kwargs: Any) -> list[fx.Node]:
        return [*dict.fromkeys([*choose(graph, info, *args, **kwargs), *_drawn(info.required_fw_nodes)])]

    # The partitioner takes none of this as an argument. Dynamo's lock lets one graph compile at a time.
    with (
        patch.object(partitioners, "get_default_op_list", lambda: op_lists),
        patch.object(partitioners, "choose_saved_values_set", choose_with_draws),
        patch.object(compile_utils, "rand_ops", [*compile_utils.rand_ops, *draws]),  # Never a common subexpression.
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    _copy_what_may_change(forward, options["num_fwd_outputs"], examples, saved_by_eager)
    mark_saved(forward, backward, options["num_fwd_outputs"])
    return forward, backward


def _with_our_ops(theirs: Any) -> Any:
    views = [getattr(aten, name) for name in _VIEWS.split()]
    cheap = [*views, *(getattr(aten, name) for name in _CHEAP.split()), *(op.overloadpacket for op in _OURS)]
    fused = [getattr(op, "overloadpacket", op) for op in RULES]
    return dataclasses.replace(
        theirs,
        view_ops={*theirs.view_ops, *views},
        recomputable_ops={*theirs.recomputable_ops, *cheap},
        fusible_ops={*theirs.fusible_ops, *cheap, *fused},
    )


def _may_draw(node: fx.Node) -> bool:
    """Whether running the node again could give other values. A custom op need not say that it is random."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return False
    names = [argument.name for argument in op._schema.arguments]
    if "dropout_p" in names:  # Attention.
        return bool((dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p"))
    is_custom = op.namespace not in ("aten", "prims", "restride") and not op.namespace.endswith("c10d_functional")
    return is_custom or torch.Tag.nondeterministic_seeded in op.tags


def _drawn(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The random tensors, which are saved whatever the memory budget. Checkpointing replays its own draws."""
    draws = [node for node in nodes if _may_draw(node) and not partitioners.must_recompute(node)]
    parts = [user for node in draws for user in node.users if user.target is operator.getitem]
    return [node for node in draws + parts if isinstance(node.meta.get("val"), torch.Tensor)]


def _is_read_by_backward(node: fx.Node) -> bool:
    """Before the cut, these are the tensors that eager's autograd saves."""
    return any(
        (partitioners._has_tag_is_backward(user) or partitioners.must_recompute(user))
        and not isinstance(user.meta.get("val"), torch.SymInt)
        for user in node.users
    )


def _storages(nodes: Iterable[Any]) -> set[StorageWeakRef]:
    values = (node.meta.get("val") for node in nodes if isinstance(node, fx.Node))
    return {
        StorageWeakRef(x.untyped_storage()) for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided
    }


def _copy_what_may_change(
    forward: fx.GraphModule, count: int, examples: Sequence[Any], saved_by_eager: set[StorageWeakRef]
) -> None:
    """Save a copy of an input or output that the program is free to change before the backward pass.

    It may change any that eager does not save, as in `h += f(h)`. A leaf that requires grad is left as it is: only an
    optimizer changes one, and its version counter tells of that.
    """
    graph, output = forward.graph, forward.graph.output_node()
    inputs, results = graph.find_nodes(op="placeholder"), leaves(output.args)
    returned = [node for node in results[:count] if isinstance(node, fx.Node)]
    parameters = [node for node in inputs if _is_parameter(node, examples)]
    changed = [node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)]
    # An output that is only a view gets a version counter of its own, so a change to it would go unnoticed.
    versioned = _storages([*inputs, *filter(owns_memory, returned)])
    safe = ((saved_by_eager & versioned) | _storages(parameters)) - _storages(changed)
    exposed = _storages([*inputs, *returned]) - safe
    for position, node in enumerate(results[count:], count):
        if _storages([node]) & exposed:
            with graph.inserting_after(inputs[-1] if node.op == "placeholder" else node):
                results[position] = copy = graph.call_function(aten.clone.default, (node,))
            copy.meta = node.meta | {"val": node.meta["val"].clone()}
    output.args = (tuple(results),)
    forward.recompile()


def _is_parameter(node: fx.Node, examples: Sequence[Any]) -> bool:
    origin: Any = node.meta.get("desc")
    while hasattr(origin, "base"):  # A part of a tensor subclass.
        origin = origin.base
    x = examples[origin.idx] if isinstance(origin, PlainAOTInput) else None
    return isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
