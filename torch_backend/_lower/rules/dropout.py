"""Dropout's mask, from a seed and each element's position."""

from torch_backend._ir.expr import Expr, Operand
from torch_backend._ir.view import View, computed
from torch_backend._lower.formulas.draws import drawn_at
from torch_backend._lower.formulas.elementwise import pointwise
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend._ops.random import random_mask
from torch_backend._symbolic.layout import Shape


@lowers(random_mask)
def mask(out: Spec, seed: View, size: Shape, probability: float) -> View:
    return computed(out.shape, out.dtype, lambda i: drawn_at(seed, out.shape, i, probability, out.device.type != "cpu"))


@pointwise(aten.native_dropout_backward.default, floats=True)
def dropout_backward(grad: Expr, kept: Expr, scale: Operand) -> Expr:
    return grad * kept * scale
