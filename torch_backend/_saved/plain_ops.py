"""Trace through tensor subclasses and other libraries' composite ops, so that loading a file needs neither.

y = linear(x, Int8Tensor(codes, scales))    =>    y = mm(x, t(codes).to(float32)) * scales
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from torch_backend._capture.pt2e import pt2e_decompositions
from torch_backend._saved.program_inputs import add_input, remove_input, weight_inputs
from torch_backend.errors import RestrideError

_KEPT_NAMESPACES = ("aten", "prims", "restride")


def make_plain(program: ExportedProgram) -> None:
    inliner = _Inliner(program)
    wrapped = {node: found for node, found in weight_inputs(program).items() if is_traceable_wrapper_subclass(found[0])}
    for node, (value, name) in wrapped.items():
        traced = dict(_inner_tensors(node.meta["val"], name))
        inliner.parts[node] = [add_input(program, path, traced[path], x) for path, x in _inner_tensors(value, name)]
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for module in [*program.graph_module.modules()]:
            inliner.rewrite(module)
    for node in wrapped:
        remove_input(program, node)
    program.graph_module.recompile()


def _inner_tensors(x: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """With their dotted names. Anything but a subclass is its own."""
    if not is_traceable_wrapper_subclass(x):
        yield name, x
        return
    for attribute in x.__tensor_flatten__()[0]:
        yield from _inner_tensors(getattr(x, attribute), f"{name}.{attribute}")


def _wrapped_like(x: Any, tensors: Iterator[Any]) -> Any:
    if not is_traceable_wrapper_subclass(x):
        return next(tensors)
    attributes, context = x.__tensor_flatten__()
    inner = {attribute: _wrapped_like(getattr(x, attribute), tensors) for attribute in attributes}
    return type(x).__tensor_unflatten__(inner, context, x.shape, x.stride())


class _Inliner:
    """`parts` has, for a node whose value is a subclass, the nodes of its plain tensors."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._decompositions = program, pt2e_decompositions()
        self.parts: dict[fx.Node, list[fx.Node]] = {}

    def rewrite(self, module: Any) -> None:
        replaced: dict[fx.Node, None] = {}
        for node in [*module.graph.nodes]:
            reads_a_subclass = any(each in self.parts for each in node.all_input_nodes)
            if node.op == "output" and reads_a_subclass:
                raise RestrideError("restride: a saved model cannot return a tensor subclass: return a plain tensor")
            if node not in replaced and (reads_a_subclass or self._is_composite(node.target)):
                replaced |= dict.fromkeys([node, *self._inline(module, node)])
        for node in reversed(replaced):
            module.graph.erase_node(node)
        module.recompile()

    def _is_composite(self, op: Any) -> bool:
        if not isinstance(op, torch._ops.OpOverload) or op.namespace in _KEPT_NAMESPACES:
            return False
        return op in self._decompositions or op._can_decompose()

    def _inline(self, module: fx.GraphModule, node: Any) -> list[fx.Node]:
        """Returns the nodes that stood for its results."""
        operands = [each for each in node.all_input_nodes if each.op != "get_attr"]
        sources = [*dict.fromkeys(part for each in operands for part in self.parts.get(each, [each]))]
        is_sequence = isinstance(node.meta.get("val"), tuple | list)

        def call(*values: Any) -> list[list[Any]]:
            given = dict(zip(sources, values, strict=True))

            def value_of(arg: Any) -> Any:
                if arg.op == "get_attr":
                    return operator.attrgetter(arg.target)(module)
                return _wrapped_like(arg.meta["val"], map(given.__getitem__, self.parts.get(arg, [arg])))

            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
            result = node.target(*args, **kwargs)
            results = [[x for _, x in _inner_tensors(each)] for each in (result if is_sequence else [result])]
            counts.extend(map(len, results))
            return results

        counts: list[int] = []
        examples = [each.meta["val"] for each in sources]
        with detect_fake_mode(examples), enable_python_dispatcher():  # type: ignore[union-attr]
            traced = make_fx(call, self._decompositions)(*examples)
        copies: Any = dict(zip(traced.graph.find_nodes(op="placeholder"), sources, strict=True))
        for constant in traced.graph.find_nodes(op="get_attr"):
            copies[constant] = self._constant(module, node, getattr(traced, constant.target), constant.meta.get("val"))
        with module.graph.inserting_before(node):
            flat = iter(tree_leaves(module.graph.graph_copy(traced.graph, copies)))
        results = [[next(flat) for _ in range(count)] for count in counts]
        users = {user: results[user.args[1]] for user in node.users} if is_sequence else {node: results[0]}
        for user, parts in users.items():
            if is_traceable_wrapper_subclass(user.meta.get("val")):
                self.parts[user] = parts
            else:
                user.replace_all_uses_with(parts[0])
        return [*users]

    def _constant(self, module: fx.GraphModule, node: fx.Node, value: Any, traced: Any) -> fx.Node:
        if module is not self._program.graph_module or not isinstance(value, torch.Tensor):
            raise RestrideError(f"restride: {node.target} cannot be saved within a branch, a loop or autocast")
        return add_input(self._program, f"constant{len(self._program.state_dict)}", traced, value)
