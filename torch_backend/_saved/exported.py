"""A model's exported graphs, each with its part of the manifest."""

import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_backend._observe.log import logger
from torch_backend._saved.argument_edits import Edit
from torch_backend._saved.empty_arguments import empty_arguments
from torch_backend._saved.key_order import ordered_groups
from torch_backend._saved.model_export import export_model
from torch_backend._saved.plain_ops import make_plain
from torch_backend._saved.program_inputs import weight_inputs
from torch_backend._saved.retrace import python_text
from torch_backend._saved.shared_buffers import join_shared_buffers
from torch_backend._saved.small_sizes import by_argument, corner_of, declared_dims, small_sizes, widen_ranges
from torch_backend._saved.trees import Flattened, LeafPath
from torch_backend._saved.unsaved_state import require_no_effect
from torch_backend._saved.weight_table import WeightTable
from torch_backend._symbolic.layout import stride_order
from torch_backend.errors import RestrideError

_OP_ERRORS = logging.getLogger("torch._subclasses.fake_tensor")  # It prints a traceback for each op that raises.


def export_graphs(
    module: torch.nn.Module, names: Sequence[str], args: Any, kwargs: Any, dynamic_shapes: Any, table: WeightTable
) -> Iterator[tuple[dict[str, Any], bytes]]:
    """torch.export takes a dynamic size to be at least 2. So each set of sizes that may be 0 or 1 gets a graph too."""
    given = Flattened(dict(zip(names[: len(args)], args, strict=True)) | kwargs)
    leaves, structure = given.leaves, pytree.tree_structure((args, kwargs))
    unsaved: set[str] = set()  # Of all graphs so far, since one may read what another leaves.

    def exported(values: Sequence[Any], shapes: Any) -> tuple[dict[str, Any], bytes]:
        example = pytree.tree_unflatten(values, structure)
        capture = export_model(module, example, shapes)
        ordered = ordered_groups(module, example, shapes, capture, [*leaves])
        make_plain(capture.program)
        join_shared_buffers(capture.program, capture.assigned)
        graph = _described(capture.program, dict(zip(leaves, values, strict=True)), table)
        graph["assigned"] = [graph["weights"].index(table.number(x, "assigned state")) for x in capture.assigned]
        graph |= {"results": capture.results, "edits": [_edit(x, names) for x in capture.edits], "ordered": ordered}
        graph["empty"] = empty_arguments(module, names, *example)
        unsaved.update(capture.unsaved)
        if unsaved:
            require_no_effect(module, (args, kwargs), example, unsaved)
        return graph, without_weights(capture.program)

    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    # Dense copies. Export would also take one tensor that is given twice for one input.
    general, data = exported(pytree.tree_map_only(torch.Tensor, torch.clone, [*leaves.values()]), dynamic_shapes)
    widen_ranges(general, declared_dims(module, structure, dynamic_shapes))
    contexts = [(path, text) for path, context in given.contexts.items() if " at 0x" not in (text := repr(context))]
    yield general | {"ones": [], "zeros": [], "contexts": contexts}, data
    for fixed in small_sizes(general["symbols"]):
        hints = {name: symbol["hint"] for name, symbol in general["symbols"].items()} | fixed
        try:
            corner = [corner_of(*pair, hints, fixed) for pair in zip(leaves.values(), general["inputs"], strict=True)]
            values, dims = zip(*corner, strict=True)
            with patch.object(_OP_ERRORS, "disabled", True):
                graph, data = exported(values, by_argument(module, structure, dims))
        except Exception as error:  # A call with these sizes will be refused.
            logger.info("restride: no graph is saved for the sizes %s: %s", hints, error)
        else:
            ones, zeros = ([name for name in fixed if fixed[name] == value] for value in (1, 0))
            yield graph | {"ones": ones, "zeros": zeros}, data


def _edit(edit: Edit, names: Sequence[str]) -> dict[str, Any]:
    argument, *keys = edit.path
    name = names[argument] if isinstance(argument, int) else argument
    return {"path": [name, *keys], "removed": edit.removed, "items": edit.items, "context": edit.context}


