"""Greedy fusion: decide, for each view, whether its readers compute it or load it.

Views are visited from the last to the first, so by a view's turn every index at which some kernel
reads it is known. It is inlined unless that repeats more work than memory would cost. A view that must
be stored becomes one more output of its first reader or of a sibling, or else starts a kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_backend._graph.costs import Summary, as_stored, cheaper_in_memory, scatters_rows, summarize
from torch_backend._graph.epilogues import find_epilogues
from torch_backend._graph.group import FusionGroup, is_rotated
from torch_backend._graph.in_place import in_place
from torch_backend._graph.product_rules import Place, attention_of, is_worth_expanding
from torch_backend._graph.regions import indices_read
from torch_backend._graph.thresholds import FUSION, fusion_tuning
from torch_backend._ir.expr import Buffer
from torch_backend._ir.graph import EagerCall, FusedGraph, FusedKernel, Graph, Memory, Opaque, buffers_in, leaves
from torch_backend._ir.view import Assembled, Computed, Multiplied, Read, View
from torch_backend._symbolic.index import Axis, Lookup, hint
from torch_backend._symbolic.layout import dense_strides, only_axes, stride_order
from torch_backend._symbolic.node import axes_of, find
from torch_backend._target import LINE_BYTES, Target


def fuse(graph: Graph, target_of: Callable[[torch.device], Target]) -> FusedGraph:
    fusion = _Fusion(graph, target_of)
    steps = _needed(fusion.steps(), graph)
    memory = {each.buffer: each for each in (*fusion.memory_of.values(), *graph.memory_of.values())}
    return in_place(FusedGraph(graph.signature, steps, memory, graph.outputs), graph.write_backs)


def _needed(steps: list[FusedKernel | EagerCall], graph: Graph) -> list[FusedKernel | EagerCall]:
    """Without the pure calls that nothing turned out to use."""
    read = [leaf for step in steps if isinstance(step, EagerCall) for leaf in step.inputs] + leaves(graph.outputs)
    used = {leaf.name for leaf in read if isinstance(leaf, Opaque)} | {buffer.name for buffer in buffers_in(read)}
    used |= {buffer.name for step in steps if isinstance(step, FusedKernel) for buffer in step.kernel.buffers}

    def is_used(call: EagerCall) -> bool:
        return not used.isdisjoint([call.name, *(memory.buffer.name for _, memory in call.results)])

    return [step for step in steps if isinstance(step, FusedKernel) or not step.pure or is_used(step)]


def _reads(view: View) -> list[Read]:
    if isinstance(view, Assembled):
        parts = [(part.source[part.source.own_indices], *part.place(part.source.own_indices)) for part in view.parts]
        return find(Read, *(node for part in parts for node in part))
    return find(Read, view.element) if isinstance(view, Computed) else []


def _share_a_factor(products: Sequence[Multiplied], group: FusionGroup) -> bool:
    """As those of queries, keys and values do. It is then staged once."""
    dots: list[Any] = [view.element for view in (*products, *group.finishes)]
    if not (products and group.finishes) or len(group.stored) + len(products) > FUSION.most_products:
        return False
    return all(dot.is_plain and dot.left is dots[0].left for dot in dots)


def _gathers_freely(view: View) -> bool:
    """Whether it reads at indices that come from a matrix in memory."""
    lookups = find(Lookup, view.element) if isinstance(view, Computed) else []
    return any(lookup.value.reads and len(lookup.axes) > 1 for lookup in lookups)


class _Fusion:
    def __init__(self, graph: Graph, target_of: Callable[[torch.device], Target]) -> None:
        self.graph = graph
        self.target_of = target_of
        self.memory_of = dict(graph.memory_of)
        self.order: list[View | EagerCall] = []
        self.summaries: dict[View, Summary] = {}
        self.readers: dict[View, list[FusionGroup]] = {}
        self.read_before: set[View] = set()
        self.groups: list[FusionGroup] = []
        self.first_call: dict[Buffer, int] = {}
        self.reads: dict[View, list[Read]] = {}
        for item in graph.items:
            if isinstance(item, View):
                self._add_in_order(item)
            else:
                for buffer in buffers_in(item.inputs):
                    self.first_call.setdefault(buffer, len(self.order))
                self.order.append(item)
        epilogues = find_epilogues(self.reads, self.memory_of, graph.write_backs)
        self.ends = {chain[-1] for chain in epilogues.values()}
        self.finishes: dict[View, list[Multiplied]] = {}
        for product, chain in epilogues.items():
            for view in chain:
                self.finishes.setdefault(view, []).append(product)

    def _add_in_order(self, view: View) -> None:
        """Put `view` in the order, after the views inside its rule."""
        if view in self.summaries:
            return
        reads = _reads(view)
        for read in reads:
            self._add_in_order(read.view)
        summary = summarize(view, reads, self.memory_of.get(view), self.summaries)
        self.summaries[view] = as_stored(view, summary) if view in self.memory_of else summary
        self.order.append(view)
        self.reads[view] = reads
        if view in self.memory_of and isinstance(view, Computed) and isinstance(view.element, Read):
            self._store_source_instead(view, view.element)
        self.read_before.update(read.view for read in reads)

    def _store_source_instead(self, view: View, read: Read) -> None:
        """Where a result only reshapes a reduction's, as a norm's mean does, store the latter in its buffer."""
        source, summary, memory = read.view, self.summaries[read.view], self.memory_of[view]
        is_statistic = summary.reduces or summary.after_reduction
        if source in self.memory_of or source not in self.read_before or not is_statistic:
            return
        indices = [index for index in read.indices if index != 0]
        if (
            indices == list(only_axes(view.own_indices))
            and source.numel == view.numel
            and view not in self.graph.write_backs
        ):
            strides = dict(zip(view.own_indices, memory.strides, strict=True))
            self.memory_of[source] = replace(
                self.memory_of.pop(view), shape=source.shape, strides=tuple(strides.get(i, 1) for i in read.indices)
            )
            self.summaries[source] = replace(summary, strides=self.memory_of[source].strides)

    def steps(self) -> list[FusedKernel | EagerCall]:
        for position, item in reversed(list(enumerate(self.order))):
            if isinstance(item, Computed | Assembled) and (item in self.readers or item in self.memory_of):
                self._place(item, position)
        calls = [(n, item) for n, item in enumerate(self.order) if isinstance(item, EagerCall)]
        # What is kept of frozen weights needs only inputs. Fetched first, it interrupts no run of launches.
        placed: list[tuple[int, Any]] = [(-1 if isinstance(call.target, FusedGraph) else n, call) for n, call in calls]
        for group in self.groups:
            placed.append((group.position, group.launch(self.memory_of.__getitem__, self.target_of(group.device))))
        return [step for _, step in sorted(placed, key=lambda pair: pair[0])]

    def _place(self, view: View, position: int) -> None:
        readers = sorted(self.readers.get(view, ()), key=lambda group: group.position)
        if 0 in view.shape:  # Nothing reads or writes an element of it.
            self._assign_buffer(view, readers)
        elif isinstance(view, Assembled):
            self._assemble(view, position, self._assign_buffer(view, readers))
        else:
            memory = self.memory_of.get(view)
            deadline = self.first_call.get(memory.buffer, len(self.order)) if memory else len(self.order)
            side_output = self._side_output(view, readers[0]) if readers and readers[0].position < deadline else None
            if memory is None and self._is_better_in_rows(view, readers):
                self.summaries[view] = replace(self.summaries[view], strides=dense_strides(view.shape))
                self._store_in_kernel(view, position, readers[0].position, readers)
            elif memory is None and self._should_inline(view, readers, side_output is not None):
                for group in readers:
                    self._inline(view, group)
            elif side_output is not None:
                readers[0].write(view, self._assign_buffer(view, readers), side_output.indices, side_output)
                self._inline(view, readers[0])
            else:
                self._store_in_kernel(view, position, min([deadline, *(group.position for group in readers)]), readers)

    def _assign_buffer(self, view: View, readers: list[FusionGroup]) -> Memory:
        if view not in self.memory_of:
            buffer = Buffer(f"shared{len(self.memory_of)}", view.dtype, None)
            self.memory_of[view] = Memory(buffer, view.shape, self.summaries[view].strides, readers[0].device)
        return self.memory_of[view]

    def _fits(self, view: View, group: FusionGroup) -> bool:
        uses, summary = group.uses[view], self.summaries[view]
        copies = 1 if is_rotated(view) else len(uses)
        repeated = (copies - 1) * summary.ops
        if group.size > FUSION.most_nodes or len(uses) > FUSION.most_uses or repeated > FUSION.most_repeated_ops:
            return False
        if any(use.depth > FUSION.most_depth or read.depth > FUSION.most_index_depth for read, use in uses.items()):
            return False
        if any(use.gathers > FUSION.most_gathers for use in uses.values()):
            return False
        if isinstance(view, Multiplied):
            return group.can_multiply(view)
        if not summary.reduces:
            return True
        return copies == 1 and all(not use.guarded and group.can_reduce(read) for read, use in uses.items())

    def _is_better_in_rows(self, view: View, readers: list[FusionGroup]) -> bool:
        """As a table that is a transposed copy is, unless few of its rows are read."""
        summary, tuning = self.summaries[view], fusion_tuning(self.target_of(readers[0].device))
        scattering = [
            group
            for group in readers
            if group.axes and any(scatters_rows(view, read, summary, group.axes[-1]) for read in group.uses[view])
        ]
        if not scattering or isinstance(view, Multiplied) or view in self.finishes:
            return False
        fetched = sum(group.evaluations(view, tuning) for group in scattering) * LINE_BYTES
        return fetched * tuning.byte > 2 * hint(view.numel) * view.dtype.itemsize * tuning.byte + tuning.launch

    def _should_inline(self, view: View, readers: list[FusionGroup], is_side_output: bool) -> bool:
        summary = self.summaries[view]
        if not all(self._fits(view, group) for group in readers):
            return False
        if summary.chain > FUSION.long_chain and len(readers) > FUSION.most_chain_copies:
            return False  # Else a loop that reads its state at each step would repeat all earlier steps each time.
        if view in self.ends and Place.PIXEL in readers[0].places(view):
            if not all(is_worth_expanding(x, self.target_of(readers[0].device)) for x in self.finishes[view]):
                return False
        if summary.reduces or isinstance(view, Multiplied):
            return len(readers) == 1
        if view in self.ends:
            return len(readers) == 1 and readers[0].could_multiply(view)
        if summary.after_reduction and view not in self.finishes and any(group.products for group in readers):
            return False  # It is best stored by the kernel that reduces its rows.
        if any(Place.SCORE in group.places(view) for group in readers) and _gathers_freely(view):
            return False  # Attention's vectors run along the queries, and so would gather the indices too.
        (read, *others), axes = readers[0].uses[view], set(readers[0].axes)
        if summary.after_reduction and len(readers) == 1 and not others and read.axes <= axes:
            return True  # Storing a row's statistic would take the reduction out of the kernel that reads the row.
        tuning = fusion_tuning(self.target_of(readers[0].device))
        counts = [group.evaluations(view, tuning) for group in readers]
        crossed = bool(summary.taps) and any(group.crosses(view, summary) for group in readers)
        return not cheaper_in_memory(view, summary, counts, crossed, is_side_output, tuning)

    def _side_output(self, view: View, group: FusionGroup) -> Read | None:
        """The read at which `group` could store the view as a further output, as well as use it."""
        if len(self.readers[view]) == 1 and view not in self.memory_of:
            return None
        if attention_of(view):  # In a kernel of its own, others with the same scores can join it.
            return None
        if view in self.ends or (
            group.products
            and (
                group.places(view) != {Place.OUTSIDE}
                or self.summaries[view].after_reduction
                and view not in self.finishes
            )
        ):
            return None
        direct = [(read, use) for read, use in group.uses[view].items() if read.axes <= set(group.axes)]
        if len(direct) != 1 or direct[0][1].guarded or not self._fits(view, group):
            return None
        return direct[0][0] if group.covers(direct[0][0], self.summaries[view]) else None

    def _inline(self, view: View, group: FusionGroup) -> None:
        for read in list(group.uses[view]):
            self._register(group, group.inline(read))

    def _register(self, group: FusionGroup, views: list[View]) -> None:
        for view in views:
            self.readers.setdefault(view, []).append(group)

    def _store_in_kernel(self, view: View, position: int, deadline: int, readers: list[FusionGroup]) -> None:
        is_whole = view in self.memory_of or view in self.finishes
        own = (
            view.own_indices if is_whole else indices_read(view, (read for each in readers for read in each.uses[view]))
        )
        memory, read = self._assign_buffer(view, readers), Read(view, own)
        axes = tuple(axis for dim in stride_order(memory.strides) for axis in axes_of(own[dim]))
        stored = view if own == view.own_indices else View(view.shape, view.dtype)  # A part is nobody's result.
        self.summaries[stored] = self.summaries[view]
        sealed = view in self.graph.write_backs
        group = None if sealed else self._sibling(read, axes, memory.device, deadline)
        if group is None:
            group = FusionGroup(position, axes, memory.device, sealed, finishes=self.finishes.get(view, ()))
            self.groups.append(group)
        group.write(stored, memory, own, read)
        self._inline(view, group)

    def _sibling(self, read: Read, axes: tuple[Axis, ...], device: torch.device, deadline: int) -> FusionGroup | None:
        """A kernel over the same axes and inputs, which runs before anything needs this view."""
        summary, attention = self.summaries[read.view], attention_of(read.view)
        for group in reversed(self.groups[-FUSION.siblings :]):
            is_in_reach = group.position < deadline and set(axes) <= set(group.axes)
            if attention and is_in_reach and group.products and attention.can_ride_with(group.products[0]):
                return group
            if group.sealed or group.position >= deadline or (group.axes, group.device) != (axes, device):
                continue
            if group.finishes or read.view in self.finishes:
                related = _share_a_factor(self.finishes.get(read.view, ()), group)
            else:
                related = any(summary.sources & self.summaries[other].sources for other in group.stored)
            if related and group.size < FUSION.most_nodes // 2 and (not summary.reduces or group.can_reduce(read)):
                return group
        return None

    def _assemble(self, view: Assembled, position: int, memory: Memory) -> None:
        for part in view.parts:
            if 0 not in part.source.shape:
                own = part.source.own_indices
                group = FusionGroup(position, only_axes(own), memory.device, sealed=True)
                self.groups.append(group)
                self._register(group, group.write(view, memory, tuple(part.place(own)), part.source[own], part.combine))
