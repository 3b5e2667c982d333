"""Attention in training. The forward pass keeps each query's normalizer, from which the backward finds the weights.

    weights = exp(scores - shift) / total;    slopes = weights * (grad @ v.T - sum(grad * out))
    of q = slopes @ k;    of k = slopes.T @ q;    of v = weights.T @ grad

Each gradient is a chained product, so no score is stored. Those of the keys and the values share a kernel.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_backend._ir.expr import Expr, apply, const
from torch_backend._ir.products import Attention, Normalizer, Softmax
from torch_backend._ir.view import Indices, Multiplied, View, computed, reduction
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.scores import Scores
from torch_backend._lower.products.sums import finished
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.layout import Shape, dense_strides, indices_over, only_axes, stride_order
from torch_backend._symbolic.ranges import ceil_div
from torch_backend.errors import Rejected

_ZERO = const(0, torch.float32)
_LIBRARY_PRODUCTS, _CHAINED_PRODUCTS = 5, 7  # In a backward pass. Two kernels each find the scores and the slopes.


def with_log_sums(site: Site, scores: Scores, v: View) -> list[View]:
    """As the library gives them, so that either backward pass can follow."""
    if 1 in (*scores.shape[2:], v.shape[3]):
        raise Rejected("attention in training is generated only for several queries, keys and features")
    out, shift, total = _forward(site, scores, v)
    return [out, computed(shift.shape, torch.float32, lambda i: shift[i] + apply("log", total[i]))]


def dropped(site: Site, q: View, k: View, v: View, *settings: Any) -> list[View]:
    cpu_of(site, q.dtype)
    return _forward(site, _with_dropout(q, k, *settings), v)


def dropped_backward(
    site: Site, grad: View, q: View, k: View, v: View, out: View, shift: View, total: View, *settings: Any
) -> list[View | None]:
    cpu_of(site, q.dtype)
    share = computed(total.shape, torch.float32, lambda i: 1 / total[i])
    scores = _with_dropout(q, k, *settings)
    return _gradients(site, scores, v, grad, out, lambda score, i: apply("exp", score - shift[i]) * share[i])


def scaled_dot_product_backward(
    site: Site,
    grad: View,
    q: View,
    k: View,
    v: View,
    out: View,
    log_sums: View,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> list[View | None]:
    target, scores = cpu_of(site, q.dtype), Scores(q, k, attn_mask, causal, scale)
    if dropout or 1 in (*scores.shape[2:], q.shape[3]) or k.shape != v.shape or k.shape[0] != q.shape[0]:
        raise Rejected("its gradients are generated only for several queries, keys and features, and no broadcast")
    batch, heads, queries, keys = map(hint, scores.shape)
    idle = ceil_div(keys, target.lanes) * target.lanes / keys
    waste = idle * _CHAINED_PRODUCTS / _LIBRARY_PRODUCTS * CHOICE.library_attention_share
    require_faster(target, q.dtype, queries, keys, _LIBRARY_PRODUCTS * hint(q.shape[3]), batch * heads, waste)
    return _gradients(site, scores, v, grad, out, lambda score, i: apply("exp", score - log_sums[i]))


def _with_dropout(q: View, k: View, mask: View | None, seed: View, dropout: float, causal: bool, scale: Any) -> Scores:
    return Scores(q, k, mask, causal, scale, dropout, seed)


def _forward(site: Site, scores: Scores, v: View) -> list[View]:
    """The result, and each query's shift and total."""
    products, key = scores.products(scores.q, scores.k, inline=True), Axis("key", 0, scores.shape[3])

    def attention(i: Indices) -> Expr:
        pair, value = (*i[:3], key), v[i[0], i[1] // scores.group, key, i[3]].to(torch.float32)
        score, visible = scores.score(products, pair), scores.visible(pair)
        return Attention((key,), score, value, torch.float32, visible, Softmax.ZERO, scores.kept(pair))

    def normalizer(is_total: bool) -> View:
        def at(i: Indices) -> Expr:
            score, visible = scores.score(products, (*i, key)), scores.visible((*i, key))
            return Normalizer((key,), score, _ZERO, torch.float32, visible, Softmax.ZERO, None, is_total)

        return _stored_product(site, scores.shape[:3], at, site.example[1])

    shift, total = normalizer(is_total=False), normalizer(is_total=True)  # First, to join the kernel that follows.
    out = _stored_product(site, (*scores.shape[:3], v.shape[3]), attention, site.example[0])
    return [_rounded(out, v.dtype), shift, total]


def _gradients(
    site: Site, scores: Scores, v: View, grad: View, out: View, weigh: Callable[[Expr, Indices], Expr]
) -> list[View | None]:
    """`weigh` gives a weight from its score and its query's index."""
    q, k, group = scores.q, scores.k, scores.group
    products, of_weights = scores.products(q, k, inline=True), scores.products(grad, v, inline=True)
    mean = computed(
        out.shape[:3],
        torch.float32,
        lambda i: reduction("add", out.shape[3:], lambda e: grad[(*i, *e)] * out[(*i, *e)]),
    )

    def weight(pair: Indices) -> Expr:
        return weigh(scores.score(products, pair), pair[:3])

    def slope(pair: Indices) -> Expr:
        return scores.scaled(weight(pair) * (scores.after_dropout(of_weights[pair], pair) - mean[pair[:3]]))

    def chained(over: Indices, pair: Indices, left: Expr, right: Expr) -> Expr:
        return Attention(only_axes(over), left, right.to(left.dtype), left.dtype, scores.visible(pair), None, None)

    (key,), queries = indices_over(k.shape[2:3], "key"), indices_over((group, q.shape[2]), "query")

    def pair_for_key(i: Indices) -> Indices:
        """A key serves the queries of all the heads of its group."""
        return i[0], i[1] * group + queries[0], queries[1], i[2]

    def of_q(i: Indices) -> Expr:
        pair = (*i[:3], key)
        return chained((key,), pair, slope(pair), k[i[0], i[1] // group, key, i[3]])

    def of_k(i: Indices) -> Expr:
        pair = pair_for_key(i)
        return chained(queries, pair, slope(pair), q[(*pair[:3], i[3])])

    def of_v(i: Indices) -> Expr:
        pair = pair_for_key(i)
        return chained(queries, pair, scores.after_dropout(weight(pair), pair), grad[(*pair[:3], i[3])])

    wanted = {user.args[1] for user in site.node.users if user.users}
    return [
        _rounded(_stored_product(site, x.shape, at, site.example[n]), x.dtype) if n in wanted else None
        for n, (x, at) in enumerate([(q, of_q), (k, of_k), (v, of_v)])
    ]


def _stored_product(site: Site, shape: Shape, at: Callable[[Indices], Expr], example: torch.Tensor) -> View:
    """It has a kernel over its own axes, and so other products of the same scores can join it."""
    strides = dense_strides(shape, stride_order(site.builder.sizes.shape(example.stride())))
    view = Multiplied(shape, torch.float32, at, strides)
    site.builder.items.append(view)
    site.builder.assign_buffer(view, strides, site.device)
    return view


def _rounded(sums: View, dtype: torch.dtype) -> View:
    return sums if dtype == sums.dtype else finished(sums, dtype)
