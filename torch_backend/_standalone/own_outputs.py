"""A library's outputs are contiguous tensors with memory of their own, and its state stays where it is.

return x.t(), n;  state = y    =>    return x.t().clone(contiguous), scalar_tensor(n);  state.copy_(y.clone())
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from torch_backend._lower.precision import overwritten
from torch_backend._lower.table import aten
from torch_backend._saved.saved_graph import SavedGraph
from torch_backend._saved.trees import path_text
from torch_backend.errors import RestrideError

_NUMBER_TYPES = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
}


def with_own_outputs(saved: SavedGraph, described: Mapping[str, Any]) -> tuple[SavedGraph, dict[str, Any]]:
    """Also gives each output's traced value, by its place in the model's result. A None or a string is left out."""
    graph, outputs = saved.module.graph, {}
    values = [*graph.output_node().args[0]]  # type: ignore[misc]
    assigned = dict(zip(saved.assigned, values[len(values) - len(saved.assigned) :], strict=True))
    inputs = graph.find_nodes(op="placeholder")
    _refuse_aliased_state(graph, [inputs[position] for position in assigned], [*assigned.values()])

    def copy_of(node: Any) -> fx.Node:
        return graph.call_function(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})

    made = []
    with graph.inserting_before(graph.output_node()):
        for name, position in _named_outputs(described):
            value = values[position]
            traced = value.meta["val"] if isinstance(value, fx.Node) else value
            dtype = next((dtype for kinds, dtype in _NUMBER_TYPES.items() if isinstance(traced, kinds)), None)
            if dtype:
                made.append(
                    graph.call_function(aten.scalar_tensor.default, (value,), {"dtype": dtype, "device": "cpu"})
                )
                outputs[name] = torch.empty((), dtype=dtype, device="meta")
            elif isinstance(traced, torch.Tensor):
                made.append(copy_of(value))
                outputs[name] = traced
        for position, new in {position: copy_of(value) for position, value in assigned.items()}.items():
            graph.call_function(aten.copy_.default, (inputs[position], new))
    graph.output_node().args = (tuple(made),)
    saved.module.recompile()
    return SavedGraph(saved.module, ()), outputs


def _refuse_aliased_state(graph: fx.Graph, targets: list[fx.Node], values: list[fx.Node]) -> None:
    """Assigning could leave two buffers in one place. Copying would not, and a change in place would show that."""
    changed = {node.meta["val"].untyped_storage()._cdata for node in overwritten(graph) if node.op == "placeholder"}
    places = [node.meta["val"].untyped_storage()._cdata for node in values]
    for target, place in zip(targets, places, strict=True):
        own = target.meta["val"].untyped_storage()._cdata
        is_shared = places.count(place) > 1 or any(
            node is not target and _lies_in(node, place) for node in graph.find_nodes(op="placeholder")
        )
        if is_shared and changed & {own, place}:
            raise RestrideError(
                "restride: the model gives a buffer the memory of another tensor, and changes one of them in place. "
                "A library cannot: assign a clone, or use copy_"
            )


def _lies_in(node: fx.Node, storage: int) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.untyped_storage()._cdata == storage


def _named_outputs(described: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """The results, and then the new items of the containers that the model changes."""

    def leaves(path: tuple[Any, ...], part: Any) -> Iterator[tuple[str, int]]:
        if isinstance(part, dict):
            for key, item in zip(part.get("keys", range(len(part["items"]))), part["items"], strict=True):
                yield from leaves((*path, key), item)
        elif part is not None and part >= 0:
            yield path_text(path), part

    yield from leaves(("result",), described["results"])
    for edit in described.get("edits", ()):
        yield from leaves((f"the new {edit['path'][0]}", *edit["path"][1:]), edit["items"])
