"""The gradient of a convolution's weight: windows of the map `large` against the map `small`, summed over the pixels.

Where the weight is small beside the maps, each band of rows gets a sum of its own, and those are added afterwards.
Threads then share the bands, and each reads its band where it lies, from its cache.
"""

from collections.abc import Callable

import torch

from torch_backend._ir.expr import Expr
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.formulas.windows import Sliding
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.correlations import padded_at
from torch_backend._lower.products.packing import channels_last, permuted, stored
from torch_backend._lower.products.sums import Factors, summed
from torch_backend._symbolic.index import Extent, hint, product
from torch_backend._symbolic.layout import Shape, dense_strides
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget, library_speed
from torch_backend.errors import Rejected


def weight_gradient(site: Site, small: View, large: View, weight: View, windows: list[Sliding], groups: int) -> View:
    target, (outputs, inputs, *taps) = cpu_of(site, small.dtype), weight.shape
    row = hint(product(small.shape[3:]) * (small.shape[1] + large.shape[1]))
    band = _band(small.shape[2], row * small.dtype.itemsize, target)
    if inputs == 1 and outputs == groups != 1:
        has_kernel = small.dtype == torch.float32 or library_speed(small.dtype, target) > 1
        if hint(outputs) < target.lanes or (has_kernel and hint(taps[-1]) <= CHOICE.widest_library_depthwise):
            raise Rejected("the library should be faster for so narrow a window, or so few channels")
        return _in_bands(site, small, large, weight, windows, band, _by_channel)
    is_small = isinstance(band, int) and hint(weight.numel) <= band * row
    if not (is_small and groups == 1 and product(taps) != 1 and small.dtype == torch.float32):
        return _in_one_sum(site, small, large, weight, windows, groups)
    idle = min(ceil_div(n, target.lanes) * target.lanes / n for n in map(hint, (outputs, inputs * taps[-1])))
    pixels = hint(small.numel) // hint(outputs)
    padding = CHOICE.copied_terms * hint(large.numel) / (pixels * hint(weight.numel))
    require_faster(target, small.dtype, hint(inputs * product(taps)), hint(outputs), pixels, waste=idle + padding)
    return _in_bands(site, small, large, weight, windows, band, summed)


def _band(height: Extent, row_bytes: int, target: CpuTarget) -> Extent:
    """The most rows that divide the map, and fit in half of L2."""
    if not isinstance(height, int):
        return height
    fitting = min(max(target.l2_bytes // 2 // row_bytes, 1), height)
    return next(rows for rows in range(fitting, 0, -1) if height % rows == 0)


def _by_channel(shape: Shape, depth: Shape, factors: Factors) -> View:
    """In a depthwise convolution no factor serves two channels, so a plain reduction has them in its lanes."""

    def term(i: Indices, k: Indices) -> Expr:
        left, right = factors((*i[:-2], i[-1], i[-1]), k)
        return left * right

    return computed(shape, torch.float32, lambda i: reduction("add", depth, lambda k: term(i, k)))


def _in_bands(
    site: Site,
    small: View,
    large: View,
    weight: View,
    windows: list[Sliding],
    band: Extent,
    summing: Callable[[Shape, Shape, Factors], View],
) -> View:
    (batch, _, height, *across), (outputs, inputs, *taps) = small.shape, weight.shape
    padded, plain = _padded_pixels(site, large, small.shape[2:], windows), _pixels(site, small)

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        image, number, *tap, channel, output = i
        place = (number * band + k[0], *k[1:])
        read = (p * w.stride + t * w.dilation for p, t, w in zip(place, tap, windows, strict=True))
        return padded[(image, *read, channel)], plain[(image, *place, output)]

    bands = batch, 1 if band == height else height // band
    sums = summing((*bands, *taps, inputs, outputs), (band, *across), factors)
    site.builder.items.append(sums)
    site.builder.assign_buffer(sums, dense_strides(sums.shape), site.device)
    return computed(
        weight.shape, torch.float32, lambda i: reduction("add", bands, lambda r: sums[(*r, *i[2:], i[1], i[0])])
    )


def _pixels(site: Site, x: View) -> View:
    """With the channels last, in its shape and in memory."""
    order = channels_last(x.rank)
    return permuted(site.builder.laid_out(x, dense_strides(x.shape, order)), order)


def _padded_pixels(site: Site, x: View, outputs: Shape, windows: list[Sliding]) -> View:
    """The same, with as much of the border as the windows of these `outputs` read."""
    if all(w.padding == 0 for w in windows):
        return _pixels(site, x)
    reach = [(n - 1) * w.stride + (w.size - 1) * w.dilation + 1 for n, w in zip(outputs, windows, strict=True)]

    def at(i: Indices) -> Expr:
        return padded_at(x, (i[0], i[-1], *(y - w.padding for y, w in zip(i[1:], windows))))

    return stored(site, (x.shape[0], *reach, x.shape[1]), x.dtype, at)


def _in_one_sum(site: Site, small: View, large: View, weight: View, windows: list[Sliding], groups: int) -> View:
    target, per_group, inputs = cpu_of(site, small.dtype), weight.shape[0] // groups, weight.shape[1]
    depth, rows = (small.shape[0], *small.shape[2:]), hint(product(weight.shape[1:]))
    # Threads share the weight's elements and not the sum, and each stages all of its windows.
    tasks = max(hint(groups * per_group) * rows // (96 * target.lanes), 1)
    waste = (1 + 24 / hint(per_group)) * max(target.cores / tasks, 1) * max(target.lanes / hint(inputs), 1)
    if product(weight.shape[2:]) != 1:
        waste *= 1.25 * min(hint(product(depth)) / CHOICE.least_library_pixels, 1)
    require_faster(target, small.dtype, rows, hint(per_group), hint(product(depth)), hint(groups), waste)

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        pixel = (w.element(p, tap) for w, p, tap in zip(windows, k[1:], i[2:], strict=True))
        return padded_at(large, (k[0], i[0] // per_group * inputs + i[1], *pixel)), small[(k[0], i[0], *k[1:])]

    return summed(weight.shape, depth, factors, channels_last(weight.rank))
