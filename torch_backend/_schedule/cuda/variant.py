"""What CUDA's passes hand on to each other, and what they assume about a launch."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.expr import Buffer
from torch_backend._ir.schedule import Variant
from torch_backend._symbolic.index import Extent, divide_exactly, hint
from torch_backend._symbolic.ranges import nonnegative


@dataclass(frozen=True)
class Team:
    """`size` threads of a block, `step` apart, that share a row."""

    step: int
    size: int


@dataclass(frozen=True)
class CudaVariant(Variant):
    """One `__global__` function. Its `nest` is the whole grid's work, and its `code` is one thread's."""

    speculative: bool = True  # Whether it may assume aligned pointers, and sizes like those seen in tracing.
    aligned: tuple[tuple[Buffer, int], ...] = ()  # Each pointer must be a multiple of so many bytes.
    scratch: tuple[tuple[Buffer, Extent], ...] = ()  # Global memory that the launcher provides, in elements.
    team: Team = Team(1, 1)  # Runs each thread loop that lies inside another.
    grid: tuple[Extent, ...] = ()
    threads: int = 1
    least_blocks: int = 0  # That ptxas must fit on a multiprocessor. With 0, it aims at full occupancy.
    positions: tuple[Extent, ...] = ()  # The greatest indices that threads form, past the ends of their loops.
    index_bits: int = 64

    @property
    def is_general(self) -> bool:
        return not (self.sizes or self.requires or self.aligned)


class Assumptions:
    """Collects what a pass relies on, for the launcher to check."""

    def __init__(self, base: CudaVariant) -> None:
        self.base, self.kernel, self.speculative = base, base.kernel, base.speculative
        self.requires, self.aligned = dict.fromkeys(base.requires), dict(base.aligned)

    def variant(self, **changes: Any) -> CudaVariant:
        aligned = tuple(self.aligned.items())
        return dataclasses.replace(self.base, requires=tuple(self.requires), aligned=aligned, **changes)

    def require(self, *conditions: Extent) -> None:
        """Run only where each is at least 0."""
        self.requires |= dict.fromkeys(condition for condition in conditions if not nonnegative(condition))

    def divides(self, n: int, *extents: Extent) -> bool:
        """Whether all are multiples of `n`, or may be assumed to be."""
        return all(hint(x) % n == 0 if self.speculative else divide_exactly(x, n) is not None for x in extents)

    def assume_divides(self, n: int, *extents: Extent) -> bool:
        if divides := self.divides(n, *extents):
            self.require(*(-(extent % n) for extent in extents))
        return divides
