"""What a CPU tactic returns, and what the CPU's passes add to a variant."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_backend._ir.expr import Buffer
from torch_backend._ir.loops import Statement
from torch_backend._ir.schedule import Variant
from torch_backend._symbolic.index import Axis, Extent


@dataclass(frozen=True)
class Plan:
    """`outer` are the perfectly nested loops, from the outermost, that threads could share."""

    tactic: str
    reason: str
    numbers: object
    nest: Statement
    outer: Sequence[Axis]


@dataclass(frozen=True)
class CpuVariant(Variant):
    """It gets a thread for each `grain` of its `work`: the bytes moved, with arithmetic counted as bytes too.

    Stores to `streamed` bypass the caches. Its `code` needs the `headers` of `csrc/`.
    """

    outer: Sequence[Axis] = ()
    work: Extent = 0
    grain: int = 1
    streamed: frozenset[Buffer] = frozenset()
    headers: tuple[str, ...] = ()
