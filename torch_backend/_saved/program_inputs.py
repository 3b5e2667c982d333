"""The weights among the inputs of an exported program: finding, adding and removing them."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument


def weight_inputs(program: ExportedProgram) -> dict[fx.Node, tuple[Any, str]]:
    """Each with its value and its name."""
    state = {**program.state_dict, **program.constants}
    inputs = zip(sorted(program.graph.find_nodes(op="placeholder")), program.graph_signature.input_specs, strict=True)
    return {
        node: (state.get(spec.target or ""), spec.target or node.name)
        for node, spec in inputs
        if spec.kind != InputKind.USER_INPUT
    }


def add_input(program: ExportedProgram, name: str, traced: torch.Tensor, value: torch.Tensor) -> fx.Node:
    """A buffer, before the other inputs."""
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        node = program.graph.placeholder("restride_weight")
    node.target, node.meta["val"] = node.name, traced
    program.graph_signature.input_specs.insert(0, InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True))
    program.state_dict[name] = value
    return node


def remove_input(program: ExportedProgram, node: fx.Node) -> None:
    spec = program.graph_signature.input_specs.pop(sorted(program.graph.find_nodes(op="placeholder")).index(node))
    program.graph.erase_node(node)
    for state in (program.state_dict, program.constants):
        state.pop(spec.target or "", None)