def _described(program: ExportedProgram, leaves: Mapping[LeafPath, Any], table: WeightTable) -> dict[str, Any]:
    named = weight_inputs(program)
    weights = [table.number(*each) for each in named.values()]
    traced = [node.meta.get("val") for node in sorted(program.graph.find_nodes(op="placeholder")) if node not in named]
    inputs: list[dict[str, Any]] = []
    symbolic: dict[tuple[int, int], Any] = {}
    for (path, example), x in zip(leaves.items(), traced, strict=True):
        if not isinstance(x, torch.Tensor | torch.SymInt):
            inputs.append({"path": path, "value": example})
            continue
        shape: Any = x.shape if isinstance(x, torch.Tensor) else [x]
        nodes = {dim: n.node for dim, n in enumerate(shape) if not isinstance(n, int) and n.node.expr.free_symbols}
        symbolic |= {(len(inputs), dim): node for dim, node in nodes.items()}
        sizes = [python_text(nodes[dim].expr) if dim in nodes else int(n) for dim, n in enumerate(shape)]
        inputs.append({"path": path, "sizes": sizes})
        if isinstance(example, torch.Tensor):
            inputs[-1] |= {"dtype": str(example.dtype).removeprefix("torch."), "order": stride_order(example.stride())}
    described = {"inputs": inputs, "weights": weights, "ops": custom_ops(program)}
    described["default_dtype"] = str(torch.get_default_dtype()).removeprefix("torch.")
    return described | _symbols_and_conditions(program, symbolic)


def custom_ops(program: ExportedProgram) -> list[str]:
    ops = {node.target for module in program.graph_module.modules() for node in module.graph.nodes}
    return sorted(str(op) for op in ops if isinstance(op, torch._ops.OpOverload) and op.namespace != "aten")


def _symbols_and_conditions(program: ExportedProgram, sizes: Mapping[tuple[int, int], Any]) -> dict[str, Any]:
    """Each symbol is found from the first size that is linear in it alone. `sizes` are by input and dimension."""
    symbols: dict[str, Any] = {}
    for (position, dim), size in sizes.items():
        symbol, *others = size.expr.free_symbols
        offset, scale = size.expr.subs(symbol, 0), size.expr.coeff(symbol)
        if not others and scale.is_Integer and scale > 0 and scale * symbol + offset == size.expr:
            ends = program.range_constraints.get(symbol) or size.shape_env.var_to_range[symbol]
            limits = [int(end) if isinstance(end, sympy.Integer) else None for end in (ends.lower, ends.upper)]
            line = {"scale": int(scale), "offset": int(offset), "hint": (size.hint - int(offset)) // int(scale)}
            symbols.setdefault(symbol.name, {"input": position, "dim": dim, "range": limits, **line})
    envs = {size.shape_env for size in sizes.values()}
    guards = [each for env in envs for guard in env.guards if (each := env.replace(guard.expr)).free_symbols]
    used = {symbol.name for each in (*guards, *(size.expr for size in sizes.values())) for symbol in each.free_symbols}
    if not used <= symbols.keys():
        raise RestrideError("restride: a dynamic size cannot be read from the inputs' shapes: name it with a Dim")
    return {"symbols": symbols, "conditions": [*dict.fromkeys(map(python_text, guards))]}


def without_weights(program: ExportedProgram) -> bytes:
    """Nor does it keep the example, the model's source lines, or the classes of its arguments and results."""
    for state in (program.state_dict, program.constants):
        for name, weight in state.items():
            is_parameter = isinstance(weight, torch.nn.Parameter)
            state[name] = torch.nn.Parameter(torch.zeros(1)) if is_parameter else torch.zeros(1)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    signature: Any = program.module_call_graph[0].signature
    signature.in_spec = pytree.tree_structure(((0,) * signature.in_spec.num_leaves, {}))
    signature.out_spec = pytree.tree_structure((0,) * signature.out_spec.num_leaves)
    signature.forward_arg_names, program.example_inputs = None, None
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()
