"""`precision` in `save`: narrow the exported graphs, and quantize their weights now, so that the file holds only those.

y = linear(x, w)  =>  y = narrow_product(*quantize_rows(x), codes, scales), where codes and scales are new weights
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from torch_backend._capture.kept_weights import KeptWeights
from torch_backend._lower.precision import NAMED, exempt, has_layers, narrow
from torch_backend._lower.table import aten
from torch_backend._ops.narrow import narrow_product
from torch_backend._options import Options
from torch_backend._saved.exported import custom_ops, without_weights
from torch_backend._saved.program_inputs import add_input, remove_input
from torch_backend._saved.saved_graph import read_program
from torch_backend._saved.tracing_state import plain_inference
from torch_backend._saved.weight_table import WeightTable

Exported = tuple[dict[str, Any], bytes]  # A graph's part of the manifest, and its member of the file.
_WEIGHT_OPERANDS = {2: "narrow", 3: "scales", 4: "group_scales"}  # Of `narrow_product`, by position.


class Narrowed(NamedTuple):
    """`table` has the weights that the new `graphs` read. Its narrow ones come from the old table's `blocks`."""

    graphs: list[Exported]
    table: WeightTable
    blocks: set[str]
    notice: str


def narrowed(exported: Sequence[Exported], table: WeightTable, options: Options) -> Narrowed:
    """It leaves alone the weights that `table` marks as changing."""
    narrower, notice = _Narrower(table, options), ""
    with plain_inference():
        graphs = [narrower.graph(*each) for each in exported]
    if narrower.has_nested_layers:
        notice = "'precision' leaves the layers inside autocast, a branch or a loop of a saved model as they are"
    elif not any(str(narrow_product) in graph["ops"] for graph, _ in graphs):
        notice = "'precision' finds no layer to narrow in this model; torch_backend.explain gives the reasons"
    return Narrowed(graphs, narrower.table, narrower.blocks, notice)


class _Narrower:
    """The graphs of a file share each narrow weight."""

    def __init__(self, old: WeightTable, options: Options) -> None:
        self._old, self._options = old, options
        self._kept = KeptWeights(options.keep_float32)
        self._folded: dict[Hashable, Any] = {}
        self.table = WeightTable()
        self.blocks: set[str] = set()
        self.has_nested_layers = False

    def graph(self, described: dict[str, Any], data: bytes) -> Exported:
        program, old = read_program(data), self._old
        module = program.graph_module
        numbers = dict(zip(module.graph.find_nodes(op="placeholder"), described["weights"], strict=False))
        settled = [node for node, number in numbers.items() if not old.described[number]["changes"]]
        exempt([node for node in settled if old.tensors[numbers[node]] in self._kept], NAMED)
        for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            module.graph.erase_node(node)  # It restates a type, and would keep a float weight in use.
        with module._set_replace_hook(program.graph_signature.get_replace_hook()):
            narrow(module, settled, self._options)
        self.has_nested_layers |= any(has_layers(part.graph) for part in [*module.modules()][1:])

        weights = {node: (old.tensors[number], old.described[number]["name"]) for node, number in numbers.items()}
        weights = self._fold(program, numbers) | weights
        for node in settled:
            if not node.users:
                remove_input(program, node)
        module.recompile()

        inputs = [node for node in module.graph.find_nodes(op="placeholder") if node in weights]
        assigned = [inputs.index([*numbers][position]) for position in described["assigned"]]
        changes = {"weights": [self.table.number(*weights[node]) for node in inputs], "assigned": assigned}
        return described | changes | {"ops": custom_ops(program)}, without_weights(program)

    def _fold(self, program: ExportedProgram, numbers: Mapping[fx.Node, int]) -> dict[fx.Node, tuple[Any, str]]:
        """Give each product its weights as inputs. Returns those inputs, with their values and names."""
        graph, weights = program.graph, {}
        inputs: dict[fx.Node, fx.Node] = {}
        unused = {node for node in graph.nodes if not node.users}
        for product in graph.find_nodes(op="call_function", target=narrow_product):
            for position, kind in _WEIGHT_OPERANDS.items():
                if (node := product.args[position]) is None:
                    continue
                if node not in inputs:
                    value = self._value(node, numbers)
                    with (traced := node.meta["val"]).fake_mode:
                        dense = traced.new_empty(traced.shape)
                    inputs[node] = add_input(program, f"restride_{kind}{len(inputs)}", dense, value)
                    weights[inputs[node]] = value, f"{self._name(node, numbers)}.{kind}"
                product.update_arg(position, inputs[node])
        graph.eliminate_dead_code(lambda node: node in unused or node.is_impure())
        return weights

    def _value(self, node: Any, numbers: Mapping[fx.Node, int]) -> Any:
        """Of codes or scales, which are items of one call, or of a weight in bfloat16."""
        if node.target is operator.getitem:
            return self._value(node.args[0], numbers)[node.args[1]]
        if (key := repr(_formula(node, numbers))) not in self._folded:
            value = self._computed(node, numbers)
            self._folded[key] = value.contiguous() if isinstance(value, torch.Tensor) else value
        return self._folded[key]

    def _computed(self, node: Any, numbers: Mapping[fx.Node, int]) -> Any:
        if node in numbers:
            self.blocks.add(self._old.described[numbers[node]]["block"])
            return self._old.tensors[numbers[node]]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: self._computed(arg, numbers))
        return node.target(*args, **kwargs)

    def _name(self, node: fx.Node, numbers: Mapping[fx.Node, int]) -> str:
        while node not in numbers:
            node = node.all_input_nodes[0]
        return self._old.described[numbers[node]]["name"]


def _formula(node: fx.Node, numbers: Mapping[fx.Node, int]) -> Any:
    """Equal for nodes of any graphs that compute the same from the same weights."""
    if node in numbers:
        return "weight", numbers[node]
    return node.target, fx.node.map_arg((node.args, node.kwargs), lambda arg: _formula(arg, numbers))
