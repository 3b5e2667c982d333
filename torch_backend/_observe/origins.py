"""Where each step of a program came from: its ATen nodes."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torch_backend._ir.graph import FusedKernel, leaves
from torch_backend._ir.view import Assembled, Computed, Read, Reindexed, View
from torch_backend._lower.formulas.complex_pairs import Complex
from torch_backend._lower.nodes import is_view
from torch_backend._lower.translate import Translation
from torch_backend._symbolic.node import find

_UNSEEN = (operator.getitem, torch.ops.aten.detach.default)
_OPS_IN_A_NAME = 6


def op_name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))


def copied_from(view: View) -> View | None:
    """The view that this one merely puts in other memory."""
    source = getattr(view.at, "__self__", None) if isinstance(view, Computed) else None
    return source if isinstance(source, View) and source.shape == view.shape else None


class Origins:
    """`results` has the node that gave each view, and if it gave several, the view's position among them."""

    def __init__(self, translation: Translation) -> None:
        self._values = translation.values
        self._library_calls = {refusal.node for refusal in translation.refusals if refusal.is_library}
        self._order = {node: number for number, node in enumerate(translation.values)}
        self.results: dict[View, tuple[fx.Node, int | None]] = {}
        self._owners: dict[View, fx.Node] = {}  # With the views inside each rule.
        self._owned: dict[fx.Node, list[View]] = {}
        for node, value in translation.values.items():
            for position, view in enumerate(value) if isinstance(value, list | tuple) else [(None, value)]:
                view = view.pairs if isinstance(view, Complex) and not view.conjugated else view
                if isinstance(view, View):
                    self.results.setdefault(view, (node, position))
            unowned = [x.pairs if isinstance(x, Complex) else x for x in leaves(value) if isinstance(x, View | Complex)]
            while unowned:
                if (view := unowned.pop()) not in self._owners:
                    self._owners[view] = node
                    self._owned.setdefault(node, []).append(view)
                    unowned += _sources(view)
        self._mutations = {
            translation.graph.memory_of.get(value): node
            for node, value in translation.values.items()
            if node.target is torch.ops.aten.copy_.default
        }

    def views(self, node: fx.Node) -> list[View]:
        """A node's results, and the views inside its rule."""
        return self._owned.get(node, [])

    def calls_library(self, node: fx.Node) -> bool:
        return node in self._library_calls

    def is_folded(self, node: fx.Node) -> bool:
        """Whether freezing put this batch norm into the weights before it, so that it only passes values on."""
        if node.target is not torch.ops.aten._native_batch_norm_legit_no_training.default:
            return False
        return copied_from(self._values[node][0]) is self._values[node.all_input_nodes[0]]

    def nodes(self, launch: FusedKernel) -> list[fx.Node]:
        """The ops that a kernel computes, in program order, with the view ops that it reads through."""
        found = {node for view in launch.views for node in self._computing(view) if not self.is_folded(node)}
        found |= {self._mutations[memory] for memory in launch.stored.values() if memory in self._mutations}
        readers = [node for node in found if not self.calls_library(node)]
        while readers:
            for source in readers.pop().all_input_nodes:
                free = is_view(source) or source.target is operator.getitem
                if free and source not in found and not isinstance(self._values[source], int):
                    found.add(source)
                    readers.append(source)
        ops = (node for node in found if node.op == "call_function" and node.target not in _UNSEEN)
        return sorted(ops, key=self._order.__getitem__)

    def _computing(self, view: View) -> Iterator[fx.Node]:
        """A copy that changes layout belongs to no node, except to the view op that it carries out."""
        if view in self._owners:
            yield self._owners[view]
        elif isinstance(source := copied_from(view), Reindexed) and source in self._owners:
            yield self._owners[source]

    def ops(self, launch: FusedKernel) -> list[str]:
        """What a kernel does for a library op is to finish it, such as by adding its bias."""
        names = [op_name(node) + "_tail" * self.calls_library(node) for node in self.nodes(launch)]
        return names or ["copy"]

    def name(self, launch: FusedKernel) -> str:
        """Such as `constant_pad_nd+add+relu`. View ops are named only if there is nothing else."""
        views = {op_name(node) for node in self.nodes(launch) if is_view(node)}
        ops = list(dict.fromkeys(self.ops(launch)))
        ops = [op for op in ops if op not in views] or ops
        return "+".join(ops[:_OPS_IN_A_NAME]) + "+..." * (len(ops) > _OPS_IN_A_NAME)


def _sources(view: View) -> list[View]:
    if isinstance(view, Assembled):
        return [part.source for part in view.parts]
    if isinstance(view, Reindexed):
        return [view.source]
    reads: Any = find(Read, view.element) if isinstance(view, Computed) and 0 not in view.shape else ()
    return [read.view for read in reads]
