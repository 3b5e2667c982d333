"""Split an axis by a divisor in its index, so that division and modulo vanish.

for c in 0..232: out[c] = x[c % 2 * 116 + c // 2]
    =>  for high in 0..116: for low in 0..2: out[2 * high + low] = x[low * 116 + high]
"""

import math
from collections.abc import Sequence
from typing import Any

from torch_backend._ir.kernel import Kernel, Stage
from torch_backend._symbolic.index import Axis, Div, Extent, divide_exactly, hint, stride_along
from torch_backend._symbolic.node import find, substitute


def split(kernel: Kernel) -> Kernel:
    outer, stages = split_axes(kernel.outer, kernel.stages)
    return Kernel(outer, tuple(map(_split_stage, stages)))


def _split_stage(stage: Stage) -> Stage:
    return stage if stage.scans else Stage(*split_axes(stage.inner, stage.stores))  # Finer axes might be reordered.


def split_axes(axes: Sequence[Axis], roots: Sequence[Any]) -> tuple[tuple[Axis, ...], tuple[Any, ...]]:
    """The finer axes, and `roots` in terms of them."""
    while found := _next_split(axes, roots):
        axis, high, low = found
        roots = [substitute(root, {axis: high * low.stop + low}) for root in roots]
        axes = [part for old in axes for part in ((high, low) if old is axis else (old,))]
    return tuple(axes), tuple(roots)


def _next_split(axes: Sequence[Axis], roots: Sequence[Any]) -> tuple[Axis, Axis, Axis] | None:
    for div in find(Div, *roots):
        for axis in axes:
            period = period_of(div, axis)
            count = None if period is None or period == 1 else divide_exactly(axis.extent, period)
            if period is not None and count is not None and count not in (0, 1):
                return axis, Axis(f"{axis.name}h", 0, count), Axis(f"{axis.name}l", 0, period)
    return None


def period_of(div: Div, axis: Axis) -> Extent | None:
    """The steps of `axis` that move the dividend by a whole number of divisors."""
    stride = stride_along(div.dividend, axis)
    if stride is None or stride == 0 or div.reads:  # With an offset from memory, the division would stay.
        return None
    if isinstance(stride, int) and isinstance(div.divisor, int):
        return div.divisor // math.gcd(stride, div.divisor)
    return divide_exactly(div.divisor, -stride if hint(stride) < 0 else stride)
