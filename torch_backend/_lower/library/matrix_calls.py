"""The forms of a matrix product."""

from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.graph import Operand
from torch_backend._ir.view import View
from torch_backend._lower.builder import base_of
from torch_backend._lower.library.site import Site, plus
from torch_backend._ops.helper_calls import pack_matrix
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.layout import Shape, dense_strides
from torch_backend._target import blas_uses_full_width

_ONEDNN_WORK = 1 << 22  # Multiplications that repay the 25 microseconds which a oneDNN call takes to start.


def matrix_product(site: Site, *operands: View) -> Any:
    *biases, a, b = operands
    bias = biases[0] if biases else None
    rows, (inner, columns) = a.shape[0], b.shape
    on_cpu, single = site.device.type == "cpu", a.dtype == torch.float32
    if site.has_onednn and single and hint(rows * inner * columns) >= _ONEDNN_WORK:
        frozen = site.freezer.holds(site.node.args[-1])
        if frozen or not blas_uses_full_width():
            return _onednn(site, a, b, bias, frozen)
    matrices = _matrix(site, a), _matrix(site, b)
    if bias is None or (on_cpu and a.dtype == wide(a.dtype) and site.feeds_a_kernel):  # addmm first copies its bias.
        result = site.call(torch.mm, *matrices, into=True)
        return result if bias is None else plus(result, bias)
    return site.call(torch.addmm, site.builder.as_traced(bias), *matrices, into=True)


def batched_product(site: Site, a: View, b: View) -> Any:
    return site.call(torch.bmm, _matrix(site, a), _matrix(site, b), into=True)


def _onednn(site: Site, a: View, b: View, bias: View | None, frozen: bool) -> View:
    builder, mkldnn = site.builder, torch.ops.mkldnn
    weight: Any
    if frozen:
        weight = site.freezer.once(pack_matrix, (site.node.args[-1], hint(a.shape[0])), {})
    else:
        matrix = _matrix(site, b, dense=True)
        weight = matrix.memory.seen_as(b.shape[::-1], matrix.strides[::-1], matrix.offset)
    inside = bias is not None and bias.shape == b.shape[1:]
    vector = builder.with_strides(bias, (1,)) if bias and inside else None
    result = site.call(
        mkldnn._linear_pointwise.default,
        builder.with_strides(a, dense_strides(a.shape)),
        weight,
        vector,
        "none",
        [],
        "",
    )
    return result if bias is None or inside else plus(result, bias)


def _matrix(site: Site, x: View, dense: bool = False) -> Operand:
    """The operand in a layout that the library takes as it is, rather than copying it first."""
    builder = site.builder

    def suits(strides: Shape) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], strides[-2:]
        pairs = ((across, down, columns, rows), (down, across, rows, columns))
        return any(
            (unit == 1 or length == 1) and (count == 1 or step == length or (not dense and hint(step) >= hint(length)))
            for unit, step, length, count in pairs
        )

    found = builder.as_strided(x)
    if found and suits(found.strides):
        return found
    if base_of(x) not in builder.memory_of and suits(builder.sizes.shape(builder.examples[x].stride())):
        return builder.as_traced(x)
    return builder.with_strides(x, dense_strides(x.shape))
