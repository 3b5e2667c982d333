"""A kernel while fusion is still adding to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_backend._graph.costs import Summary
from torch_backend._ir.expr import Expr, Load, Reduce
from torch_backend._ir.graph import FusedKernel, Memory
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.view import Computed, Indices, Read, View
from torch_backend._schedule.accesses import SHORT, pace, unconditional
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._schedule.row_passes import row_axes
from torch_backend._symbolic.index import Axis, dot, hint, product
from torch_backend._symbolic.layout import is_dense, linear_form, points
from torch_backend._symbolic.node import axes_of, find, rewrite, walk
from torch_backend._symbolic.ranges import nonnegative


@dataclass
class Use:
    guarded: bool  # Only under a case, so that its indices may be out of range elsewhere.
    depth: int


@dataclass(eq=False)
class FusionGroup:
    """`axes` come outermost first. A `sealed` group takes no further outputs, and no reductions."""

    position: int
    axes: tuple[Axis, ...]
    device: torch.device
    sealed: bool
    stores: list[Store] = field(default_factory=list)
    stored: dict[View, Memory] = field(default_factory=dict)
    uses: dict[View, dict[Read, Use]] = field(default_factory=dict)
    inlined: dict[Read, Expr] = field(default_factory=dict)
    row: frozenset[Axis] | None = None
    size: int = 0

    def write(self, view: View, memory: Memory, place: Indices, value: Expr) -> list[View]:
        """Add an output. Like `inline`, it returns the views that the group now reads for the first time."""
        self.stores.append(Store(memory.buffer, dot(place, memory.strides), value, None))
        self.stored[view] = memory
        return self._note(self.stores[-1], Use(False, 0))

    def inline(self, read: Read) -> list[View]:
        self.inlined[read] = value = expansion(read)
        if find(Reduce, value):
            self.row = self._row_of(value)
        return self._note(value, self.uses[read.view][read])

    def _note(self, root: Any, parent: Use) -> list[View]:
        first, always = [], set() if parent.guarded else set(unconditional([root]))
        for read in find(Read, root):
            if read.view not in self.uses:
                first.append(read.view)
            use = self.uses.setdefault(read.view, {}).setdefault(read, Use(True, 0))
            use.guarded &= read not in always
            use.depth = max(use.depth, parent.depth + root.depth - read.depth)
        self.size += sum(1 for _ in walk([root], lambda node: () if isinstance(node, Read) else node.children))
        return first

    def _row_of(self, value: Expr) -> frozenset[Axis]:
        return row_axes(*find(Reduce, split_axes(self.axes, [value])[1][0]))

    def can_reduce(self, read: Read) -> bool:
        """Whether the reduction behind `read` would be done once for each of its results, on the group's one row."""
        assert isinstance(read.view, Computed)
        if self.sealed or not read.axes <= set(self.axes) or any(getattr(i, "reads", False) for i in read.indices):
            return False
        row, own = self._row_of(expansion(read)), row_axes(*find(Reduce, read.view.element))
        return self.row in (None, row) and points(row) <= points(own)

    def covers(self, read: Read, summary: Summary) -> bool:
        """Whether storing at `read`'s indices would fill its view, in step with the group's other outputs."""
        if self.sealed or not read.axes <= set(self.axes):
            return False
        axes, (offset,) = split_axes(self.axes, [dot(read.indices, summary.strides)])
        used = [axis for axis in axes if axis in axes_of(offset)]
        form, extents = linear_form(offset, used), [axis.extent for axis in used]
        if form is None or form[1] != 0 or not is_dense(extents, form[0]) or product(extents) != read.view.numel:
            return False
        if len(used) < len(axes):
            row = self._row_of(expansion(read)) if summary.reduces else self.row
            on_row = set(used) == row or (row is None and summary.after_reduction)
            return on_row and all(nonnegative(axis.extent - 1) for axis in axes)
        return not axes or pace(offset, axes[-1]) == 1 or hint(read.view.numel) <= SHORT * SHORT

    def launch(self, memory_of: Callable[[View], Memory]) -> FusedKernel:
        def resolved(node: Any) -> Expr | None:
            if not isinstance(node, Read):
                return None
            if node in self.inlined:
                return self.inlined[node]
            return Load(memory_of(node.view).buffer, dot(node.indices, memory_of(node.view).strides))

        kernel = rewrite(pointwise_kernel(self.axes, self.stores), resolved, again=True)
        views = dict.fromkeys([*self.stored, *(read.view for read in self.inlined)])
        stored: Mapping[View, Memory] = self.stored
        return FusedKernel(kernel, self.device, tuple(views), stored)


def expansion(read: Read) -> Expr:
    view = read.view
    assert isinstance(view, Computed)
    return view.element if read.indices == view.own_indices else view.at(read.indices)
