"""The linear layers and convolutions that `precision` has narrowed. A linear layer is a convolution with no taps.

A row or a pixel has its own scale. So a product with one tap is one integer sum, which the epilogue scales, and with
several each tap is a group. With four bits, each group of weights is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_backend._ir.expr import Expr, const
from torch_backend._ir.tiles import fastest_tile
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.formulas.taps import in_range, provided
from torch_backend._lower.formulas.windows import slidings
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of, is_worth_packing
from torch_backend._lower.products.integers import byte_tile, sign_offset, summed_in_groups, with_sign
from torch_backend._lower.products.packing import by_column, narrow_width, stored
from torch_backend._lower.products.sums import summed
from torch_backend._ops.helper_calls import onednn_product, pack_for_onednn
from torch_backend._ops.narrow import NIBBLE_GROUP, NIBBLE_ZERO, UNSIGNED_ZERO
from torch_backend._ops.weights import pack_narrow
from torch_backend._symbolic.index import Ix, hint, product
from torch_backend._symbolic.layout import dense_strides
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import library_speed
from torch_backend.errors import Rejected

_NIBBLE_BYTES = 4  # That hold the low and the high halves of one word.


class _NarrowLayer:
    """Its `shape` has whole panels of outputs for each group of channels, and so may be wider than the result's."""

    def __init__(self, site: Site, x: View, weight: View, window: Any) -> None:
        self.site, self.target, self.x = site, cpu_of(site, torch.float32), x
        self.result = site.builder.sizes.shape(site.example.shape)
        self.taps, self.groups = weight.shape[1:-1], hint(x.shape[-2])
        self.windows = slidings(len(self.taps), self.taps, *window) if self.taps else []
        self.per_group = hint(weight.shape[0]) // self.groups
        self.width = narrow_width(self.per_group, self.target)
        self.padded = ceil_div(self.per_group, self.width) * self.width
        self.shape = (*self.result[:-1], self.groups * self.padded)

    def unpad(self) -> None:
        """For a weight that is not kept in panels."""
        self.padded, self.shape = self.per_group, self.result

    def packed(self, terms: int, zero_point: int = 0) -> list[View]:
        """The weight, what each tap's sum starts from, and the two kinds of scales, each by output."""
        args: Any = (*self.site.node.args[2:5], self.groups, self.width, terms, zero_point)
        with args[0].meta["val"].fake_mode:
            example = pack_narrow(*fx.node.map_arg(args, lambda node: node.meta["val"]))
        return [*map(by_column, self.site.freezer.once(pack_narrow, args, {}, example))]

    def at_tap(self, view: View, i: Indices, tap: Sequence[Ix], *last: Ix) -> Expr:
        """An element of the pixel that output `i` reads at `tap`, or 0 outside the map."""
        lead = len(i) - 1 - len(self.windows)
        pixel = [window.element(p, t) for window, p, t in zip(self.windows, i[lead:], tap, strict=False)]
        inside = in_range(pixel, view.shape[lead : lead + len(pixel)])
        return provided(inside, view[(*i[:lead], *pixel, i[-1] // self.padded, *last)], const(0, view.dtype))

    def trimmed(self, sums: View) -> View:
        if self.padded == self.per_group:
            return sums
        spare = self.padded - self.per_group
        return sums.reindexed(self.result, lambda i: (*i[:-1], i[-1] + i[-1] // self.per_group * spare))


def narrowed_product(
    site: Site, x: View, x_scales: View | None, weight: View, _: Any, group_scales: View | None, *window: Sequence[int]
) -> View:
    if not all(node is None or site.freezer.holds(node) for node in site.node.args[2:5]):
        raise Rejected("its weights may change")
    layer = _NarrowLayer(site, x, weight, window)
    if x_scales is None:
        return _in_bfloat16(layer, weight)
    for view in (x, x_scales):  # A pixel is quantized once, and not once for each tap or block.
        site.builder.assign_buffer(view, dense_strides(view.shape), site.device)
    return layer.trimmed(_in_bytes(layer, x_scales) if group_scales is None else _in_nibbles(layer, x_scales))


def _in_bfloat16(layer: _NarrowLayer, weight: View) -> View:
    x, tile = layer.x, fastest_tile(torch.bfloat16, torch.bfloat16, layer.target)
    terms = 1 if hint(x.shape[-1]) % tile.packed else tile.packed
    if terms == 1 and not is_worth_packing(layer.site, layer.site.node.args[2], product(layer.result[:-1])):
        layer.unpad()  # They are streamed as they lie.
    else:
        weight = layer.packed(terms)[0]

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        return layer.at_tap(x, i, k, k[-1]), weight[(i[-1], *k)]

    return layer.trimmed(summed(layer.shape, (*layer.taps, x.shape[-1]), factors))


def _in_bytes(layer: _NarrowLayer, x_scales: View) -> View:
    x, (tile, dtype) = layer.x, byte_tile(layer.x.dtype, layer.target)
    has_amx = "vnni" in layer.target.features and library_speed(torch.int8, layer.target) > tile.speed
    if has_amx and not layer.taps and hint(product(layer.result[:-1])) >= CHOICE.least_amx_rows:
        return _in_the_library(layer, x_scales)
    zero_point = (UNSIGNED_ZERO if x.dtype == torch.uint8 else 0) + sign_offset(x.dtype, dtype)
    weight, starts, scales, _ = layer.packed(tile.packed, zero_point)
    depth, only_tap = (*layer.taps, x.shape[-1]), [0] * len(layer.taps)

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        return with_sign(layer.at_tap(x, i, k, k[-1]), dtype), weight[(i[-1], *k)]

    def start(i: Indices, tap: Sequence[Ix]) -> Expr:
        return starts[(i[-1], *tap, 0)] if zero_point else const(0, torch.int32)

    def of_a_tap(i: Indices, k: Indices) -> tuple[Expr, Expr, Expr, Expr]:
        return *factors(i, k), start(i, k[:-1]), layer.at_tap(x_scales, i, k)

    def scaled(i: Indices) -> Expr:
        if sums.dtype == torch.float32:
            return sums[i] * scales[i[-1], 0]
        return (sums[i] + start(i, only_tap)).to(torch.float32) * layer.at_tap(x_scales, i, only_tap) * scales[i[-1], 0]

    if product(layer.taps) == 1:
        sums = summed(layer.shape, depth, factors, dtype=torch.int32)
    else:
        sums = summed_in_groups(layer.shape, depth, of_a_tap)
    return computed(layer.shape, torch.float32, scaled)


def _in_the_library(layer: _NarrowLayer, x_scales: View) -> View:
    site = layer.site
    layer.unpad()
    packed = site.freezer.once(pack_for_onednn, site.node.args[2:4], {})
    sums = site.call(onednn_product, site.builder.as_traced(layer.x), packed)
    return computed(layer.result, torch.float32, lambda i: sums[i] * x_scales[(*i[:-1], 0)])


def _in_nibbles(layer: _NarrowLayer, x_scales: View) -> View:
    """The weights' zero point costs each group the sum of its codes, which is found once for a row."""
    x, count = layer.x, layer.x.shape[-1] // NIBBLE_GROUP
    weight, _, scales, group_scales = layer.packed(_NIBBLE_BYTES)

    def start(i: Indices) -> Expr:
        codes = reduction("add", [NIBBLE_GROUP], lambda k: x[(*i[:-1], 0, i[-1] * NIBBLE_GROUP + k[0])].to(torch.int32))
        return codes * -NIBBLE_ZERO

    if "starts" not in x.derived:
        x.derived["starts"] = stored(layer.site, (*x.shape[:-2], count), torch.int32, start)
    starts = x.derived["starts"]

    def terms(i: Indices, k: Indices) -> tuple[Expr, Expr, Expr, Expr]:
        group, term = k[0], k[0] * NIBBLE_GROUP + k[1]
        byte = term // (2 * _NIBBLE_BYTES) * _NIBBLE_BYTES + term % _NIBBLE_BYTES
        return x[(*i[:-1], 0, term)], weight[i[-1], byte], starts[(*i[:-1], group)], group_scales[i[-1], group]

    sums = summed_in_groups(layer.shape, (count, NIBBLE_GROUP), terms, nibbles=True)
    return computed(layer.shape, torch.float32, lambda i: sums[i] * x_scales[(*i[:-1], 0)] * scales[i[-1], 0])
