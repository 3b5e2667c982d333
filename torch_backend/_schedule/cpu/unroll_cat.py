"""Compute the equal parts of an axis side by side, where they read the same memory.

for c in 0..6: for w: out[c, w] = x[c, 2 * w] if c < 3 else x[c - 3, 2 * w + 1]
    =>  for c in 0..3: for w: { out[c, w] = x[c, 2 * w];  out[c + 3, w] = x[c, 2 * w + 1] }
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch_backend._ir.expr import Cases, Load
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._ir.products import products_in
from torch_backend._schedule.accesses import SHORT, large, node_count, scattered_by
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.prepare import prepare
from torch_backend._symbolic.index import Axis, divide_exactly, hint, is_fixed
from torch_backend._symbolic.node import find, substitute
from torch_backend._target import CpuTarget


def unroll_cat(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    unrolled = variant.kernel if products_in(variant.kernel) else _side_by_side(variant.kernel)
    yield variant if unrolled is variant.kernel else replace(variant, kernel=prepare(unrolled))


def _side_by_side(kernel: Kernel) -> Kernel:
    if len(kernel.stages) > 1 or scattered_by(kernel.stores) or node_count(kernel) > TUNING.most_cat_nodes:
        return kernel
    for axis in kernel.outer:
        if axis is kernel.outer[-1] and hint(axis.extent) <= SHORT:  # The interleave tactic unrolls that.
            continue
        ends = [axis - case.condition for case in find(Cases, kernel) if case.condition.axes == {axis}]
        length = min((end for end in ends if is_fixed(end)), key=hint, default=0)
        count = divide_exactly(axis.extent, length) if hint(length) > 0 else None
        if isinstance(count, int) and 1 < count <= TUNING.most_cat_parts:
            within = Axis(f"{axis.name}p", 0, length)
            parts = [[substitute(store, {axis: n * length + within}) for store in kernel.stores] for n in range(count)]
            if any(_share_lines(parts[0], other) for other in parts[1:]):
                axes = [within if other is axis else other for other in kernel.outer]
                return pointwise_kernel(axes, [store for part in parts for store in part])
    return kernel


def _share_lines(first: Sequence[Store], second: Sequence[Store]) -> bool:
    ours, theirs = (large([*part, *find(Load, *part)]) for part in (first, second))
    gaps = (a.index - b.index for a in ours for b in theirs if a.buffer is b.buffer and isinstance(a, Load))
    return any(isinstance(gap, int) and abs(gap) < SHORT for gap in gaps)
