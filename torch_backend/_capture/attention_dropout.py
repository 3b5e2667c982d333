"""Keep attention with dropout whole on the CPU, where torch would trace it as two products around stored weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

from torch_backend._lower.table import aten
from torch_backend._ops.dropped_attention import dropped_attention
from torch_backend._ops.random import random_seed

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = query, key, value, attn_mask
    is_dropped = 0 < dropout_p < 1 and torch.backends.cuda.math_sdp_enabled()  # Eager has no other kernel for it.
    if not (is_dropped and _are_plain(*operands) and _fit(*operands, is_causal, enable_gqa)):
        torchs: Any = aten.scaled_dot_product_attention.default._op_dk
        settings = {"scale": scale, "enable_gqa": enable_gqa}
        return torchs(DispatchKey.CompositeImplicitAutograd, *operands, dropout_p, is_causal, **settings)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        shown, hidden = (aten.scalar_tensor(x, dtype=query.dtype, device=query.device) for x in (0, -math.inf))
        attn_mask = aten.where.self(attn_mask, shown, hidden)
    return dropped_attention(query, key, value, attn_mask, random_seed(query.device), dropout_p, is_causal, scale)[0]


def _are_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Subclasses and torch.func's transforms have no rules for our op, and it has no gradient for a mask."""
    tensors = [x for x in (q, k, v, mask) if x is not None]
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    if not all(type(x) is FunctionalTensor and x.is_cpu and x.layout == torch.strided for x in tensors):
        return False
    if mask is not None and (mask.requires_grad or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return False
    return q.dtype in _TYPES and all(x.dtype == q.dtype and x.dim() == 4 for x in (q, k, v))


def _fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> bool:
    """Whether eager accepts these sizes with no broadcast but the mask's, and each product is one of matrices."""
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if not all(map(guard_or_false, (batch > 0, heads > 0, k.shape[1] > 0, queries > 1, keys > 1, width > 1))):
        return False
    if mask is not None:
        pairs = zip(reversed(mask.shape), (keys, queries, heads, batch), strict=False)
        if causal or not 2 <= mask.dim() <= 4 or not all(guard_or_false((n == 1) | (n == m)) for n, m in pairs):
            return False
    heads_fit = heads % k.shape[1] == 0 if grouped else heads == k.shape[1]
    keys_fit = sym_eq((k.shape[0], k.shape[3], *k.shape[:3]), (batch, width, *v.shape[:3]))
    return all(map(guard_or_false, (heads_fit, keys_fit, v.shape[3] > 1)))
