"""Recognize an operand that is dequantized from bytes, however the graph spells that and reshapes the result."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from torch_backend._ir.dtypes import holds
from torch_backend._ir.expr import Apply, Const, Expr, const
from torch_backend._ir.view import Computed, Indices, Inlined, Read, View
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.layout import Shape, indices_over
from torch_backend._symbolic.node import substitute

BYTES = (torch.int8, torch.uint8)


@dataclass(frozen=True)
class Dequantized:
    """`(codes - zero) * scale`. All three have the operand's shape, and the last two are float32."""

    codes: View
    zero: View
    scale: View

    @property
    def fixed_zero(self) -> int | None:
        """The zero point, if it is a constant that is itself a code."""
        zero, limits = _opened(self.zero[self.zero.own_indices]), torch.iinfo(self.codes.dtype)
        if isinstance(zero, Const) and limits.min <= zero.value <= limits.max and zero.value % 1 == 0:
            return int(zero.value)
        return None

    @property
    def keeps_order(self) -> bool:
        """Whether a greater code is sure to give a value that is no less."""
        scale = self.scale[self.scale.own_indices]
        return isinstance(scale, Const) and 0 < scale.value < math.inf and self.fixed_zero is not None

    @property
    def zero_source(self) -> View | None:
        """The tensor that the zero points are read from."""
        zero = _opened(self.zero[self.zero.own_indices])
        return zero.view if isinstance(zero, Read) else None


def dequantized(x: View) -> Dequantized | None:
    if x.dtype != torch.float32:  # In a half type, each dequantized value is rounded.
        return None
    value = _opened(x[x.own_indices])
    ways: list[tuple[Expr, Expr]] = [(value, const(1, x.dtype))]
    if isinstance(value, Apply) and value.op == "mul" and value.dtype.is_floating_point:
        ways = [(value.args[0], value.args[1]), (value.args[1], value.args[0])]
    for centred, scale in ways:
        centred = _opened(centred)
        is_difference = isinstance(centred, Apply) and centred.op == "sub"
        codes, zero = map(_opened, centred.children) if is_difference else (centred, const(0, x.dtype))
        if isinstance(codes, Read) and codes.dtype in BYTES:
            return Dequantized(*(as_view(x.shape, part) for part in (codes, zero.to(x.dtype), scale.to(x.dtype))))
    return None


def _opened(value: Expr) -> Expr:
    """What is behind elementwise views, and casts that lose no more than float32's rounding. Bytes stay closed."""
    while value.dtype not in BYTES:
        if isinstance(value, Read) and type(value.view) is Computed:
            value = value.view.at(value.indices)
        elif isinstance(value, Apply) and value.op == "cast" and _keeps_values(value.dtype, value.args[0].dtype):
            value = value.args[0]
        else:
            break
    return value


def _keeps_values(new: torch.dtype, old: torch.dtype) -> bool:
    return new in (torch.float32, torch.float64) or holds(new, old)


def as_view(shape: Shape, value: Expr) -> View:
    """`value` is in terms of the indices of a view of that `shape`."""

    def at(i: Indices) -> Expr:
        own = indices_over(shape, "i")
        return substitute(value, {axis: index for axis, index in zip(own, i, strict=True) if axis != 0})

    return Inlined(shape, value.dtype, at)


def varies(x: View, dims: Iterable[int]) -> bool:
    own = x.own_indices
    return not x[own].axes.isdisjoint(own[dim] for dim in dims)


def group_length(*views: View) -> int:
    """The longest groups along the last dimension, which is static, within which none of the `views` varies."""
    depth, outer = hint(views[0].shape[-1]), views[0].own_indices[:-1]
    for length in (n for n in range(depth, 1, -1) if depth % n == 0):
        (group,), term = indices_over([depth // length], "group"), Axis("term", 0, length)
        if not any(term in view[(*outer, group * length + term)].axes for view in views):
            return length
    return 1


def by_group(x: View, length: int) -> View:
    return x.reindexed((*x.shape[:-1], x.shape[-1] // length), lambda i: (*i[:-1], i[-1] * length))
