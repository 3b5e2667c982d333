"""Our side of AOTAutograd: what it learned of a graph, a few decompositions, and what to save for the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from torch_backend._frontend.saved import mark_saved
from torch_backend._lower.table import RULES, aten
from torch_backend._ops.random import random_mask, random_seed
from torch_backend._ops.whole import circular_pad


def traced_facts() -> Any:
    """What AOTAutograd found out about the inputs and outputs of the graph in tracing now, or None."""
    context = torch._guards.TracingContext.try_get()
    return None if context is None else context.fw_metadata


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.is_floating_point() or not 0 <= p <= 1:
        return NotImplemented
    kept = random_mask(random_seed(x.device), x.shape, 1 - p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _bernoulli(like: Tensor, p: float, generator: torch.Generator | None = None) -> Any:
    """In-place, channel and alpha dropout, and stochastic depth, arrive as this."""
    if generator is not None or not 0 <= p <= 1:
        return NotImplemented
    return aten.copy.default(torch.empty_like(like), random_mask(random_seed(like.device), like.shape, p))


def _in_float32(norm: Any) -> Callable[..., Any]:
    """Given half values and float32 parameters, as under autocast, eager's CPU norms keep their statistics and the
    parameters' gradients in float32. Tracing would round those to the half type."""

    def decomposition(first: Tensor, *rest: Any) -> Any:
        types = {x.dtype for x in (first, *rest) if isinstance(x, Tensor)}
        if first.device.type != "cpu" or first.dtype.itemsize != 2 or types != {first.dtype, torch.float32}:
            return NotImplemented
        result, *others = norm(*(x.float() if isinstance(x, Tensor) else x for x in (first, *rest)))
        return None if result is None else result.to(first.dtype), *others

    return decomposition


def _without_values(backward: Any) -> Callable[..., Any]:
    """It reads only the shape and strides of the forward's operand, which therefore need not be saved."""

    def decomposition(grad: Tensor, x: Tensor, *rest: Any) -> Any:
        if hasattr(x, "is_blank"):
            return NotImplemented
        blank: Any = grad.new_empty_strided(x.shape, x.stride())
        blank.is_blank = True
        return backward(grad, blank, *rest)

    return decomposition


_POOLS = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "avg_pool{}d", "_adaptive_avg_pool{}d")
_SHAPED_BY_OPERAND = [
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
    *(pool.format(rank) for pool in _POOLS for rank in (2, 3)),
]
_NORMS = (
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten.native_batch_norm_backward.default,
)
DECOMPOSITIONS = {
    aten.native_dropout.default: _dropout,
    aten.bernoulli.p: _bernoulli,
    **{norm: _in_float32(norm) for norm in _NORMS},
    **{(op := getattr(aten, f"{name}_backward").default): _without_values(op) for name in _SHAPED_BY_OPERAND},
}

# Torch's partitioner expects ops to have been decomposed, so its lists lack these.
_VIEWS = "transpose split_with_sizes unbind diagonal unfold _unsafe_view"
_CHEAP = """
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d cat stack roll flip repeat tril pixel_shuffle pixel_unshuffle channel_shuffle slice_scatter
    select_scatter copy fill ones_like new_ones new_full masked_fill floor_divide leaky_relu hardtanh hardsigmoid
    hardswish elu _prelu_kernel _native_batch_norm_legit_no_training
"""
_OURS = (random_mask, circular_pad)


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


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Split a joint graph where the fewest bytes have to be saved, computing cheap values again in the backward."""
    for serial, node in enumerate(joint.graph.find_nodes(op="call_function", target=random_seed)):
        node.args = (node.args[0], serial)  # Or else two draws would be merged as a common subexpression.
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # Checkpointing then needs no generator state.
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")  # A saved view would fix a layout.
    joint.graph.eliminate_dead_code()
    # The partitioner takes no list of ops as an argument. Dynamo's lock lets one graph compile at a time.
    default_list = partitioners.get_default_op_list
    ours = _with_our_ops(default_list())
    partitioners.get_default_op_list = lambda: ours
    try:
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    finally:
        partitioners.get_default_op_list = default_list
    mark_saved(forward, backward, options["num_fwd_outputs"])
    return forward, backward
