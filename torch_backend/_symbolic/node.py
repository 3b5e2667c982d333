"""Interned, frozen nodes, and the memoized walks that indices and expressions share."""

from __future__ import annotations

import dataclasses
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_alive: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls: type[T], *fields: Any) -> T:
        identity = (cls, *fields)
        node: Any = _alive.get(identity)
        if node is None:
            node = type.__call__(cls, *fields)
            node.__dict__.update(node.summary(), key=hash((_stable_hash(cls.__name__), _stable_hash(fields))))
            node = _alive.setdefault(identity, node)  # A backward may be compiling on another thread.
        return node


def _stable_hash(field: Any) -> int:
    if isinstance(field, Node):
        return field.key
    if isinstance(field, int):
        return 2 * field  # Python hashes -1 and -2 alike.
    if isinstance(field, tuple):
        return hash(tuple([part.key if isinstance(part, Node) else _stable_hash(part) for part in field]))
    return zlib.crc32(str(field).encode())


class Node(metaclass=_Interned):
    """Equal nodes are one object, so common subexpressions are shared. Fields are given by position."""

    key: int  # The same in every process, so that ordering by it gives the same kernel text.
    axes: frozenset[Any]  # The loop axes that it depends on.
    reads: bool  # Whether it depends on memory.
    depth: int

    @property
    def children(self) -> tuple[Any, ...]:
        """The nodes and ints that it is made of."""
        return ()

    def rebuilt(self, children: Sequence[Any]) -> Any:
        """The same operation on other children, simplified."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is interned too."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))  # type: ignore[arg-type]

    def summary(self) -> dict[str, Any]:
        axes: frozenset[Any] = frozenset()
        reads, depth = False, 0
        for child in self.children:
            if isinstance(child, Node):
                axes = axes | child.axes if axes else child.axes
                reads, depth = reads or child.reads, max(depth, child.depth)
        return {"axes": axes, "reads": reads, "depth": depth + 1}


def axes_of(*items: Any) -> frozenset[Any]:
    return frozenset().union(*(item.axes for item in items if isinstance(item, Node)))


def walk(roots: Iterable[Any], into: Callable[[Any], Iterable[Any]] = lambda node: node.children) -> Iterator[Any]:
    """Each node under `roots` once, children first. `into` names the children to visit."""
    seen: set[Node] = set()
    stack: list[tuple[Any, Iterator[Any]]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if isinstance(child, Node) and child not in seen:
                seen.add(child)
                stack.append((child, iter(into(child))))
                break
        else:
            node = stack.pop()[0]
            if node is not None:
                yield node


def find(kind: type[T], *roots: Any) -> list[T]:
    return [node for node in walk(roots) if isinstance(node, kind)]


def rewrite(root: T, rule: Callable[[Any], Any], again: bool = False) -> T:
    """Rebuild `root`. Where `rule` returns something for a node, that replaces it; with `again`, once rewritten too."""
    done: dict[Any, Any] = {}
    forwarded: dict[Node, Any] = {}

    def into(node: Node) -> Iterable[Any]:
        replacement = rule(node)
        if replacement is None:
            return node.children
        if again and isinstance(replacement, Node) and replacement is not node:
            forwarded[node] = replacement
            return (replacement,)
        done[node] = replacement
        return ()

    for node in walk([root], into):
        if node in forwarded:
            done[node] = done[forwarded[node]]
        elif node not in done:
            old = node.children
            new = tuple(done[child] if isinstance(child, Node) else child for child in old)
            done[node] = node if new == old else node.rebuilt(new)
    return done[root] if isinstance(root, Node) else root


def replace(root: T, replacements: Mapping[Any, Any]) -> T:
    return rewrite(root, replacements.get) if replacements else root


def substitute(root: T, indices: Mapping[Any, Any]) -> T:
    """`replace` for loop axes, which skips whatever does not depend on them."""
    return rewrite(root, lambda node: node if node.axes.isdisjoint(indices) else indices.get(node))
