"""Outputs that the loss does not use send back nothing.

Eager runs only the part of the backward pass that the used outputs reach. AOTAutograd runs all of it, on zeros for the
others. That makes NaN of 0 * inf, and gives zeros to weights that should have no gradient. So a gradient is masked
where it enters a node that more outputs reach, and an input that no used output reaches gets None.

    grad = tangent0 * 2 + tangent1 / sqrt(x)  =>  grad = where(used[0], tangent0 * 2, 0) + where(used[1], ..., 0)
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._functorch._aot_autograd import graph_capture
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from torch_backend._ops.usage import Group, Reach, used_groups


@contextlib.contextmanager
def masking_unused_outputs(found: Callable[[Reach], None]) -> Iterator[None]:
    """Acts on the joint graph that AOTAutograd traces meanwhile, and gives `found` its reach."""
    create_joint = graph_capture.create_joint

    def create_masked_joint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(forward)
        def hooked(*primals: Any) -> Any:
            results = forward(*primals)
            (outputs, have_tangents), _ = results
            found(_add_masks(primals, [x if has else None for x, has in zip(outputs, have_tangents, strict=True)]))
            return results

        return create_joint(hooked, *args, **kwargs)

    with patch.object(graph_capture, "create_joint", create_masked_joint):
        yield


def _add_masks(primals: Sequence[Any], outputs: Sequence[Any]) -> Reach:
    roots: dict[Node, Group] = defaultdict(int)
    for n, x in enumerate(outputs):
        if node := _node_of(x):
            roots[node] |= 1 << n
    reach = _propagated(roots)
    everything = sum(roots.values())
    groups: dict[Group, int] = {}
    flags = functools.cache(lambda: used_groups(len(groups)))

    def flag_for(node: Node) -> Callable[[], Tensor]:
        position = groups.setdefault(reach[node], len(groups))
        return lambda: flags()[position]

    for node, group in reach.items():
        joins = [following is not None and reach[following] != group for following, _ in node.next_functions]
        if any(joins):
            _mask_gradients(node, joins, flag_for(node))
        if group != everything and isinstance(node, torch.autograd.function.BackwardCFunction):
            _mask_writes(node, primals, flag_for(node))
    return Reach(everything, tuple(reach.get(_node_of(x), 0) for x in primals), tuple(groups))


def _node_of(x: Any) -> Any:
    return torch.autograd.graph.get_gradient_edge(x).node if isinstance(x, Tensor) and x.requires_grad else None


def _propagated(roots: Mapping[Node, Group]) -> dict[Node, Group]:
    """For each node of the autograd graph, the outputs that reach it."""

    def following(node: Node) -> list[Node]:
        return [each for each, _ in node.next_functions if each is not None]

    reach, waiting, stack = dict(roots), Counter[Node](), [*roots]
    while stack:
        for each in following(stack.pop()):
            waiting[each] += 1
            if each not in reach:
                reach[each] = 0
                stack.append(each)
    stack = [node for node in roots if not waiting[node]]
    while stack:
        for each in following(node := stack.pop()):
            reach[each] |= reach[node]
            waiting[each] -= 1
            if not waiting[each]:
                stack.append(each)
    return reach


def _mask_gradients(node: Node, joins: Sequence[bool], is_used: Callable[[], Tensor]) -> None:
    def masked(x: Any) -> Any:
        if is_traceable_wrapper_subclass(x):
            return transform_subclass(x, lambda _, inner: masked(inner))
        is_gradient = isinstance(x, Tensor) and x.layout == torch.strided and (x.is_floating_point() or x.is_complex())
        return torch.where(is_used(), x, x.new_zeros(())) if is_gradient else x

    node.register_hook(lambda results, _: tuple(masked(x) if join else x for x, join in zip(results, joins)))


def _mask_writes(node: Node, primals: Sequence[Any], is_used: Callable[[], Tensor]) -> None:
    """A custom function's backward may change inputs, and must not where eager would skip it."""
    tensors = [x for x in primals if isinstance(x, FunctionalTensor)]
    before: list[Any] = []

    def note_values(_: Any) -> None:
        before.extend(from_fun(x) for x in tensors)

    def mask_changes(*_: Any) -> None:
        for x, old in zip(tensors, before, strict=True):
            if from_fun(x) is not old:
                x.copy_(torch.where(is_used(), x, to_fun(old)))

    node.register_prehook(note_values)
    node.register_hook(mask_changes)
