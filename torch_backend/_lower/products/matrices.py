"""Matrix products, batched or not."""

from typing import Any

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Expr, apply
from torch_backend._ir.products import nibble
from torch_backend._ir.tiles import fastest_tile
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.library.site import Site
from torch_backend._lower.nodes import unexpanded
from torch_backend._lower.products.attend import chained, written_out
from torch_backend._lower.products.choice import CHOICE, cpu_of, is_worth_packing, require_faster
from torch_backend._lower.products.frozen_codes import widened_from_panels
from torch_backend._lower.products.packing import in_panels, panel_width, permuted
from torch_backend._lower.products.quantized import quantized_product
from torch_backend._lower.products.sums import finished, summed
from torch_backend._ops.narrow import NIBBLE_ZERO
from torch_backend._symbolic.index import hint, product
from torch_backend._symbolic.layout import unflatten
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected

_INT4_BLOCKS = {"AVX512": 64, "AVX2": 32}  # Outputs that torch packs together, by the kernels that it runs.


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


def with_int4_weights(site: Site, x: View, packed: View, group: int, scales: View) -> View:
    """Torch packs a block of outputs for each input: its first half in the low nibbles, and the rest in the high."""
    target, (rows, depth), outputs = cpu_of(site, x.dtype), x.shape, packed.shape[0]
    block = _INT4_BLOCKS.get(torch.backends.cpu.get_cpu_capability())
    if block is None or not isinstance(outputs, int) or not isinstance(depth, int) or outputs % block:
        raise Rejected("torch packs these weights in a layout that kernels do not read")
    has_few_rows = x.dtype == torch.bfloat16 and hint(rows) < CHOICE.least_int4_rows
    if has_few_rows and target.has_libraries and chosen("estimate", True, [False]):
        raise Rejected("the library should be faster for so few rows")
    half = block // 2

    def factors(i: Indices, k: Indices) -> tuple[Expr, Expr]:
        (row, output), (term,) = i, k
        byte = packed[unflatten((output // block * depth + term) * half + output % half, packed.shape)]
        code = nibble(byte, output % block // half) - NIBBLE_ZERO
        scale, zero = (scales[term // group, output, n].to(torch.float32) for n in range(2))
        return x[row, term], apply("fma", code.to(torch.float32), scale, zero)

    return finished(summed((rows, outputs), [depth], factors), x.dtype)


def _sums(site: Site, a: View, b: View) -> View:
    target, (*batch, rows, depth), columns = cpu_of(site, a.dtype), a.shape, b.shape[-1]
    shape, node = (*batch, rows, columns), unexpanded(site.node.args[-1])  # type: ignore[arg-type]
    if not batch and (quantized := quantized_product(site, a, permuted(b, (1, 0)), shape)):
        return quantized
    require_faster(target, a.dtype, hint(rows), hint(columns), hint(depth), hint(product(batch)))
    if (batch or rows != 1) and columns != 1 and (attention := written_out(site, a, b) or chained(site, a, b)):
        return attention
    if _may_round(a.dtype, target) and hint(rows) >= CHOICE.least_packed_rows:
        a, b = (computed(x.shape, torch.bfloat16, x.__getitem__) for x in (a, b))
    width = panel_width(columns, target)
    if width and node.meta["val"].dim() == 2 and is_worth_packing(site, node, product(batch) * rows):
        matrix = b.reindexed(b.shape[-2:], lambda i: (*[0] * len(batch), *i))
        if site.freezer.holds(node):
            b = permuted(in_panels(site, matrix, (1, 0), width, node), (1, 0)).broadcast(b.shape)
        elif site.freezer.leaves_narrow(node):
            b = permuted(widened_from_panels(site, permuted(matrix, (1, 0)), width), (1, 0)).broadcast(b.shape)
    return summed(shape, [depth], lambda i, k: (a[(*i[:-1], *k)], b[(*i[:-2], *k, i[-1])]))


def _may_round(dtype: torch.dtype, target: CpuTarget) -> bool:
    """Whether `set_float32_matmul_precision("medium")` allows bfloat16 factors, and those are faster."""
    is_allowed = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    return dtype == torch.float32 and is_allowed and fastest_tile(torch.bfloat16, torch.bfloat16, target).speed > 1
