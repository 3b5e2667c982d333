"""`F.interpolate`: a weighted sum of a few neighbours along each dimension, and its gradient as a gather."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, apply, const
from torch_backend._ir.view import Indices, Reader, View, computed, reduction
from torch_backend._lower.formulas.elementwise import as_type
from torch_backend._lower.formulas.filters import Filter
from torch_backend._lower.formulas.places import accumulated, filled
from torch_backend._lower.formulas.positions import between
from torch_backend._lower.formulas.sampling import Sampling, all_zero, samplings, shortcut
from torch_backend._lower.formulas.taps import combined, provided
from torch_backend._lower.rules.views import stored, without
from torch_backend._lower.table import Spec, lowers, with_item
from torch_backend._ops import whole
from torch_backend._symbolic.index import Ix, Lookup, hint
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import decide
from torch_backend.errors import Rejected

_MOST_NESTED_TAPS = 4
_MOST_GATHERED_TAPS = 8  # Of bytes along a row. So few stay fused with their neighbours, such as a crop.


def _check(out: Spec, x: View, mode: str, antialias: bool, huge: bool) -> None:
    on_cpu = out.device.type == "cpu"
    if huge:
        raise Rejected(f"a resize of {whole.HUGE} or more elements along one dimension is not fused")
    if 0 in (*x.shape[1:], *out.shape[1:]):
        raise Rejected("only the batch of a resize may be empty")
    takes_bytes = mode.startswith("nearest") or (on_cpu and mode in ("bilinear", "bicubic"))
    takes_floats = not (on_cpu and antialias and x.dtype.itemsize == 2)
    if not (takes_bytes if x.dtype == torch.uint8 else x.dtype.is_floating_point and takes_floats):
        raise Rejected(f"eager has no such {mode} resize of {x.dtype}", "Convert to float32 before resizing.")


def _filters(
    x: Shape, out: Spec, scales: Sequence[float] | None, mode: str, align_corners: bool, antialias: bool
) -> list[Filter]:
    dtype = torch.float64 if out.dtype in (torch.uint8, torch.float64) else torch.float32
    filters = []
    for dim, (n, m) in enumerate(zip(x[2:], out.shape[2:], strict=True)):
        scale = scales[dim] if scales and not align_corners else None
        copies = [-1] if False in map(decide, all_zero(n - m)) else all_zero(n - m)
        filters.append(
            Filter(Sampling(n, m, scale, mode, align_corners, dtype, True, True, [-1], copies, [-1]), antialias)
        )
    return filters


def _filtered(x: View, dim: int, kernel: Filter) -> View:
    def at(i: Indices) -> Expr:
        first = kernel.first(i[dim])
        return combined(
            "add", [kernel.taps], lambda j: kernel.weighted(x[with_item(i, dim, first + j[0])], j[0], i[dim])
        )

    return computed(with_item(x.shape, dim, kernel.sampling.outputs), wide(x.dtype), at)


def _filtered_bytes(x: View, dim: int, kernel: Filter) -> View:
    weights, precision = kernel.in_fixed_point()

    def at(i: Indices) -> Expr:
        first = kernel.first(i[dim])
        total = combined("add", [kernel.taps], lambda j: x[with_item(i, dim, first + j[0])] * weights[j[0], i[dim]])
        return between((total + (const(1, torch.int32) << precision - 1)) >> precision, 0, 255)

    return computed(with_item(x.shape, dim, kernel.sampling.outputs), x.dtype, at)


def _filtered_rows_of_bytes(out: Spec, x: View, kernel: Filter) -> View:
    """Many taps along a row would each be a gather. In a transposed copy they are plain loads, with one weight each."""
    if isinstance(kernel.taps, int) and kernel.taps <= _MOST_GATHERED_TAPS:
        return _filtered_bytes(x, 3, kernel)
    is_last = out.operand_format == torch.channels_last
    upright, transposed = (0, 2, 3, 1) if is_last else (0, 1, 2, 3), (0, 3, 1, 2)
    return stored(stored(_filtered_bytes(stored(x, transposed), 3, kernel), transposed), upright)


def _spread(out: Spec, grad: View, dim: int, kernel: Filter) -> View:
    """The gradient of `_filtered`. The taps are a dimension after the resized one."""
    extent, dtype = kernel.sampling.inputs, kernel.sampling.dtype

    def term(i: Indices) -> Expr:
        return kernel.weighted(grad[without(i, dim + 1)], i[dim + 1], i[dim])

    def place(i: Indices) -> Indices:
        return with_item(without(i, dim + 1), dim, Lookup(kernel.position(i[dim + 1], i[dim]), extent, False))

    terms = computed((*grad.shape[: dim + 1], kernel.taps, *grad.shape[dim + 1 :]), dtype, term)
    return accumulated(out, filled(with_item(grad.shape, dim, extent), dtype, 0), terms, place)


@lowers(whole.interpolate)
def interpolate(
    out: Spec,
    x: View,
    size: Shape,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
    channels_last: bool,
    huge: bool,
) -> View:
    _check(out, x, mode, antialias, huge)
    if antialias or (x.dtype == torch.uint8 and not mode.startswith("nearest")):
        filters = _filters(x.shape, out, scales, mode, align_corners, antialias)
        # The pass along rows is the dearer, so it gets fewer. Bytes are rounded in between, and keep eager's order.
        shrinks = x.dtype.is_floating_point and hint(out.shape[2]) < hint(x.shape[2])
        for dim in (2, 3) if shrinks else (3, 2):
            if x.shape[dim] == out.shape[dim]:
                continue
            if x.dtype.is_floating_point:
                x = _filtered(x, dim, filters[dim - 2])
            else:
                x = _filtered_bytes(x, 2, filters[0]) if dim == 2 else _filtered_rows_of_bytes(out, x, filters[1])
        return as_type(x, out.dtype)
    dims = samplings(out, x.shape, out.shape, scales, mode, align_corners, channels_last, backward=False)
    if mode.startswith("nearest"):
        return x.reindexed(out.shape, lambda i: (*i[:2], *(dim.nearest(o) for dim, o in zip(dims, i[2:], strict=True))))

    read: Reader = x.__getitem__
    for dim in reversed(range(2, x.rank)):  # In eager's order.
        read = _blended(read, dim, dims[dim - 2])
        if dim > 2 and out.device.type == "cpu":  # Fusion may store it, to share it between rows. A GPU has no need.
            read = computed((*x.shape[:dim], *out.shape[dim:]), wide(out.dtype), read).__getitem__
    return _unless_copied(out, x, read, shortcut(out, x.shape, mode, backward=False))


def _unless_copied(out: Spec, x: View, read: Reader, copied: Sequence[Ix]) -> View:
    if False in map(decide, copied):
        return computed(out.shape, out.dtype, read)
    return computed(out.shape, out.dtype, lambda i: provided(copied, x[i], read(i).to(out.dtype)))


def _blended(read: Reader, dim: int, sampling: Sampling) -> Reader:
    def at(i: Indices) -> Expr:
        first, *rest = ((weight, read(with_item(i, dim, k))) for k, weight in sampling.reads(i[dim]))
        return functools.reduce(lambda total, term: apply("fma", *term, total), rest, apply("mul", *first))

    return at


@lowers(whole.interpolate_backward)
def interpolate_backward(
    out: Spec,
    grad: View,
    size: Shape,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
    channels_last: bool,
    huge: bool,
) -> View:
    _check(out, grad, mode, antialias, huge)
    if antialias:
        kernels = _filters(out.shape, replace(out, shape=grad.shape), scales, mode, align_corners, antialias)
        if scales:  # Eager's gradient skips no pass, even where a scale factor leaves a side unchanged.
            kernels = [replace(kernel, sampling=replace(kernel.sampling, copies=[-1])) for kernel in kernels]
        return as_type(_spread(out, _spread(out, grad, 3, kernels[1]), 2, kernels[0]), out.dtype)
    dims = samplings(out, out.shape, grad.shape, scales, mode, align_corners, channels_last, backward=True)
    total = grad
    for dim, sampling in enumerate(dims, 2):  # The last one goes last: it is the dearest, and has least to do by then.
        total = _gathered(total, dim, sampling, out.dtype if dim == grad.rank - 1 else wide(out.dtype))
    copied = shortcut(out, grad.shape, mode, backward=True)
    return total if False in map(decide, copied) else _unless_copied(out, grad, total.__getitem__, copied)


def _gathered(grad: View, dim: int, sampling: Sampling, dtype: torch.dtype) -> View:
    """Each element sums the gradients of the outputs that read it, times the weights that they gave it."""
    zero = const(0, wide(dtype))

    def at(i: Indices) -> Expr:
        if sampling.is_identity:
            return sampling.spoiled(grad[i].to(zero.dtype))
        count, reader = sampling.readers(i[dim])

        def share(n: Indices) -> Expr:
            o, position, conditions = reader(*n)
            value = grad[with_item(i, dim, o)].to(zero.dtype)
            hit, weight = sampling.share(o, position, i[dim])
            # Not a weight of 0 for the others: an infinite gradient must not reach further than it does in eager.
            return provided([*conditions, *hit], value if weight is None else weight * value, zero)

        # Taps with constant weights look cheap enough to inline into the next pass, where the two counts multiply.
        looped = sampling.exact_step is not None and dim < grad.rank - 1 and hint(count) > _MOST_NESTED_TAPS
        return sampling.spoiled((reduction if looped else combined)("add", [count], share))

    return computed(with_item(grad.shape, dim, sampling.inputs), dtype, at)
