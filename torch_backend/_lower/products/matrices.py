"""Matrix products, batched or not."""

from typing import Any

import torch

from torch_backend._ir.expr import Expr
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.attend import written_out
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.packing import in_panels, panel_width, permuted
from torch_backend._lower.products.sums import finished, summed
from torch_backend._symbolic.index import hint, product

_STREAMED_MATRIX = 1 << 14  # Elements from which a one-row product is bound by memory and not by the call.


def multiplied(site: Site, a: View, b: View) -> View:
    return finished(_sums(site, a, b), a.dtype)


def added(site: Site, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> View:
    return finished(_sums(site, a, b), a.dtype, bias, beta, alpha)


def with_int8_weights(site: Site, x: View, weight: View, scales: View) -> View:
    cpu_of(site, x.dtype)
    sums = summed((x.shape[0], weight.shape[0]), x.shape[1:], lambda i, k: (x[i[0], k[0]], weight[i[1], k[0]]))
    return computed(sums.shape, x.dtype, lambda i: sums[i] * scales[i[1:]])


def _sums(site: Site, a: View, b: View) -> View:
    target, (*batch, rows, depth), columns = cpu_of(site, a.dtype), a.shape, b.shape[-1]
    shape, node = (*batch, rows, columns), site.node.args[-1]
    if (
        not batch
        and rows == 1
        and hint(b.numel) >= _STREAMED_MATRIX
        and site.builder.as_strided(b)
        or rows == columns == 1
    ):
        return _one_row(a, b)
    require_faster(target, a.dtype, hint(rows), hint(columns), hint(depth), hint(product(batch)))
    if attention := written_out(site, a, b):
        return attention
    width = panel_width(columns, target)
    if not batch and width and site.freezer.holds(node) and hint(rows) >= CHOICE.least_packed_rows:
        b = permuted(in_panels(site, b, (1, 0), width, node), (1, 0))  # type: ignore[arg-type]
    return summed(shape, [depth], lambda i, k: (a[(*i[:-1], *k)], b[(*i[:-2], *k, i[-1])]))


def _one_row(a: View, b: View) -> View:
    """It reads each weight once, so it is a reduction like any other, and fuses with the norms around it."""

    def dot(i: Indices) -> Expr:
        return reduction("add", a.shape[-1:], lambda k: a[(*i[:-1], *k)].to(torch.float32) * b[(*i[:-2], *k, i[-1])])

    return computed((*a.shape[:-1], b.shape[-1]), torch.float32, dot)
