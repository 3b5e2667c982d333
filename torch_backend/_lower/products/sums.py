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
    shape: Sequence[Extent], depth: Sequence[Extent], factors: Factors, order: Sequence[int] | None = None
) -> View:
    """The product of `factors(index, k)`, summed in float32 over `k` in `depth`. It prefers to lie in `order`."""

    def widened(index: Indices, k: Indices) -> list[Expr]:
        return [factor.to(torch.float32) for factor in factors(index, k)]

    def term(index: Indices, k: Indices) -> Expr:
        left, right = widened(index, k)
        return left * right

    if is_unrolled(depth):
        return computed(shape, torch.float32, lambda index: reduction("add", depth, lambda k: term(index, k)))
    over = indices_over(depth, "k")
    return Multiplied(
        tuple(shape), torch.float32, lambda i: Dot(only_axes(over), *widened(i, over)), dense_strides(shape, order)
    )


def finished(sums: View, dtype: torch.dtype, bias: View | None = None, beta: float = 1, alpha: float = 1) -> View:
    """`alpha * sums + beta * bias`, rounded once. With a `beta` of 0 the bias is not read, as in eager."""

    def at(i: Indices) -> Expr:
        total = sums[i] if alpha == 1 else sums[i] * alpha
        if bias is None or beta == 0:
            return total
        addend = bias.broadcast(sums.shape)[i].to(torch.float32)
        return total + (addend if beta == 1 else addend * beta)

    return computed(sums.shape, dtype, at)
