"""Our side of AOTAutograd: how it traces, what it learned of a graph, and a few decompositions."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._functorch import config
from torch._inductor.fx_passes import dedupe_symint_uses

from torch_backend._capture.recurrent_layers import recurrent_layers_kept_whole
from torch_backend._capture.stand_ins import corrected_stand_ins
from torch_backend._lower.table import aten
from torch_backend._ops.random import random_mask, random_seed

_BATCH_NORM = aten._native_batch_norm_legit_functional.default


def traced_facts() -> Any:
    """What AOTAutograd found out about the inputs and outputs of the graph in tracing now, or None."""
    context = torch._guards.TracingContext.try_get()
    return None if context is None else context.fw_metadata


def leave_statistics_uncounted(module: fx.GraphModule) -> None:
    """Eager's batch norm updates its running statistics without counting that in their version counters. AOTAutograd
    would count it, and so fail the backward pass of an earlier call that saved them."""
    facts, inputs = traced_facts(), module.graph.find_nodes(op="placeholder")
    if facts is None or len(facts.input_info) != len(inputs):
        return
    for write in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        statistic, value = write.args[:2]
        while value.target is operator.getitem and value.args[0].target is _BATCH_NORM and value.args[1] in (3, 4):
            value = value.args[0].args[value.args[1]]  # The new mean and variance have the old ones' positions.
        if value is statistic:
            counted = facts.mutated_graph_handled_indices_seen_by_autograd
            counted[:] = [n for n in counted if inputs[n] is not statistic]


@contextlib.contextmanager
def tracing_as_eager_runs() -> Iterator[None]:
    """Trace the backward pass outside autocast, and keep each op that gives a data-dependent size.

    Once a check has equated such a size with another, nothing may use the op, yet its result must still be tested.
    """
    is_impure, merge_sizes = fx.Node.is_impure, dedupe_symint_uses.dedupe_symints
    autocast = "off" if config.backward_pass_autocast == "same_as_forward" else config.backward_pass_autocast
    with (
        config.patch(backward_pass_autocast=autocast),
        corrected_stand_ins(),
        recurrent_layers_kept_whole(),
        # Or on torch 2.11, a compiled function that another thread calls meanwhile believes that FX is tracing it.
        patch.object(torch.compiler, "_is_compiling_flag", True),
        patch.object(fx.Node, "is_impure", lambda node, *a, **k: _gives_a_size(node) or is_impure(node, *a, **k)),
        patch.object(
            dedupe_symint_uses, "dedupe_symints", lambda g: any(map(_gives_a_size, g.nodes)) or merge_sizes(g)
        ),
    ):
        yield


def _gives_a_size(node: fx.Node) -> bool:
    return any(symbol.is_integer for symbol in node.meta.get("unbacked_bindings", ()))


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.is_floating_point() or not 0 <= p <= 1:
        return NotImplemented
    kept = random_mask(random_seed(x.device), x.shape, 1 - p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _bernoulli(like: Tensor, p: float, generator: torch.Generator | None = None) -> Any:
    """In-place, channel and alpha dropout, and stochastic depth, arrive as this."""
    if generator is not None or not 0 <= p <= 1:
        return NotImplemented
    layout = torch.empty_like(like)  # Left unused, or drawing the mask again in the backward pass would need `like`.
    blank = torch.empty_strided(layout.shape, layout.stride(), dtype=like.dtype, device=like.device)
    return aten.copy.default(blank, random_mask(random_seed(like.device), like.shape, p))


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
# Ops with no rule, whose decompositions in torch agree with eager on OpInfo's samples and are no slower.
FROM_TORCH = [getattr(aten, name).default for name in "dist linalg_cross mvlgamma renorm special_entr trace".split()]
DECOMPOSITIONS = {
    **get_decompositions(FROM_TORCH),
    aten.native_dropout.default: _dropout,
    aten.bernoulli.p: _bernoulli,
    aten._unique.default: lambda *args: aten._unique2.default(*args)[:2],  # Torch 2.11 traces its size as 1.
    aten._foreach_pow.ScalarAndTensor: lambda base, xs: [torch.pow(base, x) for x in xs],  # For eager's strides.
    **{norm: _in_float32(norm) for norm in _NORMS},
    **{(op := getattr(aten, f"{name}_backward").default): _without_values(op) for name in _SHAPED_BY_OPERAND},
}
