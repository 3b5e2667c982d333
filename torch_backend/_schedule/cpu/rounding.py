"""What is known of a float32 value, which spares instructions when it is rounded or divided."""

from collections.abc import Callable, Collection

import torch

from torch_backend._ir.expr import ARITHMETIC, Apply, Cases, Const, Expr, const
from torch_backend._symbolic.node import walk

_EXACT = frozenset("neg abs min max copysign floor ceil trunc round".split())
_PASSING_NANS_ON = ARITHMETIC | {"exp", "tanh", "erf"}  # SLEEF's functions make NaNs of their own.


def is_rounded(x: Expr, dtype: torch.dtype) -> bool:
    """Whether it is always a value of `dtype` already."""

    def fits(leaf: Expr) -> bool:
        if isinstance(leaf, Const):
            return const(leaf.value, dtype).value == leaf.value
        return (source := _before_widening(leaf)) == dtype or source.itemsize == 1

    return _made_of(x, _EXACT, fits)


def has_short_nans(x: Expr) -> bool:
    """Whether the low half of any NaN in it is 0, so that rounding to bfloat16 cannot turn it into a number."""

    def fits(leaf: Expr) -> bool:
        source = _before_widening(leaf)
        return isinstance(leaf, Const) or source == torch.bfloat16 or not source.is_floating_point

    return _made_of(x, _PASSING_NANS_ON, fits)


def is_small_quotient(x: Expr, y: Expr) -> bool:
    """Whether an integer and a constant of 16 bits each are divided, as pixels by 255.

    The quotient is then so far from any tie that a reciprocal of twice the precision rounds the same way.
    """
    if x.dtype != torch.float32 or not isinstance(y, Const) or not 2**-16 < y.value < 2**16:
        return False
    source = _before_widening(x)
    return not source.is_floating_point and source.itemsize <= 2 and y.value.as_integer_ratio()[0] < 2**16


def _made_of(x: Expr, ops: Collection[str], fits: Callable[[Expr], bool]) -> bool:
    """Whether only `ops` and choices lie between `x` and values that fit."""

    def operands(node: Expr) -> tuple[Expr, ...]:
        match node:
            case Cases(_, then, otherwise) | Apply("where", _, (_, then, otherwise)):
                return then, otherwise
        return node.args if isinstance(node, Apply) and node.op in ops else ()

    return all(operands(node) or fits(node) for node in walk([x], operands))


def _before_widening(x: Expr) -> torch.dtype:
    while isinstance(x, Apply) and x.op == "cast" and x.dtype.itemsize >= 4:
        if x.args[0].dtype.is_floating_point and not x.dtype.is_floating_point:
            break
        x = x.args[0]
    return x.dtype
