"""Split a joint graph into a forward and a backward, which computes cheap values again rather than saving them."""

import contextlib
import dataclasses
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import compile_utils, partitioners
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import detect_fake_mode
from torch._prims.rng_prims import run_and_save_rng_state
from torch.utils.checkpoint import CheckpointPolicy

from torch_backend._capture.snapshots import Snapshots, snapshots_in
from torch_backend._lower.nodes import REPLAYS, op_of, packet_of
from torch_backend._lower.saved import mark_saved
from torch_backend._lower.table import RULES, aten
from torch_backend._ops.random import random_mask, random_seed
from torch_backend._ops.usage import used_groups
from torch_backend._ops.whole import circular_pad

# Torch's partitioner expects ops to have been decomposed, so its lists lack these.
_VIEWS = "transpose split_with_sizes unbind diagonal unfold _unsafe_view"
_CHEAP = """
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d cat stack roll flip repeat tril pixel_shuffle pixel_unshuffle channel_shuffle slice_scatter
    select_scatter copy fill ones_like new_ones new_full masked_fill floor_divide leaky_relu hardtanh hardsigmoid
    hardswish elu _prelu_kernel _native_batch_norm_legit_no_training empty_strided
"""
_OURS = (random_mask, circular_pad)


def partition(
    examples: Sequence[Any], joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The cut is where the fewest bytes have to be saved. `examples` are the inputs of Dynamo's graph."""
    for node in joint.graph.find_nodes(op="call_function", target=random_seed):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # Checkpointing then needs no generator state.
    for node in joint.graph.find_nodes(op="call_function", target=used_groups):
        node.meta["partitioner_tag"] = "must_be_in_backward"
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")  # A saved view would fix a layout.
    joint.graph.eliminate_dead_code()
    static = set(options.get("static_lifetime_input_indices") or ())
    snapshots = Snapshots(joint.graph, _weights(joint.graph, examples, static))
    joint.graph.eliminate_dead_code()
    draws = [packet_of(node) for node in joint.graph.nodes if _may_draw(node)]
    op_lists, choose = _with_our_ops(partitioners.get_default_op_list()), partitioners.choose_saved_values_set

    def choose_with_unrepeatable(graph: fx.Graph, info: Any, *args: Any, **kwargs: Any) -> list[fx.Node]:
        unrepeatable = [*_drawn(info.required_fw_nodes), *snapshots_in(graph)]  # Torch drops those that are not read.
        return [*dict.fromkeys([*choose(graph, info, *args, **kwargs), *unrepeatable])]

    # The partitioner takes none of this as an argument. Dynamo's lock lets one graph compile at a time.
    with (
        patch.object(partitioners, "get_default_op_list", lambda: op_lists),
        patch.object(partitioners, "choose_saved_values_set", choose_with_unrepeatable),
        patch.object(compile_utils, "rand_ops", [*compile_utils.rand_ops, *draws]),  # Never a common subexpression.
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    for node in (*forward.graph.nodes, *backward.graph.nodes):
        give_replayed_draw_its_value(node)
    snapshots.finish(forward, options["num_fwd_outputs"])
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


def give_replayed_draw_its_value(node: fx.Node) -> None:
    """The partitioner wraps a checkpoint's random ops in calls that set the generator, and leaves those untraced."""
    if node.target in REPLAYS and "val" not in node.meta:
        op = op_of(node)
        given = node.args[node.args.index(op) + 1 :], {k: x for k, x in node.kwargs.items() if k != "rng_state"}
        args, kwargs = fx.node.map_arg(given, lambda arg: arg.meta["val"])
        with detect_fake_mode() or contextlib.nullcontext():
            node.meta["val"] = op(*args, **kwargs)
        if node.target is run_and_save_rng_state:
            state = next(user for user in node.users if user.args[1] == 0)
            node.meta["val"] = state.meta["val"], node.meta["val"]


def _weights(joint: fx.Graph, examples: Sequence[Any], static: Collection[int]) -> set[fx.Node]:
    """Parameters and buffers, and any other leaf that an optimizer could hold."""

    def is_trained_leaf(node: fx.Node) -> bool:
        origin: Any = node.meta.get("desc")
        while hasattr(origin, "base"):  # A part of a tensor subclass.
            origin = origin.base
        x = examples[origin.idx] if isinstance(origin, PlainAOTInput) else None
        return isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf

    primals = filter(partitioners._is_primal, joint.find_nodes(op="placeholder"))
    return {node for n, node in enumerate(primals) if n in static or is_trained_leaf(node)}
