"""Attention, whether it is one op or written out as two products, with or without a softmax between them."""

import math
from dataclasses import replace
from typing import Any, cast

import sympy
import torch
from torch import fx

from torch_backend._ir.expr import Apply, Expr, cases, const, iota, where
from torch_backend._ir.graph import Operand
from torch_backend._ir.products import Attention, Softmax
from torch_backend._ir.view import Computed, Indices, Multiplied, Read, View, computed, reduction
from torch_backend._lower.formulas.softmaxes import softmax_or_zeros
from torch_backend._lower.library.site import Site
from torch_backend._lower.nodes import is_library, is_view
from torch_backend._lower.products.attend_training import with_log_sums
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.packing import stored
from torch_backend._lower.products.scores import Scores
from torch_backend._lower.products.sums import finished, summed_in_parts
from torch_backend._lower.table import aten
from torch_backend._ops.helper_calls import scalar_bits
from torch_backend._symbolic.index import Axis, Extent, Ix, Size, hint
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
    if dropout or keys == 1 or k.shape[:2] != v.shape[:2] or k.shape[0] != batch:
        raise Rejected("attention with dropout, one key, or keys that are broadcast is not generated")
    scores = Scores(q, k, attn_mask, causal, scale)
    is_trained = any(user.args[1] == 1 and user.users for user in site.node.users)
    rows, lanes = hint(queries * scores.group), target.lanes
    is_few = isinstance(queries, int) and 2 * rows <= lanes and not is_trained
    idle = 1 if is_few else ceil_div(rows, lanes) * lanes / rows
    require_faster(target, q.dtype, rows, hint(keys), 2 * hint(width), hint(batch * k.shape[1]), idle)
    if is_trained:
        return [*with_log_sums(site, scores, v)]
    keys = _filled(site, queries, keys)
    scores = replace(scores, k=k.reindexed((*k.shape[:2], keys, width), lambda i: i))
    sums = scores.products(scores.q, scores.k)

    def value(i: Indices, key: Ix) -> Expr:
        return v[i[0], i[1] // scores.group, key, i[3]]

    def at(i: Indices) -> Expr:
        key = Axis("key", 0, keys)
        weighed = scores.score(sums, (*i[:3], key)), value(i, key).to(torch.float32)
        return Attention((key,), *weighed, torch.float32, scores.visible((*i[:3], key)), Softmax.ZERO, None)

    result, order = (batch, heads, queries, v.shape[3]), (0, 2, 1, 3)
    if not is_few:
        return [finished(Multiplied(result, torch.float32, at, dense_strides(result, order)), q.dtype), None]
    # Few queries would leave lanes idle, and give threads only heads to share. Their scores are small enough to store.
    hidden = const(-math.inf, torch.float32)
    shown = computed(scores.shape, torch.float32, lambda i: cases(scores.visible(i), scores.score(sums, i), hidden))
    weights = softmax_or_zeros(shown, -1, torch.float32)
    # Threads share the heads of the keys. If those are too few, they share the keys too.
    parts = min(ceil_div(target.cores, hint(batch * k.shape[1])), hint(keys) // CHOICE.least_shared_keys)
    mixed = summed_in_parts(result, keys, parts, lambda i, n: (weights[(*i[:3], *n)], value(i, n[0])), order)
    return [finished(mixed, q.dtype), None]


def _filled(site: Site, queries: Extent, keys: Extent) -> Extent:
    """How many keys to read. A long cache is often filled only in part, and a boolean mask then hides the rest."""
    match site.node.kwargs.get("attn_mask"):
        case fx.Node(target=aten.where.self, args=(fx.Node() as shown, *choices)) if [*map(_number, choices)] == [
            0,
            -math.inf,
        ]:
            mask = site.values[shown]
        case _:
            return keys
    is_long = isinstance(keys, int) and keys >= max(CHOICE.least_trimmed_keys, 2 * hint(queries))
    if not (is_long and isinstance(mask, View) and mask.shape[-1:] == (keys,)):
        return keys

    def last_seen(_: Indices) -> Expr:
        return reduction("max", mask.shape, lambda i: where(mask[i], iota(i[-1] + 1, torch.int32), 1))

    if "filled" not in mask.derived:  # All layers share it.
        count = Operand(site.builder.memory_of[stored(site, (), torch.int32, last_seen)])
        variable = site.builder.call(scalar_bits, [count], {}, 0, may_alias=False)
        mask.derived["filled"] = Size(sympy.Symbol(variable.name, integer=True), 1, hint(keys))
    return mask.derived["filled"]


def _number(node: Any) -> Any:
    return node.args[0] if node.target is aten.scalar_tensor.default else None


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
        return Attention((key,), score, value, torch.float32, 0, _SOFTMAXES[softmax.target], None)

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
        return Attention((key,), score.to(torch.float32), value.to(torch.float32), torch.float32, 0, None, None)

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
