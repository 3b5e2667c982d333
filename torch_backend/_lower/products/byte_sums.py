"""Exact sums of products of bytes, for codes that the graph itself provides. A matrix has no taps."""

from collections.abc import Sequence

import sympy
import torch

from torch_backend._ir.expr import Expr, const
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._ir.view import Computed, Indices, Inlined, Read, View, computed, reduction
from torch_backend._lower.formulas.taps import in_range, provided
from torch_backend._lower.formulas.windows import Sliding
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import CHOICE, cpu_of
from torch_backend._lower.products.frozen_codes import empty_panels, frozen_source
from torch_backend._lower.products.integers import byte_tile, sign_offset, with_sign
from torch_backend._lower.products.packing import by_column, narrow_width, panel_width, stored
from torch_backend._lower.products.sums import summed
from torch_backend._ops.codes import pack_codes
from torch_backend._symbolic.index import Extent, Size, hint, product
from torch_backend._symbolic.layout import Shape, dense_strides
from torch_backend._symbolic.node import axes_of
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend._target import library_speed
from torch_backend.errors import Rejected


def in_words(depth: Extent) -> Extent:
    return ceil_divide(depth, WORD_BYTES) * WORD_BYTES


class ByteInput:
    """Codes of [..., *pixels, channel], in memory and in the type that tiles take. `offset` is what that adds to each.

    The padding of the map holds the `zero` point, and so does the rest of the last word.
    """

    def __init__(
        self, site: Site, codes: View, weight: View, windows: Sequence[Sliding] = (), groups: int = 1, zero: int = 0
    ) -> None:
        target = cpu_of(site, torch.float32)
        dtype = byte_tile(codes.dtype, target)[1] if weight.dtype == torch.int8 else torch.int8
        self.offset = sign_offset(codes.dtype, dtype)
        self._windows, self._lead = windows, codes.rank - 1 - len(windows)
        self._inputs, self._outputs = weight.shape[-1], weight.shape[0]
        self._groups = groups
        padding = [0] * self._lead + [window.padding for window in windows] + [0]
        sizes = [n + 2 * extra for n, extra in zip(codes.shape, padding, strict=True)]
        sizes[-1] = in_words(sizes[-1])

        def padded(i: Indices) -> Expr:
            index = [k - extra for k, extra in zip(i, padding, strict=True)]
            return provided(
                in_range(index, codes.shape), with_sign(codes[index], dtype), const(zero + self.offset, dtype)
            )

        read = codes[codes.own_indices]
        assert isinstance(read, Read)
        if (tuple(sizes), dtype) == (codes.shape, codes.dtype) and _lies_along_channels(site, read, codes):
            self._codes = codes
            return
        key = read, codes.shape, dtype, zero, *padding  # A read does not tell how far it is broadcast.
        if key not in read.view.derived:  # Layers with one input share its copy.
            read.view.derived[key] = stored(site, sizes, dtype, padded)
        self._codes = read.view.derived[key]

    def at(self, i: Indices, k: Indices) -> Expr:
        """For output `i`, at the taps and the input `k`."""
        pixel = (p * w.stride + tap * w.dilation for p, tap, w in zip(i[self._lead :], k, self._windows))
        first = 0 if self._groups == 1 else i[-1] // (self._outputs // self._groups) * self._inputs
        return self._codes[(*i[: self._lead], *pixel, first + k[-1])]


def _lies_along_channels(site: Site, read: Read, codes: View) -> bool:
    """Whether tiles should read the tensor behind `codes` itself. One that is still to be computed is laid out so."""
    base, channel, memory_of = read.view, codes.own_indices[-1], site.builder.memory_of
    order = sorted(range(base.rank), key=lambda dim: channel in axes_of(read.indices[dim]))
    if isinstance(base, Computed):
        site.builder.assign_buffer(base, dense_strides(base.shape, order), site.device)
    return base in memory_of and base.rank > 0 and memory_of[base].strides[order[-1]] == 1


