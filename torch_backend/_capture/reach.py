"""Outputs that the loss does not use send back nothing.

Eager runs only the part of the backward pass that the used outputs reach. AOTAutograd runs all of it, on zeros for the
others. That makes NaN of 0 * inf, and gives zeros to weights that should have no gradient. So a gradient is masked
where it enters a node that more outputs reach, and an input that no used output reaches gets None.

    grad = tangent0 * 2 + tangent1 / sqrt(x)  =>  grad = where(used[0], tangent0 * 2, 0) + where(used[1], ..., 0)
"""

import contextlib
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._functorch._aot_autograd import graph_capture
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from torch_backend._ops.usage import Group, Reach, used_groups


@contextlib.contextmanager
def masking_unused_outputs(found: Callable[[Callable[[], Reach]], None]) -> Iterator[None]:
    """Acts on the joint graph that AOTAutograd traces meanwhile, and tells `found` how to get its reach then."""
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


@dataclass
class _Arrivals:
    """The outputs that lead to a node, and for each of its results, those whose gradients have got there.

    A path does not prove that a gradient comes along it: a custom function may return None for an input.
    """

    possible: Group
    actual: dict[int, Group] = field(default_factory=lambda: defaultdict(int))

    def of_all_results(self) -> Group:
        return functools.reduce(operator.or_, self.actual.values(), 0)


class _Flags:
    """Whether a group is used, as a value of the graph. One call serves all the groups that are known by then."""

    def __init__(self) -> None:
        self.positions: dict[Group, int] = {}
        self._call = functools.cache(used_groups)

    def expect(self, group: Group) -> int:
        return self.positions.setdefault(group, len(self.positions))

    def is_used(self, group: Group) -> Tensor:
        position = self.expect(group)
        return self._call(len(self.positions))[position]


def _add_masks(primals: Sequence[Any], outputs: Sequence[Any]) -> Callable[[], Reach]:
    edges = {1 << n: get_gradient_edge(x) for n, x in enumerate(outputs) if _node_of(x)}
    roots: dict[Node, Group] = defaultdict(int)
    for output, edge in edges.items():
        roots[edge.node] |= output
    reach, everything, flags = _propagated(roots), sum(edges), _Flags()
    arrivals = {node: _Arrivals(group) for node, group in reach.items()}
    for output, edge in edges.items():
        arrivals[edge.node].actual[edge.output_nr] |= output
    for node, group in reach.items():
        if any(following is not None and reach[following] != group for following, _ in node.next_functions):
            flags.expect(group)
        _mask_gradients(node, arrivals, flags)
        if group != everything and isinstance(node, BackwardCFunction):
            flags.expect(group)
            _mask_writes(node, primals, functools.partial(flags.is_used, group))
    at_inputs = [arrivals.get(_node_of(x), _Arrivals(0)) for x in primals]
    return lambda: Reach(everything, tuple(each.of_all_results() for each in at_inputs), tuple(flags.positions))


def _node_of(x: Any) -> Any:
    return get_gradient_edge(x).node if isinstance(x, Tensor) and x.requires_grad else None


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


def _mask_gradients(node: Node, arrivals: Mapping[Any, _Arrivals], flags: _Flags) -> None:
    """The hook must not refer to a node, since the collector cannot free a cycle through one."""
    own, targets = arrivals[node], [(arrivals.get(following), slot) for following, slot in node.next_functions]
    is_custom, is_list_op = isinstance(node, BackwardCFunction), node.name().startswith("Foreach")

    def senders(position: int, members: int) -> Group:
        if is_custom:  # Eager gives it zeros for None.
            return own.possible
        if is_list_op and position < len(targets) - len(targets) % members:  # The rest is an operand of all members.
            return own.actual[position % members]
        return own.of_all_results()

    def send(gradients: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        results = [*gradients]
        for position, (x, (target, slot)) in enumerate(zip(gradients, targets, strict=True)):
            if x is not None and target is not None:
                group = senders(position, len(incoming))
                target.actual[slot] |= group
                if group != target.possible:
                    results[position] = _masked(x, flags.is_used(group))
        return tuple(results)

    if targets:
        node.register_hook(send)


def _masked(x: Any, is_used: Tensor) -> Any:
    if is_traceable_wrapper_subclass(x):
        return transform_subclass(x, lambda _, inner: _masked(inner, is_used))
    is_gradient = isinstance(x, Tensor) and x.layout == torch.strided and (x.is_floating_point() or x.is_complex())
    return torch.where(is_used, x, x.new_zeros(())) if is_gradient else x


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
