"""A convolution's backward pass. Each gradient is generated where that should win, and the library gives the rest."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from torch_backend._ir.expr import Expr
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.formulas.windows import Sliding, slidings
from torch_backend._lower.library.convolutions import convolution_backward
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.correlations import channels_last, correlate, padded_at, transposed_convolution
from torch_backend._lower.products.packing import permuted, stored
from torch_backend._lower.products.sums import finished, summed
from torch_backend._symbolic.index import hint, product
from torch_backend.errors import Rejected


def convolution_gradients(site: Site, grad: View, x: View, weight: View, *settings: Any) -> list[View | None]:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    cpu_of(site, x.dtype)
    windows = slidings(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    found: list[Any] = [None, None, None]
    with contextlib.suppress(Rejected):
        if wanted[0]:
            arguments = site, grad, weight, x.shape, windows, groups
            found[0] = finished(
                correlate(*arguments, None) if transposed else transposed_convolution(*arguments), x.dtype
            )
    with contextlib.suppress(Rejected):
        if wanted[1]:
            small, large = (x, grad) if transposed else (grad, x)
            found[1] = finished(_of_weight(site, small, large, weight, windows, groups), x.dtype)
    left = [is_wanted and view is None for is_wanted, view in zip(wanted[:2], found)]
    if left == list(wanted[:2]):
        raise Rejected("the library should be faster for these gradients")
    if wanted[2] and not left[1]:
        extents = (grad.shape[0], *grad.shape[2:])
        sums = computed(
            grad.shape[1:2],
            torch.float32,
            lambda i: reduction("add", extents, lambda r: grad[(r[0], *i, *r[1:])].to(torch.float32)),
        )
        found[2] = finished(sums, x.dtype)
    if any(left):
        mask = [*left, wanted[2] and left[1]]
        rest = replace(site, results=[example if asked else None for example, asked in zip(site.example, mask)])
        operands: Any = (grad, x, weight, *settings[:-1], mask)
        called = convolution_backward(rest, *operands) or rest.call(
            site.node.target, *map(site.builder.as_traced, operands[:3]), *operands[3:]
        )
        found = [ours or theirs for ours, theirs in zip(found, called, strict=True)]
    return found


def _of_weight(site: Site, small: View, large: View, weight: View, windows: list[Sliding], groups: int) -> View:
    """Windows of the map `large` against the map `small`, summed over the batch and the pixels."""
    target, per_group, inputs = cpu_of(site, small.dtype), weight.shape[0] // groups, weight.shape[1]
    if inputs == 1 and per_group == 1 and groups != 1:
        return _of_depthwise_weight(site, small, large, weight, windows)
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


def _of_depthwise_weight(site: Site, small: View, large: View, weight: View, windows: list[Sliding]) -> View:
    """No factor serves two channels, so this is a plain reduction, with the channels in lanes."""
    (batch, channels, *pixels), taps = small.shape, weight.shape[2:]
    if hint(channels) < cpu_of(site, small.dtype).lanes:
        raise Rejected("there are too few channels to fill a vector")
    reach = [(n - 1) * w.stride + (w.size - 1) * w.dilation + 1 for n, w in zip(pixels, windows, strict=True)]

    def padded(i: Indices) -> Expr:
        return padded_at(large, (i[0], i[-1], *(y - w.padding for y, w in zip(i[1:], windows))))

    wide = stored(site, (batch, *reach, channels), large.dtype, padded)
    narrow = stored(
        site, (batch, *pixels, channels), small.dtype, permuted(small, channels_last(small.rank)).__getitem__
    )

    def at(i: Indices) -> Expr:
        def term(k: Indices) -> Expr:
            pixel = (p * w.stride + tap * w.dilation for p, tap, w in zip(k[1:], i, windows))
            return wide[(k[0], *pixel, i[-1])] * narrow[(*k, i[-1])]

        return reduction("add", (batch, *pixels), term)

    return stored(site, (*taps, channels), torch.float32, at).reindexed(weight.shape, lambda i: (*i[2:], i[0]))
