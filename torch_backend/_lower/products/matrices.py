"""Matrix products, batched or not."""

from typing import Any

import torch

from torch_backend._ir.tiles import fastest_tile
from torch_backend._ir.view import View, computed
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.attend import chained, written_out
from torch_backend._lower.products.choice import CHOICE, cpu_of, require_faster
from torch_backend._lower.products.packing import in_panels, panel_width, permuted
from torch_backend._lower.products.sums import finished, summed
from torch_backend._symbolic.index import hint, product
from torch_backend._target import CpuTarget


def multiplied(site: Site, a: View, b: View) -> View:
    return finished(_sums(site, a, b), a.dtype)


def added(site: Site, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> View:
    return finished(_sums(site, a, b), a.dtype, bias, beta, alpha)


def times_vector(site: Site, a: View, v: View) -> View:
    """`mv`, and for a vector `a`, `dot`."""
    return finished(_vector_sums(site, a, v), a.dtype)


def added_times_vector(site: Site, bias: View, a: View, v: View, beta: Any = 1, alpha: Any = 1) -> View:
    return finished(_vector_sums(site, a, v), a.dtype, bias, beta, alpha)


def _vector_sums(site: Site, a: View, v: View) -> View:
    cpu_of(site, a.dtype)
    return summed(a.shape[:-1], v.shape, lambda i, k: (v[k], a[(*i, *k)]))


def with_int8_weights(site: Site, x: View, weight: View, scales: View) -> View:
    cpu_of(site, x.dtype)
    sums = summed((x.shape[0], weight.shape[0]), x.shape[1:], lambda i, k: (x[i[0], k[0]], weight[i[1], k[0]]))
    return computed(sums.shape, x.dtype, lambda i: sums[i] * scales[i[1:]])


def _sums(site: Site, a: View, b: View) -> View:
    target, (*batch, rows, depth), columns = cpu_of(site, a.dtype), a.shape, b.shape[-1]
    shape, node = (*batch, rows, columns), site.node.args[-1]
    require_faster(target, a.dtype, hint(rows), hint(columns), hint(depth), hint(product(batch)))
    if (batch or rows != 1) and columns != 1 and (attention := written_out(site, a, b) or chained(site, a, b)):
        return attention
    if _may_round(a.dtype, target) and hint(rows) >= CHOICE.least_packed_rows:
        a, b = (computed(x.shape, torch.bfloat16, x.__getitem__) for x in (a, b))
    width = panel_width(columns, target)
    if not batch and width and site.freezer.holds(node) and hint(rows) >= CHOICE.least_packed_rows:
        b = permuted(in_panels(site, b, (1, 0), width, node), (1, 0))  # type: ignore[arg-type]
    return summed(shape, [depth], lambda i, k: (a[(*i[:-1], *k)], b[(*i[:-2], *k, i[-1])]))


def _may_round(dtype: torch.dtype, target: CpuTarget) -> bool:
    """Whether `set_float32_matmul_precision("medium")` allows bfloat16 factors, and those are faster."""
    is_allowed = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    return dtype == torch.float32 and is_allowed and fastest_tile(torch.bfloat16, torch.bfloat16, target).speed > 1