class ByteWeight:
    """Codes of [output, *taps, input]. `panels` has whole words of inputs, and may have spare outputs.

    `sums` has `factor` times the sum of each output's codes in each of `groups`, as [group, output].
    `has_zero` is 0 where `zero_points` are frozen and all turn out to be 0, and otherwise 1.
    """

    def __init__(
        self, site: Site, codes: View, width: int, factor: int, groups: int = 1, zero_points: View | None = None
    ) -> None:
        (outputs, *taps, inputs), source = codes.shape, frozen_source(site, codes)
        self.has_zero: Extent = 1
        if source is not None:
            zero_node = site.freezer.node_of(zero_points) if zero_points else None
            panels = empty_panels(source, width, WORD_BYTES)
            example = panels, panels.new_empty((groups, outputs), dtype=torch.int32), 0  # type: ignore[arg-type]
            args = source, zero_node, width, WORD_BYTES, groups, factor
            packed, self.sums, has_zero = site.freezer.once(pack_codes, args, {}, example)
            self.panels = by_column(packed)
            if zero_node is not None:
                self.has_zero = Size(sympy.Symbol(has_zero.name, integer=True), 0, 1)
            return

        def padded(i: Indices) -> Expr:
            return provided([outputs - 1 - i[0], inputs - 1 - i[-1]], codes[i], const(0, codes.dtype))

        def in_panels(i: Indices) -> Expr:
            return padded((i[0] * width + i[-2], *i[1:-3], i[-3] * WORD_BYTES + i[-1]))

        def group_sum(i: Indices) -> Expr:
            length = inputs // groups
            return reduction(
                "add", (*taps, length), lambda k: codes[(i[1], *k[:-1], i[0] * length + k[-1])].to(torch.int32)
            )

        if product(taps) == 1:  # Tiles read it where it lies, or stage it.
            self.panels = Inlined((outputs, *taps, in_words(inputs)), codes.dtype, padded)
        else:
            shape = (ceil_divide(outputs, width), *taps, in_words(inputs) // WORD_BYTES, width, WORD_BYTES)
            self.panels = by_column(stored(site, shape, codes.dtype, in_panels))
        sums = computed((groups, outputs), torch.int32, group_sum)
        self.sums = computed(sums.shape, sums.dtype, lambda i: sums[i] * factor)


def byte_width(site: Site, outputs: Extent) -> int:
    """Of the panels. One that divides the outputs lets the epilogue fuse."""
    target = cpu_of(site, torch.float32)
    usual = narrow_width(hint(outputs), target)
    return usual if hint(outputs) % usual == 0 else panel_width(outputs, target) or usual


def without_spare_outputs(site: Site, sums: View, shape: Shape) -> View:
    if sums.shape == shape:
        return sums
    site.builder.items.append(sums)
    site.builder.assign_buffer(sums, dense_strides(sums.shape), site.device)
    return sums.reindexed(shape, lambda i: i)


def byte_sums(site: Site, x: ByteInput, weight: ByteWeight, shape: Shape) -> View:
    outputs, *depth = weight.panels.shape

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        return x.at(i, k), weight.panels[(i[-1], *k)]

    return without_spare_outputs(site, summed((*shape[:-1], outputs), depth, factors, dtype=torch.int32), shape)


def integer_matrices(site: Site, a: View, b: View) -> View:
    """`_int_mm`. Its sums wrap, so a change of sign is undone exactly."""
    if library_speed(torch.int8, cpu_of(site, torch.float32)) > 1 and hint(a.shape[0]) >= CHOICE.least_amx_rows:
        raise Rejected("the library should be faster, since the processor has AMX")
    shape, codes = (a.shape[0], b.shape[1]), b.reindexed(b.shape[::-1], lambda i: i[::-1])
    x = ByteInput(site, a, codes)
    weight = ByteWeight(site, codes, byte_width(site, shape[1]), -x.offset)
    sums = byte_sums(site, x, weight, shape)
    return computed(shape, torch.int32, lambda i: sums[i] + weight.sums[0, i[1]] if x.offset else sums[i])
