"""`F.interpolate`: a weighted sum of a few neighbours along each dimension, and its gradient as a gather."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, apply, const
from torch_backend._ir.view import Indices, Reader, View, computed, reduction
from torch_backend._lower.formulas.sampling import Sampling, samplings, shortcut
from torch_backend._lower.formulas.taps import combined, provided
from torch_backend._lower.table import Spec, lowers, with_item
from torch_backend._ops import whole
from torch_backend._symbolic.index import Ix, hint
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import decide
from torch_backend.errors import Rejected

_MOST_NESTED_TAPS = 4


def _check(out: Spec, x: View, mode: str, antialias: bool, huge: bool) -> None:
    if antialias:
        raise Rejected("an antialiased resize is not fused")
    if huge:
        raise Rejected(f"a resize of {whole.HUGE} or more elements along one dimension is not fused")
    if 0 in (*x.shape[1:], *out.shape[1:]):
        raise Rejected("only the batch of a resize may be empty")
    if not (x.dtype.is_floating_point or (x.dtype == torch.uint8 and mode.startswith("nearest"))):
        raise Rejected(f"a {mode} resize of {x.dtype} is not fused", "Convert to a floating type before resizing.")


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
