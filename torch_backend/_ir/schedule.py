"""A kernel's schedule: one nest or several, of which each launch runs the first that applies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import sympy

from torch_backend._ir.kernel import Kernel
from torch_backend._ir.loops import Statement, block, rebound
from torch_backend._symbolic.index import Extent, Size, hint

THREADS = Size(sympy.Symbol("threads", integer=True), 1, 1 << 20)  # How many the pool has at a launch.


@dataclass(frozen=True)
class Variant:
    """What a target's passes hand on to each other. Each target adds what its launches need.

    It applies when the sizes have the values in `sizes`, and each of `requires` is at least 0. `numbers` are the
    tactic's choices. `code` is `nest` after instruction selection.
    """

    kernel: Kernel
    sizes: Mapping[Size, int] = field(default_factory=dict)
    requires: tuple[Extent, ...] = ()
    tactic: str = ""
    reason: str = ""
    numbers: object = None
    nest: Statement = block()
    code: Statement = block()


V = TypeVar("V", bound=Variant)


@dataclass(frozen=True)
class Schedule(Generic[V]):
    """The last variant applies to every launch."""

    kernel: Kernel
    variants: tuple[V, ...]

    def __post_init__(self) -> None:
        """Equal nodes are one object, so two tactics that choose the same name would silently share a variable."""
        for variant in self.variants:
            shared = [*rebound(variant.nest)]
            assert not shared, f"the {variant.tactic} tactic has two variables named {shared[0]}"

    @property
    def traced(self) -> V:
        """The variant that runs for the sizes seen in tracing."""
        return next((v for v in self.variants if all(hint(c) >= 0 for c in v.requires)), self.variants[-1])

    @property
    def tactic(self) -> str:
        return self.traced.tactic

    @property
    def reason(self) -> str:
        return self.traced.reason
