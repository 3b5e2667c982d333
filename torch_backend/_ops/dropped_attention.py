"""Attention with dropout, as one op and its gradients. On the CPU, torch takes it apart and saves every weight.

The mask is a pure function of a seed, so the backward pass draws it again. The weights are found again from two
numbers for each query: `exp(score - shift) / total`. One log-sum-exp would lose the total beside a huge shift.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_backend._ops.random import random_mask

_SETTINGS = "Tensor? mask, Tensor seed, float dropout, bool causal, float? scale"


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _factor(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = q.float() @ _for_each_head(k, q).mT * _factor(q, scale)
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def _kept(weights: Tensor, seed: Tensor, dropout: float) -> Tensor:
    return random_mask(seed, weights.shape, 1 - dropout).float() / (1 - dropout)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor, dropout: float, causal: bool, scale: Any
) -> tuple[Tensor, ...]:
    scores = _scores(q, k, mask, causal, scale)
    top = scores.amax(-1)
    shift = top.masked_fill(top == -math.inf, 0)
    weights = (scores - shift[..., None]).exp()
    total = weights.sum(-1)
    total = total.masked_fill(total == 0, 1)
    out = (weights / total[..., None] * _kept(weights, seed, dropout)) @ _for_each_head(v, q)
    return out.to(q.dtype).contiguous(), shift.contiguous(), total.contiguous()


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, shift: Tensor, total: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    mask, seed, dropout, causal, scale = settings
    weights = (_scores(q, k, mask, causal, scale) - shift[..., None]).exp() / total[..., None]
    kept, grad = _kept(weights, seed, dropout), grad.float()
    mean = (grad * out).sum(-1, keepdim=True)
    of_scores = weights * (grad @ _for_each_head(v, q).mT * kept - mean) * _factor(q, scale)
    shared = of_scores.mT @ q.float(), (weights * kept).mT @ grad
    found = of_scores @ _for_each_head(k, q), *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in shared)
    return tuple(_by_token(x).copy_(gradient) for x, gradient in zip((q, k, v), found, strict=True))


def _by_token(x: Tensor) -> Tensor:
    """A blank in which a token's heads lie together, as a projection gives them."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


def _blank_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    statistics = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    return q.new_empty((*q.shape[:3], v.shape[3])), *statistics


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.settings = inputs[5:]


def _derivative(ctx: Any, grad: Tensor, *_: Any) -> Any:
    return *dropped_attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


_library = torch.library.Library("restride", "FRAGMENT")
_library.define(f"dropped_attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    "dropped_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor shift, Tensor total, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
_library.impl("dropped_attention", _forward, "CompositeExplicitAutograd")
_library.impl("dropped_attention", _blank_results, "Meta")
_library.impl("dropped_attention_backward", _backward, "CompositeExplicitAutograd")
_library.impl("dropped_attention_backward", lambda _, *operands: tuple(map(_by_token, operands[:3])), "Meta")
dropped_attention = torch.ops.restride.dropped_attention.default
dropped_attention_backward = torch.ops.restride.dropped_attention_backward.default
torch.library.register_autograd(dropped_attention, _derivative, setup_context=_remember, lib=_library)
