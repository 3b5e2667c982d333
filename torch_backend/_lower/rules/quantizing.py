"""Quantizing the rows of an activation: rotate, find the largest value, scale and round."""

import torch

from torch_backend._ir.expr import Expr, Rotated, apply, bitcast, cases, const
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.table import Spec, lowers
from torch_backend._ops.narrow import LARGEST_CODE, LEAST_TOP, UNSIGNED_ZERO, quantize_rows, rotation_of
from torch_backend._symbolic.index import Axis

_ROUNDER = 1.5 * 2**23  # Adding it rounds a small float32 to a whole number, and leaves that in the low bits.


@lowers(quantize_rows)
def quantized_rows(outs: tuple[Spec, Spec], x: View, groups: int, depth: int, dtype: torch.dtype) -> tuple[View, View]:
    inputs, term = x.shape[-1] // groups, Axis("term", 0, depth)

    def rotated_at(i: Indices) -> Expr:
        value = cases(inputs - 1 - term, x[(*i[:-2], i[-2] * inputs + term)].to(torch.float32), const(0, torch.float32))
        return Rotated(str(rotation_of(depth)), (term,), value, i[-1], depth)

    def magnitude(i: Indices) -> Expr:
        """As an integer, which orders as the float does, and puts NaN above infinity."""
        return bitcast(abs(rotated[i]), torch.int32)

    def scale_at(i: Indices) -> Expr:
        largest = bitcast(reduction("max", [depth], lambda k: magnitude((*i, *k))), torch.float32)
        top = apply("max", largest, LEAST_TOP)
        return top * (1 / LARGEST_CODE) + (top - top)

    def code_at(i: Indices) -> Expr:
        zero = UNSIGNED_ZERO if dtype == torch.uint8 else 0
        return bitcast(rotated[i] * (1 / scales[i[:-1]]) + (_ROUNDER + zero), torch.int32)

    rotated, scales = (
        computed(outs[0].shape, torch.float32, rotated_at),
        computed(outs[1].shape, torch.float32, scale_at),
    )
    return computed(outs[0].shape, dtype, code_at), scales
