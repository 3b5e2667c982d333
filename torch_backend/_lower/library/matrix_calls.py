"""The forms of a matrix product."""

from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.graph import Operand
from torch_backend._ir.view import View
from torch_backend._lower.builder import base_of
from torch_backend._lower.library.site import Site, plus
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.layout import Shape, dense_strides


def matrix_product(site: Site, *operands: View) -> Any:
    *biases, a, b = operands
    bias = biases[0] if biases else None
    on_cpu = site.device.type == "cpu"
    matrices = _matrix(site, a), _matrix(site, b)
    if bias is None or (on_cpu and a.dtype == wide(a.dtype) and site.feeds_a_kernel):  # addmm first copies its bias.
        result = site.call(torch.mm, *matrices, into=True)
        return result if bias is None else plus(result, bias)
    return site.call(torch.addmm, site.builder.as_traced(bias), *matrices, into=True)


def batched_product(site: Site, a: View, b: View) -> Any:
    return site.call(torch.bmm, _matrix(site, a), _matrix(site, b), into=True)


def _matrix(site: Site, x: View) -> Operand:
    """The operand in a layout that the library takes as it is, rather than copying it first."""
    builder = site.builder

    def suits(strides: Shape) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], strides[-2:]
        pairs = ((across, down, columns, rows), (down, across, rows, columns))
        return any(
            (unit == 1 or length == 1) and (count == 1 or hint(step) >= hint(length))
            for unit, step, length, count in pairs
        )

    found = builder.as_strided(x)
    if found and suits(found.strides):
        return found
    if base_of(x) not in builder.memory_of and suits(builder.sizes.shape(builder.examples[x].stride())):
        return builder.as_traced(x)
    return builder.with_strides(x, dense_strides(x.shape))
