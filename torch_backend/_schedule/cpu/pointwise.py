"""Choose the one tactic for an assignment in perfectly nested loops: the first that claims it."""

from torch_backend._ir.loops import Statement
from torch_backend._schedule.cpu.contiguous import contiguous
from torch_backend._schedule.cpu.interleave import interleave
from torch_backend._schedule.cpu.long_rows import long_rows
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.scatter import scatter
from torch_backend._schedule.cpu.transpose import transpose
from torch_backend._target import CpuTarget

_TACTICS = (scatter, long_rows, interleave, transpose, contiguous)


def pointwise(nest: Statement, target: CpuTarget, threaded: bool) -> Plan:
    """If `threaded`, the plan's outer loops must offer threads enough to share."""
    return next(plan for tactic in _TACTICS if (plan := tactic(nest, target, threaded)))
