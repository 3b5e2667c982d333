"""What a model does to the dicts and lists that it is given, as in `state["h"] = new`. Export would drop it.

The new items are further results of the graph, and each call puts them into the caller's containers.
"""

import copy
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch_backend._saved.trees import LeafPath


class Edit(NamedTuple):
    """`items` are the whole of a list, or the keys of a dict that were set."""

    path: LeafPath
    removed: list[Any]
    items: Any


class WatchedArguments:
    def __init__(self, arguments: Mapping[Any, Any]) -> None:
        found = [each for name, x in arguments.items() for each in _containers((name,), x)]
        found.sort(key=lambda each: repr(each[0]))  # The graph must not depend on the order of the keys.
        self._watched = [(path, container, copy.copy(container)) for path, container in found]

    def edits(self) -> Iterator[Edit]:
        for path, now, before in self._watched:
            if isinstance(now, list):
                if [*map(id, now)] != [*map(id, before)]:
                    yield Edit(path, [], [*now])
                continue
            removed = sorted(before.keys() - now.keys(), key=repr)
            replaced = sorted((key for key in before if key in now and now[key] is not before[key]), key=repr)
            added = [key for key in now if key not in before]
            if removed or replaced or added:
                yield Edit(path, removed, {key: now[key] for key in replaced + added})


def _containers(path: LeafPath, x: Any) -> Iterator[tuple[LeafPath, Any]]:
    if isinstance(x, dict | list):
        yield path, x
    if isinstance(x, dict | list | tuple):
        for key, item in x.items() if isinstance(x, dict) else enumerate(x):
            yield from _containers((*path, key), item)


def apply_edits(arguments: Mapping[str, Any], edits: Sequence[Mapping[str, Any]], items: Sequence[Any]) -> None:
    """`edits` are the manifest's. All containers are found first, since an edit may move another's."""
    containers: list[Any] = [functools.reduce(operator.getitem, edit["path"], arguments) for edit in edits]
    for container, edit, new in zip(containers, edits, items, strict=True):
        if isinstance(new, list):
            container[:] = new
        else:
            for key in edit["removed"]:
                del container[key]
            container.update(new)
