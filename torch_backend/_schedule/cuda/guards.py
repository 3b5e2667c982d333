"""Replace cases by guards on the loads and checks in them, so that a thread issues all its loads before it waits.

x[w - 1] if w >= 1 else 0    =>    where(w >= 1, fetch(x, w - 1, guard = w >= 1 and live(w)), 0)
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Apply, Cases, Check, Expr, Load, cases, const, where
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Assign, If, Statement
from torch_backend._schedule.accesses import cost, is_pure
from torch_backend._schedule.cuda.thread_code import FALSE, TRUE, Fetch, Holds, Live, Logic, every, negated, some
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._symbolic.index import Index, Lookup
from torch_backend._symbolic.node import Node, axes_of, find, replace, rewrite, walk

Conjunction = frozenset[Expr]
GuardedLookups = dict[Lookup, dict[Conjunction, Lookup]]  # The copies of each, by the guard that they hold under.


def guarded(roots: Sequence[Any]) -> list[Any]:
    """Each node outside a test gets one guard, so the result is about as large. Loads of local buffers need none."""
    return _guarded(roots, frozenset(), {})


def _guarded(roots: Sequence[Any], outer: Conjunction, lookups: GuardedLookups) -> list[Any]:
    done: dict[Any, Any] = {}
    guards, tests = _guards(roots, outer, lookups)
    for node, guard in reversed(guards.items()):
        new = [done.get(child, child) for child in _operands(node)]
        if isinstance(node, Cases):
            done[node] = where(tests[node], *new)
        elif isinstance(node, Load) and node.buffer.length is None:
            done[node] = Fetch(node.buffer, new[1], _while_live(guard, node), 1)
        elif isinstance(node, Check):
            done[node] = node.rebuilt([some(new[0], negated(_while_live(guard, node))), *new[1:]])
        elif tuple(new) != node.children:
            done[node] = node.rebuilt(new)
    return [done.get(root, root) for root in roots]


def hoistable_loads(roots: Sequence[Any]) -> dict[Load, Expr]:
    """For each load whose place and few cases depend on no data, its value where it is used, and 0 elsewhere."""
    guards = _guards(roots, frozenset(), {})[0]
    dependent = set(find(Load, *filter(_turns_on_data, guards)))
    loads = [load for load in find(Load, *roots) if load not in dependent and not find(Load, load.index)]
    tests = {load: every(*guards[load]) for load in loads}
    lengths: dict[Expr, int] = {}
    for test in walk(tests.values(), lambda node: node.args if isinstance(node, Logic) else ()):
        lengths[test] = sum(lengths[arg] for arg in test.args) if isinstance(test, Logic) else 1
    short = {load: test for load, test in tests.items() if lengths[test] <= TUNING.most_hoisted_tests}
    return {load: _as_cases(test, load, const(0, load.dtype)) for load, test in short.items()}


def as_tile_fill(store: Store) -> Store | None:
    """If it fills a tile with a hoisted load, that as a bare fetch, which gives the zeros with no select."""
    is_copy = store.buffer.length and [*hoistable_loads([store.value]).values()] == [store.value]
    fetches = find(Fetch, *guarded([store.value])) if is_copy else []
    return Store(store.buffer, store.index, fetches[0], None) if fetches else None


def _as_cases(guard: Expr, then: Expr, otherwise: Expr) -> Expr:
    match guard:
        case Holds(condition):
            return cases(condition, then, otherwise)
        case Logic("not", (inverse,)):
            return _as_cases(inverse, otherwise, then)
        case Logic("and", (first, *rest)):
            return _as_cases(first, _as_cases(every(*rest), then, otherwise), otherwise)
        case Logic("or", (first, *rest)):
            return _as_cases(first, then, _as_cases(some(*rest), then, otherwise))
    return then


def _guards(
    roots: Sequence[Any], outer: Conjunction, lookups: GuardedLookups
) -> tuple[dict[Any, Conjunction], dict[Cases, Expr]]:
    """For each node, the union of the cases that use it, with users before their operands. Also each case's test."""
    uses: dict[Any, set[Conjunction]] = {root: {outer} for root in roots}
    guards, tests = {}, {}
    for node in reversed(list(walk(roots, _operands))):
        guard = guards[node] = _union(uses.pop(node))
        needs = [(child, guard) for child in _operands(node)]
        if isinstance(node, Cases):
            test = tests[node] = _test(node.condition, guard, lookups)
            needs = [(node.then, guard | {test}), (node.otherwise, guard | {negated(test)})]
        for child, conjunction in needs:
            uses.setdefault(child, set()).add(conjunction)
    return guards, tests


def _test(condition: Index, guard: Conjunction, lookups: GuardedLookups) -> Expr:
    """Its loads are guarded apart from the rest, since one guard for each could make two loads wait for each other.

    A lookup that an enclosing case has made is used again. Else nested lookups would multiply their copies.
    """

    def guarded_lookup(node: Node) -> Node | None:
        if not isinstance(node, Lookup):
            return None if node.reads else node
        copies = lookups.setdefault(node, {})
        for enclosing, copy in copies.items():
            if enclosing <= guard:
                return copy
        (copies[guard],) = _guarded([node], guard, lookups)
        return copies[guard]

    return Holds(rewrite(condition, guarded_lookup))


def _operands(node: Any) -> Sequence[Any]:
    return (node.then, node.otherwise) if isinstance(node, Cases) else node.children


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


def branched(code: Assign, depth: int = TUNING.branch_depth) -> Statement:
    """Guarded code computes every case. Where a real branch would skip much of it, take one."""
    total, saving = _work(code), TUNING.branch_saving
    tests = [node.args[0] for node in find(Apply, code) if node.op == "where" and isinstance(node.args[0], Holds)]
    outermost = list(dict.fromkeys(reversed(tests))) if depth and total > 2 * saving else []
    for test in outermost[: TUNING.branch_candidates]:
        arms = [replace(code, {test: outcome}) for outcome in (TRUE, FALSE)]
        if total - max(map(_work, arms)) >= max(saving, total // TUNING.branch_share):
            return If(test, branched(arms[0], depth - 1), branched(arms[1], depth - 1))
    return code


def _work(code: Assign) -> int:
    return cost(code) + TUNING.load_cost * sum(isinstance(node, Fetch | Load) for node in walk([code]))
