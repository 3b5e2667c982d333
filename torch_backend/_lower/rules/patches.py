"""Ops that lay sliding windows side by side, or add them back."""

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, const
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.taps import combined, in_range, provided
from torch_backend._lower.formulas.windows import Sliding, gathered, slidings
from torch_backend._lower.rules.views import reshaped
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import Extent
from torch_backend._symbolic.layout import Shape


@lowers(aten.unfold_backward)
def unfold_backward(out: Spec, grad: View, shape: Shape, dim: int, size: Extent, step: Extent) -> View:
    if not out.shape:
        return computed((), out.dtype, lambda i: combined("add", grad.shape, lambda k: grad[k].to(wide(out.dtype))))
    dim = dim_of(dim, len(out.shape))

    def at(i: Indices) -> Expr:
        return gathered(
            [Sliding(size, step)], (grad.shape[dim],), (i[dim],), lambda w, tap: grad[(*with_item(i, dim, *w), *tap)]
        )

    return computed(out.shape, out.dtype, at)


@lowers(aten.im2col)
def im2col(out: Spec, x: View, size: Shape, dilation: Shape, padding: Shape, stride: Shape) -> View:
    rows, columns = slidings(2, size, stride, padding, dilation)

    def at(i: Indices) -> Expr:
        element = rows.element(i[-2], i[-4]), columns.element(i[-1], i[-3])
        return provided(in_range(element, x.shape[-2:]), x[(*i[:-4], *element)], const(0, x.dtype))

    shape = *x.shape[:-2], rows.size, columns.size, rows.count(x.shape[-2]), columns.count(x.shape[-1])
    return reshaped(computed(shape, x.dtype, at), out.shape)


@lowers(aten.col2im)
def col2im(out: Spec, x: View, image: Shape, size: Shape, dilation: Shape, padding: Shape, stride: Shape) -> View:
    rows, columns = dims = slidings(2, size, stride, padding, dilation)
    counts = rows.count(out.shape[-2]), columns.count(out.shape[-1])
    x = reshaped(x, (*out.shape[:-2], rows.size, columns.size, *counts))
    return computed(
        out.shape, out.dtype, lambda i: gathered(dims, counts, i[-2:], lambda w, tap: x[(*i[:-2], *tap, *w)])
    )
