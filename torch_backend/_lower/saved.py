"""A tensor that only the backward pass reads need not have eager's strides.

The forward graph saves it in the layout that it has, so that channels last carries over to the backward's convolutions.
"""

from collections.abc import Mapping

from torch import fx

from torch_backend._graph.costs import inherited_strides
from torch_backend._ir.graph import leaves
from torch_backend._ir.view import Computed, Multiplied, Read, View
from torch_backend._lower.builder import Builder
from torch_backend._lower.nodes import owns_memory, sees_storage
from torch_backend._lower.table import aten
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.node import find

# By the name of a saved tensor that does not have its traced strides: its dimensions, from the outermost.
Orders = Mapping[str, tuple[int, ...]]
_RETURNED, _ANY_LAYOUT = "restride_returned", "restride_any_layout"


def mark_saved(forward: fx.GraphModule, backward: fx.GraphModule, returned: int) -> None:
    """The forward's outputs after the first `returned` go to the backward, under the same names."""
    forward.graph.output_node().meta[_RETURNED] = returned
    forward.graph.output_node().meta[_ANY_LAYOUT] = not any(map(sees_storage, backward.graph.nodes))
    for node in backward.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # Whoever else runs this graph, as compiled autograd does, needs that.
    backward.recompile()


def returned_count(output: fx.Node) -> int:
    """How many outputs go to the caller. The rest are saved."""
    return output.meta.get(_RETURNED, len(leaves(output.args)))


def only_saved(output: fx.Node) -> list[fx.Node]:
    """The outputs that the caller never sees, and that have memory of their own in a layout of our choice."""
    if not output.meta.get(_ANY_LAYOUT):
        return []
    returned = leaves(output.args)[: returned_count(output)]
    return [node for node in output.all_input_nodes if node not in returned and owns_memory(node)]


def natural_strides(builder: Builder) -> dict[View, Shape]:
    """For each view, the strides that it has, or else those with which it is written without a transpose."""
    found: dict[View, Shape] = {view: memory.strides for view, memory in builder.memory_of.items()}

    def of(view: View) -> Shape:
        if isinstance(view, Multiplied):
            return found.get(view, view.strides)
        if view not in found:
            reads = find(Read, view.element) if isinstance(view, Computed) and 0 not in view.shape else []
            found[view] = inherited_strides(view, reads, of)
        return found[view]

    return {item: of(item) for item in builder.items if isinstance(item, View)}  # In order, so recursion is shallow.
