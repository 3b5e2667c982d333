"""Interned, frozen nodes, and the memoized walks that indices and expressions share."""

from __future__ import annotations

import dataclasses
import functools
import typing
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
_alive: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls: type[T], *fields: Any) -> T:
        identity = (cls, *fields)
        node: Any = _alive.get(identity)
        if node is None:
            node = type.__call__(cls, *fields)
            node.__dict__["children"] = node.gather_children()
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
    """A frozen dataclass whose fields are given by position. Equal nodes are one object, and so are shared.

    Its `children` are the values of the fields whose types allow a node: first the single ones, and then the members
    of the tuples. So a child may also be an int, or None.
    """

    not_children: ClassVar[tuple[str, ...]] = ()  # Fields that walks and rewrites leave alone, whatever their types.

    children: tuple[Any, ...]
    key: int  # The same in every process, so that ordering by it gives the same kernel text.
    axes: frozenset[Any]  # The loop axes that it depends on.
    reads: bool  # Whether it depends on memory.
    depth: int

    def gather_children(self) -> tuple[Any, ...]:
        return _flattened([self.__dict__[name] for name in _child_fields(type(self))])

    def rebuilt(self, children: Sequence[Any]) -> Any:
        """The same operation on other children. A class that can then simplify itself overrides this."""
        fields, rest = {name: self.__dict__[name] for name in _field_names(type(self))}, iter(children)
        for name in _child_fields(type(self)):
            fields[name] = _refilled(fields[name], rest)
        return type(self)(*fields.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is interned too."""
        return type(self), tuple(self.__dict__[name] for name in _field_names(type(self)))

    def summary(self) -> dict[str, Any]:
        axes: frozenset[Any] = frozenset()
        reads, depth = False, 0
        for child in self.children:
            if isinstance(child, Node):
                axes = axes | child.axes if axes else child.axes
                reads, depth = reads or child.reads, max(depth, child.depth)
        return {"axes": axes, "reads": reads, "depth": depth + 1}


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


@functools.cache
def _child_fields(cls: Any) -> list[str]:
    hints = typing.get_type_hints(cls)
    types = {name: _types_in(hints[name]) for name in _field_names(cls) if name not in cls.not_children}
    names = [name for name in types if any(kind is Any or isinstance(kind, _Interned) for kind in types[name])]
    return sorted(names, key=lambda name: tuple in types[name])


def _types_in(hint: Any) -> list[Any]:
    """All that an annotation mentions, such as `tuple` and `Expr` in `tuple[Expr, ...] | None`."""
    return [typing.get_origin(hint) or hint, *(kind for part in typing.get_args(hint) for kind in _types_in(part))]


def _flattened(values: Iterable[Any]) -> tuple[Any, ...]:
    flat: list[Any] = []
    for value in values:
        if type(value) is tuple:
            flat += _flattened(value)
        else:
            flat.append(value)
    return tuple(flat)


def _refilled(old: Any, new: Iterator[Any]) -> Any:
    """The next of `new`, or as many as fill the tuple `old`."""
    return tuple([_refilled(part, new) for part in old]) if type(old) is tuple else next(new)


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
