"""A tensor's bytes as another type, with the lowest byte first."""

import functools
import operator

import torch

from torch_backend._ir.expr import Expr, bitcast, iota
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend.errors import Rejected

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


@lowers(aten.view_copy.dtype, aten.view.dtype)
def reinterpreted(out: Spec, x: View, dtype: torch.dtype) -> View:
    if {x.dtype, dtype} & {torch.bool, torch.float16, torch.bfloat16}:
        raise Rejected("kernels do not keep every bit of a boolean or of a NaN in a half type")
    old, new = x.dtype.itemsize, dtype.itemsize
    word = torch.int64 if 8 in (old, new) else torch.int32

    def bits(i: Indices) -> Expr:
        return (bitcast(x[i], _INTEGERS[x.dtype]) if x.dtype in _INTEGERS else x[i]).to(word)

    def at(i: Indices) -> Expr:
        if old == new:
            value = bits(i)
        elif old > new:
            value = bits((*i[:-1], i[-1] // (old // new))) >> iota(i[-1] % (old // new) * 8 * new, word)
        else:
            pieces = (bits((*i[:-1], i[-1] * (new // old) + n)) & (256**old - 1) for n in range(new // old))
            value = functools.reduce(operator.or_, (piece << 8 * old * n for n, piece in enumerate(pieces)))
        return bitcast(value.to(_INTEGERS[dtype]), dtype) if dtype in _INTEGERS else value

    return computed(out.shape, dtype, at)
