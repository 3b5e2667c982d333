"""Dropout's mask, from a seed and each element's position."""

import torch

from torch_backend._ir.expr import Expr, Operand, iota, where
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.elementwise import pointwise
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend._ops.random import is_drawn, random_mask, random_word
from torch_backend._symbolic.index import product
from torch_backend._symbolic.layout import Shape, flatten


@lowers(random_mask)
def mask(out: Spec, seed: View, size: Shape, probability: float) -> View:
    return computed(out.shape, out.dtype, lambda i: drawn_at(seed, out.shape, i, probability, out.device.type != "cpu"))


def drawn_at(seed: View, shape: Shape, index: Indices, probability: float, in_pairs: bool) -> Expr:
    count = product(shape)
    position = iota(flatten(index, shape), torch.int32 if isinstance(count, int) and count <= 2**31 else torch.int64)
    return is_drawn(random_word((seed[(0,)], seed[(1,)]), position, in_pairs, where), probability)


@pointwise(aten.native_dropout_backward.default, floats=True)
def dropout_backward(grad: Expr, kept: Expr, scale: Operand) -> Expr:
    return grad * kept * scale
