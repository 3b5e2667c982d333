"""What a model does to the containers that it is given, as in `state["h"] = new`. Export would drop it.

The new items are further results of the graph, and each call puts them into the caller's containers.
"""

import json
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch.utils._pytree import tree_leaves

from torch_backend._saved.trees import LeafPath, children_of, is_custom_node, node_type
from torch_backend.errors import RestrideError


class Edit(NamedTuple):
    """`items` are the whole of a list, or the keys of another container that were set.

    An object of a registered class has its pytree `context` after the call, if that can be stored.
    """

    path: LeafPath
    container: Any
    removed: list[Any]
    items: Any
    context: Any = None


class WatchedArguments:
    def __init__(self, arguments: Mapping[Any, Any]) -> None:
        found = [each for name, x in arguments.items() for each in _containers((name,), x)]
        found.sort(key=lambda each: repr(each[0]))  # The graph must not depend on the order of the keys.
        self._watched = [(path, container, before, _context_of(container)) for path, container, before in found]

    def edits(self) -> Iterator[Edit]:
        for path, container, before, context in self._watched:
            now = children_of(container) or {}
            removed = sorted(before.keys() - now.keys(), key=repr)
            replaced = sorted((k for k in before if k in now and _differ(container, before[k], now[k])), key=repr)
            added = [key for key in now if key not in before]
            if not (removed or replaced or added or context != _context_of(container)):
                continue
            if isinstance(container, list):
                yield Edit(path, container, [], [*container])
            else:
                items = {key: now[key] for key in replaced + added}
                yield Edit(path, container, removed, items, _stored_context(container, context))


def _containers(path: LeafPath, x: Any) -> Iterator[tuple[LeafPath, Any, dict[Any, Any]]]:
    if (children := children_of(x)) is None:
        return
    if not isinstance(x, tuple):
        yield path, x, children
    for key, child in children.items():
        yield from _containers((*path, key), child)


def _differ(container: Any, old: Any, new: Any) -> bool:
    """A registered class may put its tensors into new lists each time that it is flattened."""
    if old is new or not is_custom_node(container):
        return old is not new
    return [*map(id, tree_leaves(old))] != [*map(id, tree_leaves(new))]


def _context_of(x: Any) -> Any:
    return node_type(x).flatten_fn(x)[1] if is_custom_node(x) else None


def _stored_context(container: Any, before: Any) -> Any:
    context = _context_of(container)
    if json.loads(json.dumps(context, default=lambda _: None)) == context:
        return context
    if context != before:
        raise RestrideError(
            f"restride: the model changes more than the tensors of the {type(container).__name__} that it is given, "
            "in a way that a file cannot hold. Return a new one instead"
        )
    return None


def apply_edits(arguments: Mapping[str, Any], edits: Sequence[Mapping[str, Any]], items: Sequence[Any]) -> list[Any]:
    """`edits` are the manifest's. Returns the containers. All are found first, since an edit may move another's."""
    containers = [_at(arguments, edit["path"]) for edit in edits]
    for container, edit, new in zip(containers, edits, items, strict=True):
        if isinstance(new, list):
            container[:] = new
        elif isinstance(container, MutableMapping):
            for key in edit["removed"]:
                del container[key]
            for key, item in new.items():
                container[key] = item
        else:
            kept = {key: x for key, x in (children_of(container) or {}).items() if key not in edit["removed"]}
            _refill(container, [*(kept | new).values()], edit.get("context"))
    return containers


def _at(x: Any, path: LeafPath) -> Any:
    for key in path:
        x = (children_of(x) or {})[key]
    return x


def _refill(container: Any, children: list[Any], context: Any) -> None:
    """A list may stand for an object whose children go by position."""
    if isinstance(container, list):
        container[:] = children
        return
    rebuilt = node_type(container).unflatten_fn(children, _context_of(container) if context is None else context)
    for name in getattr(rebuilt, "__dict__", None) or type(rebuilt).__slots__:
        setattr(container, name, getattr(rebuilt, name))
