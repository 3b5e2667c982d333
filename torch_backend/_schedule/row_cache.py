"""Keep a row of costly values that a later stage needs again.

for r: s[0] += exp(x[r]);  for r: out[r] = exp(x[r]) / s[0]
    =>  for r: { s[0] += exp(x[r]); row[r] = exp(x[r]) };  for r: out[r] = row[r] / s[0]
"""

from typing import Any

from torch_backend._ir.expr import Expr, Load
from torch_backend._ir.kernel import Kernel, Stage, Store
from torch_backend._ir.loops import block, loop_over
from torch_backend._schedule.accesses import cost, pace, unconditional
from torch_backend._schedule.primitives.stage import local_copy
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import find, rewrite

_WORTH = 3  # Instructions that storing and loading a value are taken to cost.


def with_row_caches(kernel: Kernel, capacity: int) -> Kernel:
    """`capacity` is the bytes that one cached row may have."""
    stages = list(kernel.stages)
    for first in range(len(stages) - 1):
        stages[first:] = _share(stages[first], stages[first + 1 :], f"row{first}", capacity)
    return Kernel(kernel.outer, tuple(stages))


def _share(stage: Stage, later: list[Stage], name: str, capacity: int) -> list[Stage]:
    inner, loops = set(stage.inner), [loop_over(axis, block()) for axis in stage.inner]
    available = set(unconditional(stage.stores))
    kept: dict[Expr, Store] = {}

    def cached(node: Any) -> Load | None:
        if node not in available or not isinstance(node, Expr) or not node.axes >= inner:
            return None
        if points(stage.inner) * node.dtype.itemsize > capacity or not _is_costly(node, stage):
            return None
        return kept.setdefault(node, local_copy(node, f"{name}_{len(kept)}", [], loops)).place

    later = [rewrite(other, cached) if inner and set(other.inner) == inner else other for other in later]
    return [Stage(stage.inner, (*stage.stores, *kept.values())), *later]


def _is_costly(value: Expr, stage: Stage) -> bool:
    loads = [load for load in find(Load, value) if pace(load.index, stage.inner[-1])]
    varying = [node for node in find(Expr, value) if not node.axes.isdisjoint(stage.inner)]
    invariant = [
        child for node in varying for child in node.children if isinstance(child, Expr) and child not in varying
    ]
    return cost(value) - cost(*invariant) + len(loads) >= _WORTH
