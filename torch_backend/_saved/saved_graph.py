"""A graph from the file, mended where torch.export's form means something other than the model did."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_backend._ir.names import register_our_ops
from torch_backend._lower.table import aten
from torch_backend._saved.default_dtype import pin_dtypes
from torch_backend._saved.tracing_state import plain_inference
from torch_backend.errors import RestrideError


class SavedGraph(NamedTuple):
    """`module` takes the weights and then the inputs. Its last outputs take the places of the `assigned` weights."""

    module: fx.GraphModule
    assigned: tuple[int, ...]


def read_program(data: bytes) -> torch.export.ExportedProgram:
    register_our_ops()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of its own read-only buffers.
        return torch.export.load(io.BytesIO(data))


def read_graph(data: bytes, described: Mapping[str, Any]) -> SavedGraph:
    with plain_inference():
        module = read_program(data).graph_module
        if module.graph.find_nodes(op="call_function", target=aten._has_compatible_shallow_copy_type.default):
            raise RestrideError("restride: torch.export drops an assignment to a tensor's `.data`: use `copy_`")
        assigned = _return_assignments(module.graph, described)
        default = getattr(torch, described["default_dtype"]) if "default_dtype" in described else None
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                pin_dtypes(part.graph, default)
                part.recompile()
    return SavedGraph(module, assigned)


def same_type(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the dtypes and shapes are equal, for any values of the symbols."""
    return a.dtype == b.dtype and a.dim() == b.dim() and statically_known_true(sym_eq(a.shape, b.shape))


def _return_assignments(graph: fx.Graph, described: Mapping[str, Any]) -> tuple[int, ...]:
    """The file has `self.state = new` as a last `state.copy_(new)`, but the old tensor must keep its values."""
    copies = sorted(graph.find_nodes(op="call_function", target=aten.copy_.default))
    if "assigned" in described:
        assignments = [*zip(copies[len(copies) - len(described["assigned"]) :], described["assigned"], strict=True)]
    else:
        assignments = [*_made_by_export(copies, graph.find_nodes(op="placeholder")[: len(described["weights"])])]
    values = {}
    for node, position in assignments:
        old, values[position] = node.args[:2]
        node.replace_all_uses_with(old)
        graph.erase_node(node)
    output: Any = graph.output_node()
    output.args = ((*output.args[0], *values.values()),)
    return tuple(values)


def _made_by_export(copies: Sequence[Any], weights: Sequence[fx.Node]) -> Iterator[tuple[fx.Node, int]]:
    """The assignments in a file that does not list them. Export names these nodes unlike those of traced calls."""
    for node in copies:
        old, new = node.args[:2]
        if node.name.startswith("copy__default") and old in weights and same_type(old.meta["val"], new.meta["val"]):
            if _changed_in_place(new) is not old:  # `self.state += x` assigns the tensor that was there.
                yield node, weights.index(old)


def _changed_in_place(node: Any) -> fx.Node:
    """The tensor that a chain of in-place ops returns."""
    while isinstance(node.target, torch._ops.OpOverload) and node.target._schema.name.endswith("_"):
        node = node.args[0]
    return node
