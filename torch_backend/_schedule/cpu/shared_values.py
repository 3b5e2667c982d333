"""Find the values that several cases use, so that each is computed once, before them, wherever any of them holds.

out = (x if i < 8 else old) if i >= 4 else old
    =>  v = old if not 4 <= i < 8;  out = (x if i < 8 else v) if i >= 4 else v

A case is a scope with its own copy of all that it uses. That is best for a few, but a chain would double at each link.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from torch_backend._ir.expr import Cases, Const, Expr, Iota, cases, const, iota
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Index, Ix, Lookup, pick
from torch_backend._symbolic.node import Node, walk

Side: TypeAlias = tuple[Cases, bool]
Scope: TypeAlias = Side | Expr | None  # A side of some cases, a shared value, or what lies outside all of those.
ALWAYS = 0  # A guard is an index, and holds where that is at least 0.


def shared_values(roots: Sequence[Any], known: Container[Any]) -> dict[Expr, Ix]:
    """Each with its guard, users before operands. There are none if copies cost little. `known` ones cost nothing."""

    def operands(node: Any) -> Iterable[Any]:
        return () if node in known or (isinstance(node, Index) and not node.reads) else node.children

    nodes = [node for node in walk(roots, operands) if node not in known][::-1]
    if not any(isinstance(node, Cases) for node in nodes) or _copies(roots, nodes) <= TUNING.most_copied_values:
        return {}
    shared, guards = {}, _Guards()
    scopes: dict[Any, set[Scope]] = defaultdict(set, {root: {None} for root in roots})
    uses: dict[Any, set[Ix]] = defaultdict(set, {root: {ALWAYS} for root in roots})
    for node in nodes:
        if _is_work(node) and len(scopes[node]) > 1:
            shared[node] = guards.either(uses[node])
            scopes[node], uses[node] = {node}, {shared[node]}
        for child, scope in _children(node):
            if scope is None:
                scopes[child] |= scopes[node]
                uses[child] |= uses[node]
            else:
                scopes[child].add(scope)
                uses[child] |= {guards.both(guard, scope[0].condition, scope[1]) for guard in uses[node]}
    return shared


def _is_work(node: Node) -> bool:
    return isinstance(node, Expr) and not isinstance(node, Const | Iota)


def _children(node: Any) -> list[tuple[Any, Side | None]]:
    """Each with the scope that the node opens for it, if any."""
    if isinstance(node, Cases):
        return [(node.condition, None), (node.then, (node, True)), (node.otherwise, (node, False))]
    return [(child, None) for child in node.children if isinstance(child, Node)]


def _copies(roots: Sequence[Any], nodes: Sequence[Any]) -> int:
    """How many more values there would be if each scope had its own. It stops counting once there are too many."""
    scopes: dict[Any, dict[Scope, int]] = defaultdict(dict, {root: {None: 1} for root in roots})
    extra = 0
    for node in nodes:
        count = sum(scopes[node].values())
        extra += count - 1 if _is_work(node) else 0
        if extra > TUNING.most_copied_values:
            break
        for child, scope in _children(node):
            scopes[child] |= scopes[node] if scope is None else {scope: count}
    return extra


class _Guards:
    """Builds each guard from the one outside it, so that together they are no larger than the cases."""

    def __init__(self) -> None:
        self._origins: dict[Ix, tuple[Ix, Ix, bool]] = {}

    def both(self, outer: Ix, condition: Ix, holds: bool) -> Ix:
        test = condition if holds else -1 - condition
        if outer == ALWAYS:
            guard = test
        elif isinstance(test, Index) and test.reads:  # Its loads may be out of range outside `outer`.
            flag = cases(outer, iota(pick(test, 1, 0), torch.int32), const(0, torch.int32))
            guard = Lookup(flag, 2, False) - 1
        else:
            guard = pick(outer, pick(test, 1, 0), 0, 2) - 1
        self._origins[guard] = outer, condition, holds
        return guard

    def either(self, guards: set[Ix]) -> Ix:
        """Both sides of a condition make the guard outside it, so what every case uses needs no mask."""
        left, pending = set(guards), sorted(guards, key=_rank)
        while pending and ALWAYS not in left:
            guard = pending.pop()
            if guard in left and guard in self._origins:
                outer, condition, holds = self._origins[guard]
                other = self.both(outer, condition, not holds)
                if other in left or outer in left:
                    left = left - {guard, other} | {outer}
                    pending.append(outer)
        if ALWAYS in left:
            return ALWAYS
        return functools.reduce(lambda a, b: pick(a, 1, pick(b, 1, 0), 2) - 1, sorted(left, key=_rank))


def _rank(guard: Ix) -> tuple[int, int]:
    """Outer guards first, in the same order in every process."""
    return (0, guard) if isinstance(guard, int) else (guard.depth, guard.key)
