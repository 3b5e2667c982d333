"""Replace cases by guards on the loads and checks in them, so that a thread issues all its loads before it waits.

x[w - 1] if w >= 1 else 0    =>    where(w >= 1, fetch(x, w - 1, guard = w >= 1 and live(w)), 0)
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Apply, Cases, Check, Expr, Load, where
from torch_backend._ir.kernel import Store
from torch_backend._schedule.accesses import cost, is_pure
from torch_backend._schedule.cuda.program import (
    FALSE,
    TRUE,
    Body,
    Fetch,
    Group,
    Holds,
    If,
    Live,
    Put,
    Write,
    every,
    negated,
    some,
)
from torch_backend._symbolic.index import Axis
from torch_backend._symbolic.node import Node, axes_of, find, replace, walk

Conjunction = frozenset[Expr]
_BRANCH_LEVELS = 3
_WORTH_A_BRANCH = 32  # Instructions saved.


def guarded_stores(stores: Sequence[Store], axes: Sequence[Axis]) -> list[Put]:
    live = every(*map(Live, axes))
    return [Put(store.buffer, store.index, live, (store.value,)) for store in guarded(stores)]


def guarded(roots: Sequence[Any], outer: Conjunction = frozenset()) -> list[Any]:
    """Each node gets one guard, the union of the cases that use it, so the result is no larger than `roots`."""

    def into(node: Any) -> Sequence[Any]:
        return (node.condition,) if _turns_on_data(node) else node.children

    order = list(walk(roots, into))
    uses: dict[Any, set[Conjunction]] = {root: {outer} for root in roots}
    guards: dict[Node, Conjunction] = {}
    for node in reversed(order):
        guard = guards[node] = _union(uses.pop(node))
        needs = [(child, guard) for child in into(node)]
        if isinstance(node, Cases) and len(needs) > 1:
            test = Holds(node.condition)
            needs[1:] = (node.then, guard | {test}), (node.otherwise, guard | {negated(test)})
        for child, conjunction in needs:
            uses.setdefault(child, set()).add(conjunction)

    done: dict[Any, Any] = {}
    for node in order:
        guard, new = guards[node], [done.get(child, child) for child in into(node)]
        if isinstance(node, Cases):
            test = Holds(new[0])
            if _turns_on_data(node):  # One guard for each node could make two loads wait for each other.
                new += guarded([node.then], guard | {test}) + guarded([node.otherwise], guard | {negated(test)})
            done[node] = where(test, *new[1:])
        elif isinstance(node, Load):
            done[node] = Fetch(node.buffer, new[1], _while_live(guard, node), 1)
        elif isinstance(node, Check):
            done[node] = node.rebuilt([some(new[0], negated(_while_live(guard, node))), *new[1:]])
        elif tuple(new) != node.children:
            done[node] = node.rebuilt(new)
    return [done.get(root, root) for root in roots]


def _turns_on_data(node: Node) -> bool:
    return isinstance(node, Cases) and node.condition.reads and not is_pure(node.condition)


def _while_live(guard: Conjunction, node: Node) -> Expr:
    """Only a node's own axes guard it, so what a thread's elements have in common stays one node."""
    return every(*guard, *map(Live, axes_of(node, *guard)))


def _union(conjunctions: set[Conjunction]) -> Conjunction:
    if len(conjunctions) == 1:
        return conjunctions.pop()
    common = frozenset.intersection(*conjunctions)
    choices = {every(*(conjunction - common)) for conjunction in conjunctions}
    if TRUE in choices or any(negated(choice) in choices for choice in choices):
        return common
    return common | {some(*choices)}


def branched(puts: Sequence[Put], levels: int = _BRANCH_LEVELS) -> Body:
    """Guarded code computes every case. Where a real branch would skip much of it, take one."""
    total = _work(puts)
    tests = [node.args[0] for node in find(Apply, *puts) if node.op == "where" and isinstance(node.args[0], Holds)]
    outermost = list(dict.fromkeys(reversed(tests)))[:4] if levels and total > 2 * _WORTH_A_BRANCH else []
    for test in outermost:
        arms = [replace(Group(tuple(puts)), {test: outcome}).items for outcome in (TRUE, FALSE)]
        if total - max(map(_work, arms)) >= max(_WORTH_A_BRANCH, total // 4):
            return (If(test, branched(arms[0], levels - 1), branched(arms[1], levels - 1)),)
    return (Write(tuple(puts)),)


def _work(puts: Sequence[Put]) -> int:
    return cost(*puts) + 4 * len(find(Fetch, *puts))
