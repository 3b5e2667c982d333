"""The view that every product lowers to."""

from collections.abc import Callable, Sequence

import torch

from torch_backend._ir.expr import Expr
from torch_backend._ir.products import Dot
from torch_backend._ir.view import Indices, Multiplied, View, computed, is_unrolled, reduction
from torch_backend._symbolic.index import Extent
from torch_backend._symbolic.layout import dense_strides, indices_over, only_axes

Factors = Callable[[Indices, Indices], tuple[Expr, Expr]]


def summed(
    shape: Sequence[Extent],
    depth: Sequence[Extent],
    factors: Factors,
    order: Sequence[int] | None = None,
    dtype: torch.dtype = torch.float32,
) -> View:
    """The product of `factors(index, k)`, summed in `dtype` over `k` in `depth`. It prefers to lie in `order`.

    A sum of a few terms is plain arithmetic, and one whose factors serve no other sum is a plain reduction.
    """

    def term(index: Indices, k: Indices) -> Expr:
        left, right = factors(index, k)
        return left.to(dtype) * right.to(dtype)

    over = indices_over(depth, "k")
    view = Multiplied(
        tuple(shape), dtype, lambda i: Dot(only_axes(over), *factors(i, over), dtype), dense_strides(shape, order)
    )
    if not is_unrolled(depth) and any(view.element.sides):  # type: ignore[attr-defined]
        return view
    return computed(shape, dtype, lambda index: reduction("add", depth, lambda k: term(index, k)))


def summed_in_parts(shape: Sequence[Extent], depth: Extent, parts: int, factors: Factors, order: Sequence[int]) -> View:
    """As `summed`, in equal `parts` that threads can share. The terms that are left over join their total."""
    if parts < 2:
        return summed(shape, [depth], factors, order)
    length = depth // parts
    partial = summed(
        (parts, *shape), [length], lambda i, k: factors(i[1:], (i[0] * length + k[0],)), (0, *(d + 1 for d in order))
    )
    rest = summed(shape, [depth % parts], lambda i, k: factors(i, (parts * length + k[0],)), order)
    total = computed(shape, partial.dtype, lambda i: reduction("add", [parts], lambda part: partial[(*part, *i)]))
    return total if depth % parts == 0 else computed(shape, total.dtype, lambda i: total[i] + rest[i])


def finished(sums: View, dtype: torch.dtype, bias: View | None = None, beta: float = 1, alpha: float = 1) -> View:
    """`alpha * sums + beta * bias`, rounded once. With a `beta` of 0 the bias is not read, as in eager."""

    def at(i: Indices) -> Expr:
        total = sums[i] if alpha == 1 else sums[i] * alpha
        if bias is None or beta == 0:
            return total
        addend = bias.broadcast(sums.shape)[i].to(torch.float32)
        return total + (addend if beta == 1 else addend * beta)

    return computed(sums.shape, dtype, at)
