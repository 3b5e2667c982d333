"""A product of two dequantized operands is a sum of bytes, with the zero points and the scales applied after it.

sum((x - zx) * sx * (w - zw) * sw)  =>  (sum(x * w) - zx * sum(w) - zw * sum(x - zx)) * sw * sx

Those of the input must not vary along the sum. Those of a matrix of weights may vary by groups.
"""

from collections.abc import Sequence

import torch

from torch_backend._ir.expr import Const, Expr, cases, const
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.dequantized import Dequantized, by_group, dequantized, group_length, varies
from torch_backend._lower.formulas.windows import Sliding
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.byte_sums import (
    ByteInput,
    ByteWeight,
    byte_sums,
    byte_width,
    without_spare_outputs,
)
from torch_backend._lower.products.frozen_codes import table_in_panels
from torch_backend._lower.products.integers import summed_in_groups
from torch_backend._lower.products.packing import stored
from torch_backend._lower.products.sums import summed
from torch_backend._lower.table import with_item
from torch_backend._symbolic.index import hint, product
from torch_backend._symbolic.layout import Shape

_MOST_DEPTH = 1 << 15  # Terms of up to 255 * 255 that a 32-bit sum is sure to hold.
_LEAST_GROUP = 16  # Shorter groups spend more on their scales than the integer sums save.


