"""Kernels: parallel outer axes, and stages that run in order for each outer index."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.expr import Buffer, Check, Expr, Failure, Load
from torch_backend._symbolic.index import Axis, Ix, Size
from torch_backend._symbolic.node import Node, find


@dataclass(frozen=True, eq=False)
class Store(Node):
    """`buffer[index] = value`, or with `combine`, that op over all the stage's iterations.

    In a local buffer, a combining store's index is 0 for a reduction, which starts from the op's identity; for a
    scan it is the stage's one axis, and each element gets the result so far. In a tensor it is a scatter that
    `accumulates` onto what is there.
    """

    buffer: Buffer
    index: Ix
    value: Expr
    combine: str | None

    @property
    def place(self) -> Load:
        return Load(self.buffer, self.index)

    @property
    def accumulates(self) -> bool:
        return self.combine is not None and self.buffer.length is None


@dataclass(frozen=True, eq=False)
class Stage(Node):
    """Stores for each index of `inner`, with all values computed before any is stored."""

    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @property
    def scans(self) -> bool:
        return any(store.combine and store.index != 0 and not store.accumulates for store in self.stores)

    def rebuilt(self, children: Sequence[Any]) -> Stage:
        """Axes that were replaced by other indices stay listed, for the caller to correct."""
        count = len(self.inner)
        inner = (new if isinstance(new, Axis) else old for old, new in zip(self.inner, children, strict=False))
        return Stage(tuple(inner), tuple(children[count:]))


@dataclass(frozen=True, eq=False)
class Kernel(Node):
    """A pointwise kernel has one stage with no inner axes; a softmax has three over one row.

    A buffer that is both read and written is read only where the same iteration writes.
    """

    outer: tuple[Axis, ...]
    stages: tuple[Stage, ...]

    def rebuilt(self, children: Sequence[Any]) -> Kernel:
        count = len(self.outer)
        outer = (new if isinstance(new, Axis) else old for old, new in zip(self.outer, children, strict=False))
        return Kernel(tuple(outer), tuple(children[count:]))

    @property
    def stores(self) -> tuple[Store, ...]:
        return tuple(store for stage in self.stages for store in stage.stores)

    @functools.cached_property
    def loads(self) -> list[Load]:
        return find(Load, self)

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        """The buffers that the caller passes, in the order of the arguments."""
        return [buffer for buffer in find(Buffer, self) if buffer.length is None]

    @functools.cached_property
    def sizes(self) -> list[Size]:
        """The integers that the caller passes after the buffers."""
        return find(Size, self)

    @functools.cached_property
    def failures(self) -> list[Failure]:
        """What each status stands for, from status 1."""
        return list(dict.fromkeys(check.failure for check in find(Check, self)))


def pointwise_kernel(axes: Sequence[Axis], stores: Sequence[Store]) -> Kernel:
    return Kernel(tuple(axes), (Stage((), tuple(stores)),))
