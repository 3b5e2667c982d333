"""What is known of a float32 value, which spares instructions when it is rounded to a half type."""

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
