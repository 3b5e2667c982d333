"""Choose the one tactic for stores over some axes: the first that claims them."""

from collections.abc import Sequence

from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Span
from torch_backend._schedule.cpu.contiguous import contiguous
from torch_backend._schedule.cpu.interleave import interleave
from torch_backend._schedule.cpu.long_rows import long_rows
from torch_backend._schedule.cpu.rows import Plan
from torch_backend._schedule.cpu.transpose import transpose
from torch_backend._target import CpuTarget

_TACTICS = (interleave, transpose, long_rows)


def pointwise(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan:
    """`spans` come outermost first. If `threaded`, the plan's loops must offer threads enough to share."""
    for tactic in _TACTICS:
        plan = tactic(spans, stores, target, threaded)
        if plan is not None:
            return plan
    return contiguous(spans, stores, target, threaded)
