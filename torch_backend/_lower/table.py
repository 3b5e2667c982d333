"""The table from ATen ops to rules.

A rule takes the traced result (a `Spec`, or a tuple of them for several results, with None for an
absent one) and then the op's arguments, with tensors as views and symbolic ints as extents. It
returns a view for each result, or raises `Rejected`. `translate.py` gives results eager's strides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_backend._symbolic.layout import Shape
from torch_backend._target import Target

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)
RULES: dict[Any, Rule] = {}
COMPLEX_RULES: dict[Any, Rule] = {}  # For calls with a complex operand or result, each of which is a `Complex`.


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: torch.dtype
    device: torch.device  # Where eager's CPU and CUDA kernels differ, a rule follows this one.
    target: Target
    operand_format: torch.memory_format | None = None  # Of the first operand in eager, which may choose a kernel by it.


def lowers(*ops: Any, table: dict[Any, Rule] = RULES) -> Callable[[R], R]:
    """Register a rule for overloads (`aten.sum.dim_IntList`), or for all of an op's (`aten.add`)."""

    def register(rule: R) -> R:
        table.update(dict.fromkeys(ops, rule))
        return rule

    return register


def rule_for(op: Any, table: dict[Any, Rule] = RULES) -> Rule | None:
    return table.get(op) or table.get(getattr(op, "overloadpacket", None))


def dim_of(dim: int, rank: int) -> int:
    """A dimension counted from the front. Torch lets 0 and -1 name one of a rank-0 tensor."""
    return dim % max(rank, 1)


def with_item(items: Any, position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])
