"""Attention, whether it is one op or written out as two products, with or without a softmax between them."""

import math
from typing import Any, cast

import torch
from torch import fx

from torch_backend._ir.expr import Apply, Expr, apply, iota
from torch_backend._ir.products import Attention, Softmax
from torch_backend._ir.view import Computed, Indices, Multiplied, Read, View
from torch_backend._lower.library.site import Site
from torch_backend._lower.nodes import is_library, is_view
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.sums import finished, summed
from torch_backend._lower.table import aten
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.layout import dense_strides
from torch_backend._symbolic.node import axes_of
from torch_backend._symbolic.ranges import ceil_div
from torch_backend.errors import Rejected

_SOFTMAXES = {aten._softmax.default: Softmax.NAN, aten._safe_softmax.default: Softmax.ZERO}
_COPIES = (aten.clone.default, aten._to_copy.default)


def scaled_dot_product(
    site: Site,
    q: View,
    k: View,
    v: View,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> list[View | None]:
    target, (batch, heads, queries, width), keys = cpu_of(site, q.dtype), q.shape, k.shape[2]
    if any(user.args[1] == 1 and user.users for user in site.node.users):
        raise Rejected("its backward pass is the library's, and needs the library's row sums")
    if dropout or keys == 1 or k.shape[:2] != v.shape[:2] or k.shape[0] != batch:
        raise Rejected("attention with dropout, one key, or keys that are broadcast is not generated")
    group = heads // k.shape[1]
    rows, lanes = hint(queries * group), target.lanes
    require_faster(
        target,
        q.dtype,
        rows,
        hint(keys),
        2 * hint(width),
        hint(batch * k.shape[1]),
        ceil_div(rows, lanes) * lanes / rows,
    )
    shape = (batch, heads, queries, keys)
    sums = summed(shape, [width], lambda i, e: (q[(*i[:3], *e)], k[(i[0], i[1] // group, i[3], *e)]))
    factor = scale if scale is not None else 1 / math.sqrt(width) if isinstance(width, int) else None

    def score(i: Indices) -> Expr:
        scaled = sums[i] * factor if factor is not None else sums[i] / apply("sqrt", iota(width).to(torch.float32))
        return scaled if attn_mask is None else scaled + attn_mask.broadcast(shape)[i]

    def at(i: Indices) -> Expr:
        key = Axis("key", 0, keys)
        value = v[i[0], i[1] // group, key, i[3]].to(torch.float32)
        return Attention((key,), score((*i[:3], key)), value, torch.float32, i[2] - key if causal else 0, Softmax.ZERO)

    result = (batch, heads, queries, v.shape[3])
    return [finished(Multiplied(result, torch.float32, at, dense_strides(result, (0, 2, 1, 3))), q.dtype), None]


def written_out(site: Site, weights: View, values: View) -> View | None:
    """The product as attention, if `weights` are a softmax along the summed axis that nothing else uses."""
    softmax, keys = _softmax_behind(site.node.args[-2]), weights.shape[-1]
    if softmax is None or keys == 1 or not isinstance(normalized := site.values[softmax], Computed):
        return None
    scores, key = site.values[softmax.args[0]], Axis("key", 0, keys)  # type: ignore[index]
    dim = cast(int, softmax.args[1]) % max(normalized.rank, 1)

    def place(i: Indices) -> Indices | None:
        read: Any = weights[(*i[:-1], key)]
        while isinstance(read, Read) and isinstance(read.view, Computed) and read.view is not normalized:
            read = read.view.at(read.indices)
            while isinstance(read, Apply) and read.op == "cast" and read.args[0].dtype.is_floating_point:
                read = read.args[0]
        return read.indices if isinstance(read, Read) and read.view is normalized else None

    def at(i: Indices) -> Expr:
        score = scores[place(i)].to(normalized.dtype).to(torch.float32)
        value = values[(*i[:-2], key, i[-1])].to(torch.float32)
        return Attention((key,), score, value, torch.float32, 0, _SOFTMAXES[softmax.target])

    shape = (*weights.shape[:-1], values.shape[-1])
    view = Multiplied(shape, torch.float32, at, dense_strides(shape))
    index = place(view.own_indices)
    if not index or normalized.dtype == torch.float64 or (index[dim], normalized.shape[dim]) != (key, keys):
        return None
    return None if key in axes_of(*index[:dim], *index[dim + 1 :]) else view


def chained(site: Site, weights: View, values: View) -> View | None:
    """The product as attention with no softmax, if `weights` are large, and come from a narrow product alone."""
    node: Any = site.node.args[-2]
    while len(node.users) == 1 and (is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())):
        node = node.all_input_nodes[0]
    if len(node.users) > 1 or node.target is not aten.bmm.default or weights.rank != 3:
        return None
    (_, queries, keys), widths = (
        weights.shape,
        (site.builder.sizes.extent(node.args[0].meta["val"].shape[-1]), values.shape[-1]),
    )
    if max(map(hint, widths)) > CHOICE.widest_chained or min(hint(queries), hint(keys)) < CHOICE.least_chained:
        return None
    key, shape = Axis("key", 0, keys), (*weights.shape[:-1], values.shape[-1])

    def at(i: Indices) -> Expr:
        score, value = weights[i[0], i[1], key], values[i[0], key, i[2]]
        return Attention((key,), score.to(torch.float32), value.to(torch.float32), torch.float32, 0, None)

    return Multiplied(shape, torch.float32, at, dense_strides(shape))


def is_beside_softmax(node: fx.Node) -> bool:
    """Whether it may be one of the two products of an attention that is written out."""
    if node.target in (aten.mm.default, aten.bmm.default) and _softmax_behind(node.args[0]):
        return True
    while len(node.users) == 1:
        (node,) = node.users
        if node.target in _SOFTMAXES or is_library(node.target):
            break
    return node.target in _SOFTMAXES


def _softmax_behind(node: Any) -> fx.Node | None:
    while len(node.users) == 1 and (is_view(node) or node.target in _COPIES):
        node = node.args[0]
    return node if len(node.users) == 1 and node.target in _SOFTMAXES else None
