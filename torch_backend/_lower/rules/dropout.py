"""Dropout's mask, from a seed and each element's position."""

import torch

from torch_backend._ir.expr import Expr, Operand, const, iota
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.elementwise import pointwise
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend._ops.random import is_drawn, random_mask, threefry
from torch_backend._symbolic.index import product
from torch_backend._symbolic.layout import Shape, flatten


@lowers(random_mask)
def mask(out: Spec, seed: View, size: Shape, probability: float) -> View:
    count = product(out.shape)

    def at(i: Indices) -> Expr:
        position = flatten(i, out.shape)
        if isinstance(count, int) and count <= 2**31:
            counter = iota(position, torch.int32), const(0, torch.int32)
        else:
            counter = iota(position).to(torch.int32), (iota(position) >> 32).to(torch.int32)
        return is_drawn(threefry((seed[(0,)], seed[(1,)]), counter)[0], probability)

    return computed(out.shape, out.dtype, at)


@pointwise(aten.native_dropout_backward.default, floats=True)
def dropout_backward(grad: Expr, kept: Expr, scale: Operand) -> Expr:
    return grad * kept * scale
