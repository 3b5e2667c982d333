"""One element of a random mask, which dropout's rule and attention share."""

import torch

from torch_backend._ir.expr import Expr, iota, where
from torch_backend._ir.view import Indices, View
from torch_backend._ops.random import is_drawn, random_word
from torch_backend._symbolic.index import product
from torch_backend._symbolic.layout import Shape, flatten


def drawn_at(seed: View, shape: Shape, index: Indices, probability: float, in_pairs: bool) -> Expr:
    count = product(shape)
    position = iota(flatten(index, shape), torch.int32 if isinstance(count, int) and count <= 2**31 else torch.int64)
    return is_drawn(random_word((seed[(0,)], seed[(1,)]), position, in_pairs, where), probability)
