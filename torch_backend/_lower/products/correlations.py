"""A convolution is a product whose left factor is a padded window of its input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_backend._ir.expr import Expr, const
from torch_backend._ir.view import Indices, Inlined, View, computed
from torch_backend._lower.formulas.taps import in_range, provided
from torch_backend._lower.formulas.windows import Sliding, slidings
from torch_backend._lower.library.convolutions import is_stencil, stencil
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of, is_worth_packing, require_cheap_staging, require_faster
from torch_backend._lower.products.frozen_codes import widened_from_panels
from torch_backend._lower.products.packing import (
    channels_last,
    in_panels,
    panel_width,
    permuted,
    stored,
)
from torch_backend._lower.products.quantized import quantized_product
from torch_backend._lower.products.sums import finished, summed
from torch_backend._lower.products.window_forms import (
    as_depthwise,
    as_direct,
    as_winograd,
    is_better_staged,
    require_static_window,
)
from torch_backend._lower.table import with_item
from torch_backend._symbolic.index import Extent, Ix, hint, product
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import ceil_div, ceil_divide
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected


def convolution(site: Site, x: View, weight: View, bias: View | None, *settings: Any) -> View:
    stride, padding, dilation, transposed, _, groups = settings
    shape = site.builder.sizes.shape(site.example.shape)
    windows = slidings(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    if (
        site.device.type == "cpu"
        and not transposed
        and is_stencil(x, weight, groups)
        and not is_better_staged(site, x, windows)
    ):
        return stencil(site, x, weight, bias, shape, stride, padding, dilation)
    require_static_window(site, weight, windows, x.shape if transposed else shape)
    if transposed:
        sums = transposed_convolution(site, x, weight, shape, windows, groups)
    elif quantized := _in_integers(site, x, weight, shape, windows, groups):
        sums = quantized
    else:
        node: Any = site.node.args[1]
        frozen = node if site.freezer.holds(node) else None
        sums = correlate(site, x, weight, shape, windows, groups, frozen, site.freezer.leaves_narrow(node))
    return finished(sums, x.dtype, bias and bias.reindexed(shape, lambda i: i[1:2]))


def _in_integers(
    site: Site, x: View, weight: View, shape: Shape, windows: Sequence[Sliding], groups: int
) -> View | None:
    cpu_of(site, x.dtype)
    order = channels_last(x.rank)
    operands = permuted(x, order), permuted(weight, order), tuple(shape[dim] for dim in order)
    sums = quantized_product(site, *operands, windows, groups)
    return sums and permuted(sums, (0, x.rank - 1, *range(1, x.rank - 1)))


def padded_at(x: View, index: Sequence[Ix]) -> Expr:
    """An element of `x`, or 0 outside its map."""
    return provided(in_range(index[2:], x.shape[2:]), x[index], const(0, x.dtype))


def _padded(x: View, shape: Shape, windows: Sequence[Sliding]) -> View:
    """As much of the padded map as outputs of this `shape` read."""
    reach = [(n - 1) * w.stride + (w.size - 1) * w.dilation + 1 for n, w in zip(shape[2:], windows, strict=True)]
    return Inlined(
        (*x.shape[:2], *reach),
        x.dtype,
        lambda i: padded_at(x, (*i[:2], *(y - w.padding for y, w in zip(i[2:], windows)))),
    )


def _or_zero(weight: View, index: Indices) -> Expr:
    return provided([weight.shape[0] - 1 - index[0]], weight[index], const(0, weight.dtype))


def _whole_panels(weight: View, rows: int, target: CpuTarget) -> int | None:
    """A few more outputs than the weight has, if with those its pixels could be staged once for all taps."""
    outputs, _, *taps = weight.shape
    if not isinstance(outputs, int) or weight.dtype != torch.float32:
        return None
    if product(taps) == 1 or rows < CHOICE.least_repacked_rows:
        return None
    most = max(int(outputs * CHOICE.most_added_outputs), ceil_div(outputs, target.lanes) * target.lanes)
    return next((n for n in range(outputs, most + 1) if panel_width(n, target)), None)


def correlate(
    site: Site,
    x: View,
    weight: View,
    shape: Shape,
    windows: Sequence[Sliding],
    groups: int,
    frozen: fx.Node | None,
    is_kept_narrow: bool = False,
) -> View:
    """`frozen` is the weight's node, if it is. One that `is_kept_narrow` is widened from frozen tensors."""
    target, (outputs, inputs, *taps) = cpu_of(site, x.dtype), weight.shape
    rows, per_group = hint(shape[0] * product(shape[2:])), outputs // groups
    padded, order, width = _padded(x, shape, windows), channels_last(x.rank), panel_width(per_group, target)
    if sums := as_depthwise(site, padded, weight, shape, windows, groups):
        return sums
    if groups == 1 and not width and (wider := _whole_panels(weight, rows, target)):
        filled = Inlined((wider, *weight.shape[1:]), x.dtype, lambda i: _or_zero(weight, i))
        sums = correlate(site, x, filled, with_item(shape, 1, wider), windows, groups, None)
        return sums.reindexed(shape, lambda i: i)
    if groups == 1 and (sums := as_winograd(site, padded, weight, shape, windows, frozen)):
        return sums

    idle = target.lanes / hint(per_group) if hint(per_group) < target.lanes and rows < target.lanes else 1
    require_faster(target, x.dtype, rows, hint(per_group), hint(inputs * product(taps)), hint(groups), idle)
    overlaps = all(hint(w.size) > hint(w.stride) for w in windows)
    packs = (
        is_worth_packing(site, frozen, rows) if frozen else product(taps) != 1 and rows >= CHOICE.least_repacked_rows
    )
    if width and is_kept_narrow:
        kernel = widened_from_panels(site, permuted(weight, order), width)
    else:
        kernel = in_panels(site, weight, order, width or per_group, frozen) if packs else permuted(weight, order)
        if packs and width and (sums := as_direct(padded, kernel, shape, windows, groups)):
            return sums
    if groups == 1 and hint(inputs) < target.lanes and x.rank > 3 and overlaps:
        # With the pad and few channels in memory, the taps along a row are one contiguous run.
        pixels = permuted(padded, order)
        padded = permuted(
            stored(site, pixels.shape, x.dtype, pixels.__getitem__), (0, x.rank - 1, *range(1, x.rank - 1))
        )

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        pixel = (p * w.stride + tap * w.dilation for p, tap, w in zip(i[2:], k, windows))
        return padded[(i[0], i[1] // per_group * inputs + k[-1], *pixel)], kernel[(i[1], *k)]

    return summed(shape, (*taps, inputs), factors, order)


def transposed_convolution(
    site: Site, x: View, weight: View, shape: Shape, windows: Sequence[Sliding], groups: int
) -> View:
    """A transposed convolution. Outputs that are a stride apart share their taps, so each such phase is a product."""
    target, inputs, per_group = cpu_of(site, x.dtype), weight.shape[0] // groups, weight.shape[1]

    def element(output: Ix, channel: Ix, taps: Sequence[Ix]) -> Expr:
        return weight[(output // per_group * inputs + channel, output % per_group, *taps)]

    if all(w.stride == 1 for w in windows):
        sizes = [w.size for w in windows]
        flipped = computed(
            (shape[1], inputs, *sizes),
            x.dtype,
            lambda i: element(i[0], i[1], [n - 1 - r for n, r in zip(sizes, i[2:])]),
        )
        wider = [Sliding(w.size, 1, (w.size - 1) * w.dilation - w.padding, w.dilation) for w in windows]
        return correlate(site, x, flipped, shape, wider, groups, None)
    if any(w.stride != 1 and w.dilation != 1 for w in windows) or (inputs == 1 and groups != 1):
        raise Rejected(
            "a transposed convolution with a stride is generated only if it is neither dilated nor depthwise"
        )

    phases: list[Extent] = [w.stride for w in windows]
    taps = [ceil_divide(w.size, w.stride) for w in windows]
    counts = [ceil_divide(n + w.padding, w.stride) for n, w in zip(shape[2:], windows, strict=True)]
    waste = hint(product(taps) * product(phases)) / hint(product(weight.shape[2:]))
    rows, depth = hint(shape[0] * product(x.shape[2:])), hint(inputs * product(weight.shape[2:]))
    require_faster(target, x.dtype, rows, hint(per_group), depth, hint(groups), waste)
    if any(w.size % w.stride != 0 for w in windows):  # Each phase then lacks other taps, and stages its own pixels.
        window = hint(product(weight.shape[2:]))
        require_cheap_staging(site, x.dtype, rows * hint(groups), hint(inputs), window, hint(per_group), waste)
    rank = len(windows)

    def exists(phase: Sequence[Ix], steps: Sequence[Ix]) -> list[Ix]:
        return [w.size - 1 - f - w.stride * j for w, f, j in zip(windows, phase, steps)]

    def tap(i: Indices) -> Expr:
        phase, steps = i[1 : 1 + rank], i[1 + rank : -1]
        value = element(i[0], i[-1], [f + w.stride * j for w, f, j in zip(windows, phase, steps)])
        return provided(exists(phase, steps), value, const(0, x.dtype))

    kernel = computed((shape[1], *phases, *taps, inputs), x.dtype, tap)
    kernel = in_panels(site, kernel, range(kernel.rank), panel_width(per_group, target) or per_group, None)

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        phase = i[3::2]
        pixel = (p - j * w.dilation for p, j, w in zip(i[2::2], k, windows))
        value = padded_at(x, (i[0], i[1] // per_group * inputs + k[-1], *pixel))
        return provided(exists(phase, k), value, const(0, x.dtype)), kernel[(i[1], *phase, *k)]

    phased = (*shape[:2], *(n for pair in zip(counts, phases, strict=True) for n in pair))
    sums = summed(phased, (*taps, inputs), factors, channels_last(len(phased)))
    return sums.reindexed(
        shape,
        lambda i: (
            *i[:2],
            *(n for p, w in zip(i[2:], windows) for n in ((p + w.padding) // w.stride, (p + w.padding) % w.stride)),
        ),
    )
