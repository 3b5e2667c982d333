"""The forms of a convolution that stage each pixel once for all its taps, and when each is chosen."""

import math
from collections.abc import Sequence

import torch
from torch import fx

from torch_backend._choices import chosen
from torch_backend._graph.product_rules import is_worth_expanding
from torch_backend._ir.expr import Cases, Expr, Reduce
from torch_backend._ir.products import Window, WindowForm
from torch_backend._ir.view import Computed, Indices, Multiplied, Read, View
from torch_backend._lower.builder import base_of
from torch_backend._lower.formulas.windows import Sliding
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of, winograd_wins
from torch_backend._lower.products.packing import (
    channels_last,
    in_panels,
    panel_width,
    permuted,
    stored,
    winograd_points,
)
from torch_backend._symbolic.index import hint, product
from torch_backend._symbolic.layout import Shape, dense_strides, indices_over, only_axes
from torch_backend._symbolic.node import find
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected

_LEAST_WINOGRAD_INPUTS = 32  # With fewer channels, eager's short sums have less than half of Winograd's error.


def is_better_staged(site: Site, x: View, windows: Sequence[Sliding]) -> bool:
    """A stencil would have a pad stored first, and also the result of a product, which staging can compute."""
    if x.rank != 4 or not isinstance(site.target, CpuTarget) or x.dtype != torch.float32 or not _is_static(windows):
        return False
    if hint(x.shape[1]) < site.target.lanes:  # Staged vectors run along the channels, and a stencil's along a row.
        return False
    view = base_of(x)
    while type(view) is Computed and view not in site.builder.memory_of and not find(Reduce, view.element):
        if find(Cases, view.element):
            return True
        sources = {read.view for read in find(Read, view.element) if read.view.shape == view.shape}
        if len(sources) != 1:
            return False
        (view,) = sources
    return isinstance(view, Multiplied) and is_worth_expanding(view, site.target)


def as_depthwise(
    site: Site, padded: View, weight: View, shape: Shape, windows: Sequence[Sliding], groups: int
) -> View | None:
    """If each group is one channel, or a few."""
    is_possible = _is_static(windows) and padded.rank <= 4
    if weight.shape[1] == 1 and weight.shape[0] // groups == 1 and groups != 1:
        if not is_possible:
            raise Rejected("large depthwise windows are generated only in one or two dimensions, and of static size")
    elif not (is_possible and _has_narrow_groups(cpu_of(site, padded.dtype), weight, groups)):
        return None
    kernel, memory = permuted(weight, channels_last(weight.rank)), site.builder.as_strided(weight)
    if memory is None or memory.strides[0] == 0:  # The tactic knows the channel as the axis along which weights move.
        kernel = stored(site, kernel.shape, kernel.dtype, kernel.__getitem__)
    return _windowed(WindowForm.DEPTHWISE, padded, kernel, shape, windows, groups)


def as_winograd(
    site: Site, padded: View, weight: View, shape: Shape, windows: Sequence[Sliding], frozen: fx.Node | None
) -> View | None:
    """For a convolution without groups, if this is the fastest form. `frozen` is the weight's node, if it is."""
    target, rank = cpu_of(site, padded.dtype), padded.rank
    width = panel_width(weight.shape[0], target)
    if not (site.context.options.winograd and _is_static(windows) and width and padded.dtype == torch.float32):
        return None
    if (patches := _winograd_patches(target, weight, shape, windows, frozen)) is None:
        return None
    taps_first = (0, rank - 2, rank - 1, *range(2, rank - 2), 1)  # The taps across planes count as more channels.
    kernel = in_panels(site, weight, taps_first, width, frozen)
    points = winograd_points(site, kernel, taps_first, width, frozen) if patches > CHOICE.most_own_patches else None
    return _by_winograd(padded, kernel, points, shape, windows)


def as_direct(padded: View, kernel: View, shape: Shape, windows: Sequence[Sliding], groups: int) -> View | None:
    """If the windows overlap enough. `kernel` is [output, *taps, input], in panels of whole vectors."""
    if not (_is_static(windows) and kernel.dtype == torch.float32 and _shares_pixels(kernel, shape, windows)):
        return None
    return _windowed(WindowForm.DIRECT, padded, kernel, shape, windows, groups)


def require_static_window(site: Site, weight: View, windows: Sequence[Sliding], pixels: Shape) -> None:
    """None of these forms takes a symbolic one. The library builds a kernel for the sizes of each call."""
    target = cpu_of(site, weight.dtype)
    if _is_static(windows) or not (target.has_libraries and site.has_onednn and weight.dtype == torch.float32):
        return
    cycles = hint(weight.numel * pixels[0] * product(pixels[2:])) / (2 * target.lanes)
    if cycles > CHOICE.call and chosen("estimate", True, [False]):
        raise Rejected("the library should be faster, since the window's size is symbolic")


