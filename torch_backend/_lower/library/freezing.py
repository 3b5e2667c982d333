"""`options={"freezing": True}`: what depends on weights alone is computed once.

Weights reach us as graph inputs, and two instances of one class share a compile, so each result is
kept by the weights that it came from (`_runtime/once.py`).
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_backend._ir.graph import EagerCall, FusedGraph, GraphSignature, Opaque
from torch_backend._ir.view import View
from torch_backend._lower.builder import Builder
from torch_backend._lower.dequantized import BYTES
from torch_backend._lower.nodes import is_view
from torch_backend._lower.table import aten
from torch_backend._ops.narrow import narrow_product, quantize_weight


class Freezer:
    def __init__(
        self,
        builder: Builder,
        nodes: Sequence[fx.Node],
        weights: Collection[fx.Node],
        escaping: Collection[fx.Node],
        values: Mapping[fx.Node, Any],
    ) -> None:
        self._builder, self._values = builder, values
        self._constant = constant_nodes(nodes, weights, escaping)
        self._widened = _widened(self._constant)

    def holds(self, node: Any) -> bool:
        return node in self._constant and node not in self._widened

    def leaves_narrow(self, node: Any) -> bool:
        """Whether it depends on weights alone, but is computed in each call because it is wider than they are."""
        return node in self._widened

    def node_of(self, view: View) -> fx.Node | None:
        """If the view is a weight, or a result that is kept."""
        return next((node for node in self._constant if self._values.get(node) is view and self.holds(node)), None)

    def once(self, target: Any, args: Any, kwargs: Any, example: Any = None) -> Any:
        """The value of a call whose arguments hold only constant nodes."""
        needed = {arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, fx.Node)}
        for node in reversed(self._constant):
            if node in needed:
                needed.update(node.all_input_nodes)
        # Numbered among themselves, so that other graphs that prepare the same weight get the same program.
        in_order = [node for node in self._constant if node in needed]
        variables: dict[fx.Node, Any] = {node: Opaque(f"frozen{n}") for n, node in enumerate(in_order)}

        def call(name: str, target: Any, *arguments: Any) -> EagerCall:
            args, kwargs = fx.node.map_arg(arguments, variables.__getitem__)
            return EagerCall(name, target, args, kwargs)

        weights = [node for node in variables if node.op == "placeholder"]
        steps = [call(variables[n].name, n.target, n.args, n.kwargs) for n in variables if n not in weights]
        steps.append(call("result", target, args, kwargs))
        body = FusedGraph(
            GraphSignature([variables[weight].name for weight in weights], 1), steps, {}, [Opaque("result")]
        )
        operands = [self._builder.as_traced(self._values[weight]) for weight in weights]
        return self._builder.call(body, operands, {}, example, pure=True)


def constant_nodes(
    nodes: Sequence[fx.Node], weights: Collection[fx.Node], escaping: Collection[fx.Node] = ()
) -> dict[fx.Node, None]:
    """In order, the `weights` that stay as they are, and what is worth keeping of that which depends on them alone."""
    changed = {node.args[0] for node in nodes if node.target is aten.copy_.default}
    found = {node: None for node in weights if node not in changed and _can_be_watched(node)}
    for node in nodes if weights else ():
        inputs = node.all_input_nodes
        if inputs and all(each in found for each in inputs) and node not in escaping and _is_worth_keeping(node):
            found[node] = None
    return found


def _widened(constant: Collection[fx.Node]) -> set[fx.Node]:
    """Those that would be kept in more bytes than the weights that they come from, and the unpacking before them.

    A wide step towards a narrow result is not among them, since only that result is kept.
    """
    sources = _sources(constant)
    found: set[fx.Node] = set()
    read_in_each_call: set[fx.Node] = set()
    for node in reversed(sources):
        # What `precision` asks for is kept, whatever its size.
        users = [user for user in node.users if user.target is not narrow_product]
        if any(x in found or x not in sources or (is_view(x) and x in read_in_each_call) for x in users):
            read_in_each_call.add(node)
        example, weights = node.meta["val"], sources[node]
        if node in weights or node not in read_in_each_call or all(x.meta["val"].dim() < 2 for x in weights):
            continue
        growth = _bytes(node) - sum(map(_bytes, weights))
        unpacks = (
            growth == 0
            and getattr(example, "dtype", None) in BYTES
            and not is_view(node)
            and not found.isdisjoint(users)
        )
        if growth > 0 or unpacks:
            found.add(node)
    for node in sources:
        if (is_view(node) or node.target is operator.getitem) and node.all_input_nodes[0] in found:
            found.add(node)
    return found


def _sources(constant: Collection[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """The weights that each node comes from. Codes that the graph makes of a wider weight count as one."""
    sources: dict[fx.Node, set[fx.Node]] = {}
    for node in constant:
        weights = {weight for each in node.all_input_nodes for weight in sources[each]}
        is_codes = getattr(node.meta["val"], "dtype", None) in BYTES and _bytes(node) < sum(map(_bytes, weights))
        sources[node] = {node} if is_codes or not weights else weights
    return sources


def _bytes(node: fx.Node) -> int:
    return sum(x.numel() * x.itemsize for x in tree_leaves(node.meta["val"]))


def _is_static(example: Any) -> bool:
    if (
        not isinstance(example, torch.Tensor)
        or example.layout != torch.strided
        or example.is_neg()
        or example.is_conj()
    ):
        return False
    return all(isinstance(n, int) for n in (*example.shape, *example.stride()))


def _can_be_watched(weight: fx.Node) -> bool:
    """A vector may be a running statistic, whose changes only its contents show. On a GPU, a look would synchronize."""
    return _is_static(weight.meta.get("val")) and (
        weight.meta["val"].device.type == "cpu" or weight.meta["val"].dim() > 1
    )


def _is_worth_keeping(node: fx.Node) -> bool:
    """A repeatable ATen op whose results each have no more elements than what it reads."""
    op = node.target
    if op is quantize_weight or op is operator.getitem:
        return True
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
        return False
    results = tree_leaves(node.meta.get("val"))
    if torch.Tag.nondeterministic_seeded in op.tags or not results or not all(map(_is_static, results)):
        return False
    return max(x.numel() for x in results) <= sum(arg.meta["val"].numel() for arg in node.all_input_nodes)
