"""Autograd beyond one plain backward pass: forward mode, batched gradients, and gradients of gradients.

AOTAutograd gets each of these wrong, some without a word. Here they give eager's answer or a clear error.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers
from torch.autograd import forward_ad

_NO_SECOND_BACKWARD = (
    "restride: a gradient made with create_graph=True cannot be differentiated again through compiled code. "
    'Run the forward pass of this step in eager, for instance under torch.compiler.set_stance("force_eager").'
)
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def _any_dual(values: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)


def unless_dual(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels know nothing of forward-mode tangents, and no guard of Dynamo's looks for them."""
    return lambda *args: eager(*args) if forward_ad._current_level >= 0 and _any_dual(args) else compiled(*args)


def gradient_positions(backward: fx.Graph) -> list[int]:
    return [n for n, node in enumerate(backward.find_nodes(op="placeholder")) if node.name.startswith("tangents")]


def unless_transformed(
    compiled: Callable[..., Any], eager: Callable[..., Any], gradients: Sequence[int]
) -> Callable[..., Any]:
    """For a backward graph, whose gradients may come in batches, as from `jacobian(vectorize=True)`, or be dual."""

    def run(args: list[Any]) -> Any:
        batched = any(isinstance(args[n], torch.Tensor) and _is_batched(args[n]) for n in gradients)
        return eager(*args) if batched or (forward_ad._current_level >= 0 and _any_dual(args)) else compiled(args)

    return run


def amend_autograd_function(facts: Any) -> None:
    """`facts` identify the autograd function that AOTAutograd has just made for a graph."""
    facts.bw_donated_idxs = []  # We never write into a saved tensor, so `retain_graph` needs no refusal.
    for function in torch.autograd.Function.__subclasses__():
        if getattr(function, "metadata", None) is facts:
            _amend(function)


def _amend(function: Any) -> None:
    forward, backward = function.forward, function.backward

    def anchored_forward(ctx: Any, *args: Any) -> Any:
        # A gradient may depend on every input. AOTAutograd links it only to those that it saved, so a second
        # backward pass toward another input would leave out that term instead of reaching the error.
        with torch.enable_grad():
            inputs = [x for x in args if getattr(x, "requires_grad", False)]
            ctx.anchor = _failing_in_backward([torch.empty(0), *inputs])[0]
        return forward(ctx, *args)

    def anchored_backward(ctx: Any, *args: Any) -> Any:
        given = args[0] if getattr(function, "boxed_grads_call", False) else args
        if any(isinstance(x, torch.Tensor) and _is_batched(x) for x in given):
            with patch.object(runtime_wrappers, "coerce_to_expected_memory_format", _coerce_batched):
                results = backward(ctx, *args)
        else:
            results = backward(ctx, *args)
        if not torch.is_grad_enabled():
            return results
        return tuple(x if x is None else _failing_in_backward([x, ctx.anchor])[0] for x in results)

    function.forward, function.backward = staticmethod(anchored_forward), staticmethod(anchored_backward)


def _failing_in_backward(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The same tensors, from one autograd node that depends on them all and raises when it is reached."""
    results: Any = torch._C._functions.DelayedError(_NO_SECOND_BACKWARD, len(tensors))(*tensors)
    return results if len(tensors) > 1 else [results]


_coerce = runtime_wrappers.coerce_to_expected_memory_format


def _coerce_batched(x: torch.Tensor, layout: Any) -> torch.Tensor:
    """AOTAutograd would copy a batch of gradients into memory for one."""
    if _is_batched(x) and layout.memory_format is None:
        return x.new_empty_strided(layout.size, layout.stride).copy_(x)
    return _coerce(x, layout)
