"""Export torch's transformer layers as eager runs them.

In evaluation they have fast paths, which they avoid while they are exported. Those differ from the slow ones: in what
a float mask means, in a query that sees no key, and in the padded positions of an encoder's result.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import activation

from torch_backend._capture.fused_layers import UNFUSED
from torch_backend._runtime.conform import PLAIN_TENSORS

_PLAIN_TYPES = (*PLAIN_TENSORS, torch._subclasses.FakeTensor)
_is_in_layer = contextvars.ContextVar("is_in_layer", default=False)


@contextlib.contextmanager
def fast_paths_taken() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, form in UNFUSED.items():
            stack.enter_context(patch.object(torch, op.__name__, form))
        # Export's modes would make a layer believe that every tensor has a `__torch_function__`.
        questions = (torch.overrides, "has_torch_function", _has_subclass), (activation, "_is_make_fx_tracing", _never)
        for owner, name, answer in questions:
            stack.enter_context(patch.object(owner, name, _in_layers(answer, getattr(owner, name))))
        for layer in (nn.MultiheadAttention, nn.TransformerEncoderLayer):
            stack.enter_context(patch.object(layer, "forward", _unaware_of_tracing(layer.forward)))
        stack.enter_context(patch.object(nn.TransformerEncoder, "forward", _encoder(nn.TransformerEncoder.forward)))
        yield


def _never() -> bool:
    return False


def _has_subclass(values: Any) -> bool:
    return any(isinstance(x, Tensor) and type(x) not in _PLAIN_TYPES for x in values)


def _unaware_of_tracing(forward: Any) -> Any:
    @functools.wraps(forward)
    def unaware(*args: Any, **kwargs: Any) -> Any:
        token = _is_in_layer.set(True)
        try:
            return forward(*args, **kwargs)
        finally:
            _is_in_layer.reset(token)

    return unaware


def _in_layers(answer: Any, usual: Any) -> Any:
    return lambda *args: (answer if _is_in_layer.get() else usual)(*args)


def _encoder(original: Any) -> Any:
    """Eager nests a batch whose padding is all at the ends, and pads the result again with zeros."""

    @functools.wraps(original)
    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Tensor:
        if mask is not None or src_key_padding_mask is None or not _may_nest(self, src):
            return original(self, src, mask, src_key_padding_mask, is_causal)
        padding = src_key_padding_mask != 0
        at_the_ends = torch.arange(src.shape[1], device=src.device) >= (~padding).sum(1, keepdim=True)
        if getattr(self, "mask_check", True):
            dropped = padding & (padding == at_the_ends).all()
        else:
            dropped = padding = at_the_ends
        x = src.masked_fill(dropped[..., None], 0)
        for layer in self.layers:
            x = layer(x, is_causal=bool(is_causal), src_key_padding_mask=padding)
        x = x.masked_fill(dropped[..., None], 0)
        return x if self.norm is None else self.norm(x)

    return forward


def _may_nest(encoder: Any, src: Tensor) -> bool:
    """The conditions of `nn.TransformerEncoder.forward` that do not concern the masks."""
    first = encoder.layers[0]
    tensors = [src, *first.parameters()]
    is_trained = first.training or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    is_enabled = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    return is_enabled and src.dim() == 3 and not (is_trained or torch.is_autocast_enabled() or _has_subclass(tensors))