def _is_static(windows: Sequence[Sliding]) -> bool:
    return all(isinstance(n, int) for w in windows for n in (w.size, w.stride, w.dilation))


def _has_narrow_groups(target: CpuTarget, weight: View, groups: int) -> bool:
    """Whether several fit a vector exactly, with as many outputs as inputs."""
    outputs, inputs = weight.shape[:2]
    if not (isinstance(inputs, int) and isinstance(outputs, int) and outputs == groups * inputs):
        return False
    return groups != 1 and inputs < target.lanes and target.lanes % inputs == 0


def _shares_pixels(kernel: View, shape: Shape, windows: Sequence[Sliding]) -> bool:
    """Whether staging a block's pixels once copies less than staging them for each tap, and a map fills a block."""
    if not all(isinstance(n, int) for n in kernel.shape) or hint(product(shape[2:][-2:])) < CHOICE.least_direct_pixels:
        return False
    sides = (min(hint(n), CHOICE.usual_block_side ** (2 // min(len(windows), 2))) for n in shape[2:])
    staged = (hint((n - 1) * w.stride + (w.size - 1) * w.dilation + 1) / n for n, w in zip(sides, windows, strict=True))
    return math.prod(staged) < hint(product(kernel.shape[1:-1]))


def _winograd_patches(
    target: CpuTarget, weight: View, shape: Shape, windows: Sequence[Sliding], frozen: fx.Node | None
) -> int | None:
    """How many there are, if Winograd's algorithm is the fastest."""
    outputs, inputs = hint(weight.shape[0]), hint(weight.shape[1] * product(weight.shape[2:-2]))
    if [(w.size, w.stride, w.dilation) for w in windows[-2:]] != [(3, 1, 1)] * 2 or inputs < _LEAST_WINOGRAD_INPUTS:
        return None
    planes = shape[0] * product(shape[2:-2])
    patches = hint(planes * ceil_divide(shape[-2], 4) * ceil_divide(shape[-1], 4))
    wins = winograd_wins(target, hint(planes * shape[-2] * shape[-1]), patches, inputs, outputs, frozen is not None)
    return patches if wins else None


def _windowed(
    form: WindowForm,
    padded: View,
    kernel: View,
    shape: Shape,
    windows: Sequence[Sliding],
    groups: int,
) -> View:
    """`kernel` is [output, *taps, input]. A single dimension counts as the second of two."""
    pixels, (*taps, channel) = indices_over(padded.shape[2:], "y"), indices_over(kernel.shape[1:], "k")
    lacking, per_group = max(2 - len(windows), 0), shape[1] // groups
    strides, dilations = (
        (1,) * lacking + tuple(hint(getattr(w, name)) for w in windows) for name in ("stride", "dilation")
    )

    def at(i: Indices) -> Expr:
        first = i[1] // per_group * kernel.shape[-1] if groups != 1 else 0
        left = padded[(i[0], first + channel, *pixels)].to(torch.float32)
        right = kernel[(i[1], *taps, channel)].to(torch.float32)
        read, tap, position = ((0,) * lacking + tuple(each) for each in (pixels, taps, i[2:]))
        over = only_axes([*taps, channel])
        return Window(over, left, right, torch.float32, read, tap, position, strides, dilations, form, None)

    return Multiplied(shape, torch.float32, at, dense_strides(shape, channels_last(len(shape))))


def _by_winograd(padded: View, kernel: View, points: View | None, shape: Shape, windows: Sequence[Sliding]) -> View:
    """`kernel` is [output, 3, 3, *taps across planes, input], and `points` the same without the 3 x 3."""
    pixels, (down, across, *inputs) = indices_over(padded.shape[-2:], "y"), indices_over(kernel.shape[1:], "k")

    def at(i: Indices) -> Expr:
        planes = (z * w.stride + tap * w.dilation for z, tap, w in zip(i[2:-2], inputs, windows, strict=False))
        left, right = padded[(i[0], inputs[-1], *planes, *pixels)], kernel[(i[1], down, across, *inputs)]
        geometry = pixels, (down, across), i[-2:], (1, 1), (1, 1)
        first = points[(i[1], *inputs)] if points else None
        over = only_axes([down, across, *inputs])
        return Window(over, left, right, torch.float32, *geometry, WindowForm.WINOGRAD, first)

    return Multiplied(shape, torch.float32, at, dense_strides(shape, channels_last(len(shape))))
