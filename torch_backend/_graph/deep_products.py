"""Split a deep product whose few outputs would leave cores idle, or cut it into blocks too small to be efficient.

out[m, n] = f(dot(a[m, k] * b[k, n] for k))
    =>  for p: partial[p, m, n] = dot(a[m, k] * b[k, n] for k in part p);  out[m, n] = f(sum(partial[p, m, n] for p))
"""

from collections.abc import Callable

import torch

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Buffer, Expr, Load, Reduce, cases, const
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._ir.products import Dot, products_in
from torch_backend._symbolic.index import Axis, Extent, hint, product
from torch_backend._symbolic.layout import flatten, points
from torch_backend._symbolic.node import find, replace, substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide
from torch_backend._target import CpuTarget


def share_deep_products(
    kernel: Kernel, target: CpuTarget, allocate: Callable[[Extent, torch.dtype], Buffer]
) -> list[Kernel]:
    dots = products_in(kernel)
    if find(Reduce, kernel) or not all(type(dot) is Dot and dot.over and dot.axes == {*kernel.outer} for dot in dots):
        return [kernel]
    axes = [max(dot.over, key=lambda axis: hint(axis.extent)) for dot in dots]
    count = _parts(dots[0], axes[0], target)
    if count == 1 or any(dot.over != dots[0].over for dot in dots):
        return [kernel]
    part, each = Axis("part", 0, count), Axis("partial", 0, count)
    extents = [axis.extent for axis in (part, *kernel.outer)]
    partials, totals = [], {}
    for dot, axis in zip(dots, axes, strict=True):
        partial = Load(allocate(product(extents), dot.dtype), flatten([part, *kernel.outer], extents))
        partials.append(Store(partial.buffer, partial.index, _one_part(dot, axis, part), None))
        totals[dot] = Reduce("add", (each,), substitute(partial, {part: each}), None)
    return [pointwise_kernel([part, *kernel.outer], partials), replace(kernel, totals)]


def _parts(dot: Dot, axis: Axis, target: CpuTarget) -> int:
    """Enough for a block on each core. Equal parts are best, as their operands can be read where they lie."""
    few, many = sorted(map(points, dot.sides))
    batch = points(dot.axes - dot.sides[0] - dot.sides[1])
    blocks = max(batch * ceil_div(few, FUSION.product_block) * ceil_div(many, FUSION.product_block), 1)
    work = points([*dot.axes, *dot.over]) + FUSION.products_a_load * batch * (few + many) * points(dot.over)
    most = min(points(dot.over) // FUSION.least_product_depth, work // (blocks * FUSION.least_product_part))
    most, wanted = min(most, hint(axis.extent)), ceil_div(target.cores, blocks)
    if target.cores <= FUSION.few_cores or min(most, wanted) <= 1:
        return 1
    counts = [*range(wanted, min(most, 2 * wanted) + 1), *range(min(most, wanted), max(min(most, wanted) // 2, 1), -1)]
    unit = _unit(dot, axis)
    equal = (n for n in counts if isinstance(axis.extent, int) and axis.extent % (n * unit) == 0)
    return next(equal, min(most, wanted))


def _unit(dot: Dot, axis: Axis) -> int:
    """A part along the last axis has whole words and vectors."""
    return FUSION.lanes if axis is dot.over[-1] else 1


def _one_part(dot: Dot, axis: Axis, part: Axis) -> Dot:
    unit = _unit(dot, axis)
    chunk = Axis(axis.name, 0, ceil_divide(axis.extent, part.stop * unit) * unit)
    at = part * chunk.stop + chunk

    def moved(factor: Expr) -> Expr:
        return cases(axis.stop - 1 - at, substitute(factor, {axis: at}), const(0, factor.dtype))

    return Dot(
        tuple(chunk if other is axis else other for other in dot.over), moved(dot.left), moved(dot.right), dot.dtype
    )
