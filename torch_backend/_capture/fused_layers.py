"""In inference, torch runs `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` as one op each.

That would hide their products from the compiler and from `precision`, so these forms of the two ops are traced.
"""

import math
from typing import Any

import torch
from torch import Tensor, layer_norm
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

_PADDING_MASK = 1  # The `mask_type` of a mask of [batch, key]. The others broadcast over the scores as they are.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As in eager, any value of the mask but 0 hides a key, and a query that sees none gets NaN."""
    if query is key is value:
        projected = [*linear(query, qkv_weight, qkv_bias).chunk(3, -1)]
    else:
        projected = [*map(linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))]
    q, k, v = (x.unflatten(-1, (num_head, embed_dim // num_head)).transpose(1, 2) for x in projected)
    if mask is None and not need_weights:
        heads = scaled_dot_product_attention(q, k, v)
    else:
        scores = q @ k.mT / math.sqrt(embed_dim // num_head)
        if mask is not None:
            scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -math.inf)
        weights = scores.softmax(-1)
        heads = weights @ v
    result = linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _attention(x, x, x, embed_dim, num_heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        return linear(gelu(hidden) if use_gelu else hidden.relu(), ffn_weight_2, ffn_bias_2)

    x = src
    for part, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = x + part(layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = layer_norm(x + part(x), [embed_dim], weight, bias, eps)
    return x.contiguous()


UNFUSED: dict[Any, Any] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}


def _on_the_cpu(op: Any, form: Any) -> Any:
    def layer(*args: Any, **kwargs: Any) -> Any:
        first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        return (form if first.is_cpu else op)(*args, **kwargs)

    return layer


# Elsewhere no product is generated, and torch's one op is faster than its parts.
UNFUSED_ON_THE_CPU = {op: _on_the_cpu(op, form) for op, form in UNFUSED.items()}