def quantized_product(
    site: Site, x: View, weight: View, shape: Shape, windows: Sequence[Sliding] = (), groups: int = 1
) -> View | None:
    """From [..., *pixels, channel] and [output, *taps, input] to [..., output], if both are dequantized."""
    if not all(isinstance(n, int) for n in (*weight.shape, x.shape[-1], groups)):
        return None
    (outputs, *taps, inputs), along_sum = map(hint, weight.shape), range(x.rank - 1 - len(windows), x.rank)
    if outputs == 1 or hint(product(taps)) * inputs > _MOST_DEPTH:
        return None
    if (right := dequantized(weight)) is None or (left := dequantized(x)) is None:
        return None
    if varies(left.scale, along_sum) or varies(left.zero, along_sum):
        return None
    width = byte_width(site, outputs // groups)
    if groups > 1 and (inputs % WORD_BYTES or outputs // groups % width):
        return None
    if left.fixed_zero is None and any(window.padding != 0 for window in windows):
        return None
    if not any(varies(table, range(1, weight.rank)) for table in (right.scale, right.zero)):
        return _by_output(site, left, right, shape, windows, groups, width)
    length = group_length(right.scale, right.zero)
    # Groups are added in float32 before their zero points come off, so unsigned weights would lose their last digits.
    if taps or length < _LEAST_GROUP or length % WORD_BYTES or right.codes.dtype != torch.int8:
        return None
    return _by_group(site, left, right, shape, length, width)


def _by_output(
    site: Site, left: Dequantized, right: Dequantized, shape: Shape, windows: Sequence[Sliding], groups: int, width: int
) -> View:
    """A constant zero point of the input is taken off in integers, and so exactly."""
    (outputs, *depth), fixed = right.codes.shape, left.fixed_zero
    x = ByteInput(site, left.codes, right.codes, windows, groups, fixed or 0)
    factor = 1 if fixed is None else -(fixed + x.offset)
    weight = ByteWeight(site, right.codes, width, factor, 1, right.zero_source)
    sums, per_group = byte_sums(site, x, weight, shape), outputs // groups
    # Sums of codes that are not centred dwarf the result, which float32 would lose as they cancel.
    wide = torch.float32 if fixed is not None and right.codes.dtype == torch.int8 else torch.float64

    def of_input(table: View, i: Indices) -> Expr:
        return table[(*i[: len(i) - len(depth)], *[0] * len(depth))]

    def of_output(table: View, i: Indices) -> Expr:
        return table[(i[-1], *[0] * len(depth))]

    def input_sum(i: Indices) -> Expr:
        first_output = (*i[:-1], i[-1] * per_group)
        return reduction("add", depth, lambda k: x.at(first_output, k).to(torch.int32))

    def at(i: Indices) -> Expr:
        zero, total = of_input(left.zero, i).to(wide) + x.offset, sums[i]
        if fixed is None:
            total = total.to(wide) - zero * weight.sums[0, i[-1]].to(wide)
        else:
            total = (total + weight.sums[0, i[-1]] if factor else total).to(wide)
        if right.fixed_zero != 0:
            centred = input_sums[(*i[:-1], i[-1] // per_group)].to(wide) - zero * hint(product(depth))
            total = total - cases(weight.has_zero - 1, of_output(right.zero, i).to(wide) * centred, const(0, wide))
        return total.to(torch.float32) * (of_output(right.scale, i) * _finite_or_nan(of_input(left.scale, i)))

    if right.fixed_zero != 0:  # It is empty, and costs nothing, where the weights turn out to be symmetric.
        dim = next((dim for dim, n in enumerate(shape[:-1]) if n != 1), 0)
        rows = with_item(shape[:-1], dim, shape[dim] * weight.has_zero)
        input_sums = stored(site, (*rows, groups), torch.int32, input_sum)
    return computed(shape, torch.float32, at)


def _by_group(site: Site, left: Dequantized, right: Dequantized, shape: Shape, length: int, width: int) -> View:
    """The weights' zero points cost a second product, with a term for each group."""
    (rows, outputs), count = shape, hint(right.codes.shape[1]) // length
    x = ByteInput(site, left.codes, right.codes)
    weight = ByteWeight(site, right.codes, width, 1, count, right.zero_source)
    scales, zeros = by_group(right.scale, length), by_group(right.zero, length)
    if isinstance(scales[scales.own_indices], Const):  # Tiles read their scales from a table.
        scales = stored(site, scales.shape, scales.dtype, scales.__getitem__)
    panels = table_in_panels(site, scales, width) or scales

    def terms(i: Indices, k: Indices) -> tuple[Expr, Expr, Expr, Expr]:
        term, column = k[0] * length + k[1], i[1]
        scale = cases(panels.shape[0] - 1 - column, panels[column, k[0]], const(0, torch.float32))
        return x.at(i, (term,)), weight.panels[column, term], const(0, torch.int32), scale

    def zero_of(row: Indices) -> Expr:
        return left.zero[row[0], 0] + x.offset

    def weight_sum(i: Indices) -> Expr:
        return reduction("add", [count], lambda k: weight.sums[k[0], i[0]].to(torch.float32) * panels[i[0], k[0]])

    def input_sum(i: Indices) -> Expr:
        return reduction("add", [length], lambda k: x.at(i, (i[1] * length + k[0],)).to(torch.int32))

    def zero_terms(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        centred = input_sums[i[0], k[0]].to(torch.float32) - zero_of(i) * length
        return centred, zeros[i[1], k[0]] * scales[i[1], k[0]]

    def at(i: Indices) -> Expr:
        total = sums[i] - zero_of(i) * weight_sums[i[1:]]
        return (total if right.fixed_zero == 0 else total - for_zeros[i]) * _finite_or_nan(left.scale[i[0], 0])

    sums = without_spare_outputs(site, summed_in_groups((rows, weight.panels.shape[0]), (count, length), terms), shape)
    weight_sums = stored(site, [outputs], torch.float32, weight_sum)
    if right.fixed_zero != 0:
        input_sums = stored(site, (rows, weight.has_zero * count), torch.int32, input_sum)
        for_zeros = summed(shape, [weight.has_zero * count], zero_terms)
    return computed(shape, torch.float32, at)


def _finite_or_nan(scale: Expr) -> Expr:
    """A row that held an inf has an infinite scale. Eager's terms then have both signs, and add up to NaN."""
    return scale if isinstance(scale, Const) else scale + (scale - scale)
