"""Quantize a tensor once, where the graph does so for each layer that reads it, as for queries, keys and values."""

from typing import Any

import torch
from torch import fx

from torch_backend._lower.dequantized import BYTES
from torch_backend._lower.nodes import escaping_nodes
from torch_backend._lower.table import rule_for


def share_repeated_codes(module: fx.GraphModule) -> None:
    """A tensor of bytes that is computed a second time gives way to the first, and so does all that led to it."""
    nodes: list[fx.Node] = [*module.graph.nodes]
    if not any(_is_bytes(node) for node in nodes):
        return
    firsts: dict[str, fx.Node] = {}
    twins: dict[fx.Node, fx.Node] = {}
    for node in filter(_is_repeatable, nodes):
        call = repr((node.target, fx.node.map_arg((node.args, node.kwargs), lambda arg: twins.get(arg, arg))))
        if (first := firsts.setdefault(call, node)) is not node:
            twins[node] = first
    wanted = {node for node in twins if _is_bytes(node)}
    escaping = escaping_nodes(nodes, nodes[-1].all_input_nodes)
    for node in reversed(twins):
        if node in wanted and node not in escaping:
            wanted.update(node.all_input_nodes)
            node.replace_all_uses_with(twins[node])
            module.graph.erase_node(node)
    if wanted:
        module.recompile()


def _is_bytes(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in BYTES


def _is_repeatable(node: fx.Node) -> bool:
    op: Any = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or rule_for(op) is None:
        return False
    is_pure = not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    return is_pure and isinstance(node.meta.get("val"), torch.Tensor)
