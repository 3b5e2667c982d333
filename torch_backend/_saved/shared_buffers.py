"""Export gives each name of a tensor an input of its own, and kernels take inputs that change to lie apart.

So one tensor gets one input, and changing tensors that overlap become views of one.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torch_backend._capture.overlap import overlap
from torch_backend._lower.precision import overwritten
from torch_backend._lower.table import aten
from torch_backend._saved.program_inputs import add_input, remove_input, weight_inputs


def join_shared_buffers(program: ExportedProgram, assigned: Collection[torch.Tensor]) -> None:
    """It also drops the weights that nothing reads. The model puts other tensors in the place of the `assigned`."""
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        first: dict[int, fx.Node] = {}
        for node, (value, _) in weight_inputs(program).items():
            if node.users and first.setdefault(id(value), node) is not node:
                node.replace_all_uses_with(first[id(value)])

        by_storage: dict[int, dict[fx.Node, torch.Tensor]] = defaultdict(dict)
        for node, (value, _) in weight_inputs(program).items():
            if node.users and isinstance(value, torch.Tensor) and value.layout == torch.strided:
                by_storage[value.untyped_storage()._cdata][node] = value
        changed = overwritten(program.graph)
        for group in by_storage.values():
            if _are_plain_views(group.values(), assigned) and overlap((x, n in changed) for n, x in group.items()):
                _view_one_input(program, group)
    for node in weight_inputs(program):
        if not node.users:
            remove_input(program, node)
    program.graph_module.recompile()


def _are_plain_views(tensors: Collection[torch.Tensor], assigned: Collection[torch.Tensor]) -> bool:
    stay = {*map(id, tensors)}.isdisjoint(map(id, assigned))
    return stay and len({x.dtype for x in tensors}) == 1 and not any(x.is_conj() or x.is_neg() for x in tensors)


def _view_one_input(program: ExportedProgram, group: dict[fx.Node, torch.Tensor]) -> None:
    graph, (first, member) = program.graph, next(iter(group.items()))
    whole = torch.empty(0, dtype=member.dtype, device=member.device).set_(member.untyped_storage())
    example: Any = first.meta["val"]
    with example.fake_mode:
        base = add_input(program, f"{weight_inputs(program)[first][1]}.storage", example.new_empty(whole.shape), whole)
    with graph.inserting_before(max(graph.find_nodes(op="placeholder")).next):
        for node, x in group.items():
            view = graph.call_function(aten.as_strided.default, (base, [*x.shape], [*x.stride()], x.storage_offset()))
            view.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(view)
