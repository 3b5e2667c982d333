"""Whatever `save` is given, as a module whose hooks export runs."""

import copy
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_structure

from torch_backend._saved.domain import LEAST_TRACED
from torch_backend._saved.small_sizes import by_argument
from torch_backend.errors import RestrideError


def as_module(model: Any) -> torch.nn.Module:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    if isinstance(model, torch.fx.GraphModule):
        model = model.forward
    if isinstance(model, torch.nn.Module):
        return model
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"restride: save takes a module, a function or an ExportedProgram, and not a {kind}")
    module = torch.nn.Module()
    module.owner = getattr(model, "__self__", None)  # type: ignore[assignment]  # A method's weights are then known.
    module.forward = model
    return module


def from_program(program: ExportedProgram, example: Any) -> tuple[torch.nn.Module, Any, Any]:
    """The program's module, an example for it, and dynamic shapes for the sizes that the program takes.

    Without an `example`, which is args and kwargs, it is the program's own.
    """
    if not (example := example or program.example_inputs):
        raise RestrideError("restride: this ExportedProgram holds no example inputs: pass some to save")
    program = copy.copy(program)
    try:
        program.example_inputs = example  # Without them, its module would not check its guards.
    except ValueError as error:
        raise RestrideError(f"restride: the example does not fit the ExportedProgram: {error}") from None
    module = as_module(program.module())
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    dims = [_dims(node.meta.get("val"), program) for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = program.example_inputs
    example = args, {name: kwargs[name] for name in program.call_spec.in_spec.child(1).context}
    return module, example, by_argument(module, tree_structure(example), dims)


def _dims(traced: Any, program: ExportedProgram) -> Any:
    if isinstance(traced, torch.Tensor):
        return {n: dim for n, size in enumerate(traced.shape) if (dim := _dims(size, program))}
    if not isinstance(traced, torch.SymInt) or not traced.node.expr.free_symbols:
        return None
    ends = program.range_constraints.get(traced.node.expr) or traced.node.shape_env.bound_sympy(traced.node.expr)
    least, most = (int(end) if isinstance(end, sympy.Integer) else None for end in (ends.lower, ends.upper))
    # A least size of 2 is most often export's own assumption, to which a program does not hold its inputs.
    return Dim.AUTO(min=1 if least == LEAST_TRACED else least, max=most)
