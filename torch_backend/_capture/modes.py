"""Autograd beyond one plain backward pass: forward mode, batched gradients, and gradients of gradients.

AOTAutograd gets each of these wrong, some without a word. Here they give eager's answer or a clear error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_backend._ops.usage import Reach, members

_NO_SECOND_BACKWARD = (
    "restride: a gradient made with create_graph=True cannot be differentiated again through compiled code. "
    'Run the forward pass of this step in eager, for instance under torch.compiler.set_stance("force_eager").'
)
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def has_tangents(values: Sequence[Any]) -> bool:
    """Kernels know nothing of forward-mode tangents, and no guard of Dynamo's looks for them."""
    if forward_ad._current_level < 0:
        return False
    return any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)


def gradient_positions(backward: fx.Graph) -> list[int]:
    return [n for n, node in enumerate(backward.find_nodes(op="placeholder")) if node.name.startswith("tangents")]


def unless_transformed(
    compiled: Callable[..., Any], eager: Callable[..., Any], gradients: Sequence[int]
) -> Callable[..., Any]:
    """For a backward graph, whose gradients may come in batches, as from `jacobian(vectorize=True)`, or be dual."""

    def run(args: list[Any]) -> Any:
        batched = any(isinstance(args[n], torch.Tensor) and _is_batched(args[n]) for n in gradients)
        return eager(*args) if batched or has_tangents(args) else compiled(args)

    return run


def amend_autograd_function(facts: Any, reach: Reach) -> None:
    """`facts` identify the autograd function that AOTAutograd has just made for a graph."""
    for function in torch.autograd.Function.__subclasses__():
        if _is_made_from(function, facts):
            _amend(function, facts, reach)


def _is_made_from(function: Any, facts: Any) -> bool:
    unpacked = getattr(function, "maybe_subclass_metadata", None)
    return getattr(function, "metadata", None) is facts or bool(unpacked and unpacked.fw_metadata is facts)


def _amend(function: Any, facts: Any, reach: Reach) -> None:
    forward, backward, key = function.forward, function.backward, function._compiled_autograd_key
    is_boxed, differentiable = getattr(function, "boxed_grads_call", False), members(reach.outputs)
    # We never write into a saved tensor, so `retain_graph` needs no refusal.
    facts.bw_donated_idxs = function.metadata.bw_donated_idxs = []

    def anchored_forward(ctx: Any, *args: Any) -> Any:
        # A gradient may depend on every input. AOTAutograd links it only to those that it saved, so a second
        # backward pass toward another input would leave out that term instead of reaching the error.
        with torch.enable_grad():
            inputs = [x for x in args if getattr(x, "requires_grad", False)]
            ctx.anchor = _failing_in_backward([torch.empty(0), *inputs])[0]
        results = forward(ctx, *args)
        ctx.set_materialize_grads(False)  # An unused output must be told from one whose gradient is zero.
        ctx.zeros = {n: _zeros_like_later(results[n]) for n in differentiable if len(differentiable) > 1}
        return results

    def backward_of_all(ctx: Any, gradients: list[Any]) -> Any:
        for n, zeros in ctx.zeros.items():
            if gradients[n] is None:
                gradients[n] = zeros()
        args = [gradients] if is_boxed else gradients
        if not any(isinstance(x, torch.Tensor) and _is_batched(x) for x in gradients):
            return backward(ctx, *args)
        with patch.object(runtime_wrappers, "coerce_to_expected_memory_format", _coerce_batched):
            return backward(ctx, *args)

    def anchored_backward(ctx: Any, *args: Any) -> Any:
        gradients = args[0] if is_boxed else [*args]
        used = sum(1 << n for n in differentiable if gradients[n] is not None)
        results = reach.gradients(used, lambda: backward_of_all(ctx, gradients))
        if not torch.is_grad_enabled():
            return results
        return tuple(x if x is None else _failing_in_backward([x, ctx.anchor])[0] for x in results)

    def key_for_compiled_autograd(ctx: Any) -> Any:
        ctx.set_materialize_grads(True)  # It copies the backward graph, and never calls our function.
        return key(ctx)

    function.forward, function.backward = staticmethod(anchored_forward), staticmethod(anchored_backward)
    function._compiled_autograd_key = staticmethod(key_for_compiled_autograd)


def _zeros_like_later(x: Any) -> Callable[[], Any]:
    """It does not keep the values of `x` alive. The backward graph was traced for a gradient of the same class."""
    if not is_traceable_wrapper_subclass(x):
        return functools.partial(torch.zeros, x.shape, dtype=x.dtype, layout=x.layout, device=x.device)
    names, context = x.__tensor_flatten__()
    parts = {name: getattr(x, name) for name in names}
    zeros = {name: _zeros_like_later(part) for name, part in parts.items() if _holds_values(part)}
    structure = {name: part for name, part in parts.items() if name not in zeros}  # Such as offsets, or a device mesh.
    unflatten, shape, strides = type(x).__tensor_unflatten__, x.size(), x.stride()
    return lambda: unflatten(structure | {name: make() for name, make in zeros.items()}, context, shape, strides)


def _holds_values(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and (part.is_floating_point() or part.is_complex())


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
