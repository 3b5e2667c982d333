"""A kernel while fusion is still adding to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_backend._graph.costs import Summary, crosses, evaluations
from torch_backend._graph.product_rules import Place, can_expand, can_join, can_score, evaluations_inside, placed_reads
from torch_backend._graph.thresholds import FusionTuning
from torch_backend._ir.expr import Expr, Load, Reduce, Rotated
from torch_backend._ir.graph import FusedKernel, Memory
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.products import Dot
from torch_backend._ir.view import Computed, Indices, Multiplied, Read, View
from torch_backend._schedule.accesses import SHORT, pace, unconditional
from torch_backend._schedule.remove_divisions import split_axes
from torch_backend._schedule.row_passes import row_axes
from torch_backend._symbolic.index import Axis, Lookup, dot, hint, product
from torch_backend._symbolic.layout import is_dense, linear_form, points
from torch_backend._symbolic.node import axes_of, find, rewrite, walk
from torch_backend._symbolic.ranges import nonnegative
from torch_backend._target import Target


@dataclass
class Use:
    guarded: bool  # Only under a case, so that its indices may be out of range elsewhere.
    depth: int
    places: set[Place]
    gathers: int = 0  # Between a store and this read: the views that take their indices from memory.


@dataclass(eq=False)
class FusionGroup:
    """`axes` come outermost first. A `sealed` group takes no further outputs, and no reductions.

    One that `finishes` some products was started for their epilogue, and takes no reductions either.
    """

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
    finishes: Sequence[Multiplied] = ()
    products: list[Dot] = field(default_factory=list)
    expansion: Dot | None = None  # The product in the pixels of a depthwise convolution.

    def write(self, view: View, memory: Memory, place: Indices, value: Expr, combine: str | None = None) -> list[View]:
        """Add an output. Like `inline`, it returns the views that the group now reads for the first time."""
        self.stores.append(Store(memory.buffer, dot(place, memory.strides), value, combine))
        self.stored[view] = memory
        return self._note(self.stores[-1], Use(False, 0, {Place.OUTSIDE}))

    def inline(self, read: Read) -> list[View]:
        self.inlined[read] = value = expansion(read)
        if find(Reduce, value):
            self.row = self._row_of(value)
        use = self.uses[read.view][read]
        if isinstance(value, Dot) and Place.OUTSIDE in use.places:
            self.products.append(value)
        elif isinstance(value, Dot) and Place.PIXEL in use.places:
            self.expansion = value
        assert isinstance(read.view, Computed)
        is_gather = any(lookup.value.reads for lookup in find(Lookup, read.view.element))
        return self._note(value, replace(use, gathers=use.gathers + 1) if is_gather else use)

    def _note(self, root: Any, parent: Use) -> list[View]:
        first, always = [], set() if parent.guarded else set(unconditional([root]))
        for read, place in (found for start in Place if start in parent.places for found in placed_reads(root, start)):
            if read.view not in self.uses:
                first.append(read.view)
            use = self.uses.setdefault(read.view, {}).setdefault(read, Use(True, 0, set()))
            use.places.add(place)
            use.guarded &= read not in always
            use.depth = max(use.depth, parent.depth + root.depth - read.depth)
            use.gathers = max(use.gathers, parent.gathers)
        self.size += sum(1 for _ in walk([root], lambda node: () if isinstance(node, Read) else node.children))
        return first

    def _row_of(self, value: Expr) -> frozenset[Axis]:
        return row_axes(*find(Reduce, split_axes(self.axes, [value])[1][0]))

    def can_reduce(self, read: Read) -> bool:
        """Whether the reduction behind `read` would be done once for each of its results, on the group's one row."""
        assert isinstance(read.view, Computed)
        moves = axes_of(*read.indices[:-1]) if is_rotated(read.view) else read.axes
        if self.sealed or self.finishes or self.products or not moves <= set(self.axes) or _is_looked_up(read):
            return False
        row, own = self._row_of(expansion(read)), row_axes(*find(Reduce, read.view.element))
        return self.row in (None, row) and points(row) <= points(own)

    def could_multiply(self, view: View) -> bool:
        """Whether the group reads `view` where a product could be, and no element of it twice."""
        uses, places = self.uses[view], self.places(view)
        if places == {Place.PIXEL}:
            return len(uses) == 1 and self.expansion is None
        if self.sealed or self.row is not None or any(use.guarded or _is_looked_up(read) for read, use in uses.items()):
            return False
        if places == {Place.SCORE}:
            return len(uses) == 1
        return places == {Place.OUTSIDE} and len(uses) * points(self.axes) <= hint(view.numel)

    def can_multiply(self, view: Multiplied) -> bool:
        reads = list(self.uses[view])
        if not self.could_multiply(view):
            return False
        if self.places(view) == {Place.PIXEL}:
            return can_expand(self.products[0], view, reads[0])
        if self.places(view) == {Place.SCORE}:
            return can_score(self.axes, self.products[0], view, reads[0])
        return can_join(self.axes, self.products, view, reads)

    def places(self, view: View) -> set[Place]:
        return {place for use in self.uses[view].values() for place in use.places}

    def evaluations(self, view: View, tuning: FusionTuning) -> float:
        uses = self.uses[view].items()
        outside = {read: use.guarded for read, use in uses if Place.OUTSIDE in use.places}
        inside = (
            evaluations_inside(read, place, self.products, use.guarded)
            for read, use in uses
            for place in use.places - {Place.OUTSIDE}
        )
        return evaluations(self.axes, points(self.row or ()), outside, tuning) + sum(inside)

    def crosses(self, view: View, summary: Summary) -> bool:
        """Whether it would compute `view` against its inputs' layout. A factor is staged along its last summed axis."""
        if self.places(view) & {Place.FACTOR, Place.PIXEL}:
            orders = [(read, [dot.over[-1]]) for dot in self.products for read in self.uses[view]]
            return any(
                crosses([*read.axes - {*last}, *last], read, summary)
                for read, last in orders
                if hint(last[0].extent) > SHORT
            )
        return self.row is None and any(crosses(self.axes, read, summary) for read in self.uses[view])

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

    def launch(self, memory_of: Callable[[View], Memory], target: Target) -> FusedKernel:
        def resolved(node: Any) -> Expr | None:
            if not isinstance(node, Read):
                return None
            if node in self.inlined:
                return self.inlined[node]
            return Load(memory_of(node.view).buffer, dot(node.indices, memory_of(node.view).strides))

        kernel = rewrite(pointwise_kernel(self.axes, self.stores), resolved, again=True)
        views = dict.fromkeys([*self.stored, *(read.view for read in self.inlined)])
        stored: Mapping[View, Memory] = self.stored
        return FusedKernel(kernel, self.device, target, tuple(views), stored)


def is_rotated(view: View) -> bool:
    """Its last dimension is then a row in a local buffer, which a kernel may read anywhere."""
    return isinstance(view, Computed) and isinstance(view.element, Rotated)


def _is_looked_up(read: Read) -> bool:
    return any(getattr(index, "reads", False) for index in read.indices)


def expansion(read: Read) -> Expr:
    view = read.view
    assert isinstance(view, Computed)
    return view.element if read.indices == view.own_indices else view.at(read.indices)
