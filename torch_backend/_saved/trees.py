"""How arguments and results nest, in a form that needs none of the model's classes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_backend._saved.weight_table import require_plain
from torch_backend.errors import RestrideError

LeafPath = tuple[Any, ...]  # An argument's name, and the keys that lead from it to a leaf.
_CONSTANTS = (type(None), bool, int, float, str)
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_ADVICE = "Use the tensors in it, or register its class with torch.utils._pytree.register_pytree_node"


class Fields(dict[str, Any]):
    """Stands for a result of one of the model's classes. Its fields go by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def node_type(x: Any) -> Any:
    """How torch flattens `x`, or None if its class is not registered."""
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(x))


def is_custom_node(x: Any) -> bool:
    return node_type(x) is not None and pytree._get_node_type(x) not in pytree.BUILTIN_TYPES


def children_of(x: Any) -> dict[Any, Any] | None:
    """By key, attribute or position. None for a leaf."""
    if type(x) in (list, tuple):
        return dict(enumerate(x))
    if (node := node_type(x)) is None:
        return dict(x.items()) if isinstance(x, Mapping) else None
    if node.flatten_with_keys_fn is None:
        return dict(enumerate(node.flatten_fn(x)[0]))
    return {getattr(key, key.__match_args__[0]): child for key, child in node.flatten_with_keys_fn(x)[0]}


class Flattened:
    """A call's `leaves`. `contexts` has what its registered objects hold besides, which a graph takes as fixed."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.leaves: dict[LeafPath, Any] = {}
        self.contexts: dict[LeafPath, Any] = {}
        for name, value in arguments.items():
            self._add((name,), value)

    def _add(self, path: LeafPath, x: Any) -> None:
        if isinstance(x, torch.Tensor):
            require_plain(x, path[0])
            self.leaves[path] = x
        elif type(x) in _CONSTANTS:
            self.leaves[path] = x
        elif (children := children_of(x)) is None:
            raise RestrideError(
                f"restride: a saved model cannot take a {type(x).__name__} as {path_text(path)}. {_ADVICE}"
            )
        else:
            if is_custom_node(x):
                self.contexts[path] = node_type(x).flatten_fn(x)[1]
            for key, child in children.items():
                self._add((*path, _plain_key(key)), child)


def sibling_groups(paths: Sequence[LeafPath], loose: Collection[str]) -> list[list[int]]:
    """Positions of leaves whose order a model can see: those of one argument, and those of the `loose` keywords."""
    groups: dict[str | None, list[int]] = {}
    for n, path in enumerate(paths):
        groups.setdefault(None if path[0] in loose else path[0], []).append(n)
    return [group for group in groups.values() if len(group) > 1]


def path_text(path: Sequence[Any]) -> str:
    return f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"


def _plain_key(key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise RestrideError(f"restride: the keys of a saved model's arguments and results are strings or ints: {key!r}")
    return key


def describe(result: Any, outputs: list[Any], edited: Sequence[Any] = ()) -> Any:
    """Adds the leaves to `outputs`, and gives each as its position there.

    One of the `edited` arguments is given as a negative position, which counts from the last of them.
    """
    for n, argument in enumerate(edited):
        if result is argument:
            return n - len(edited)
    children = dict(enumerate(result)) if isinstance(result, tuple) else children_of(result)
    if children is None:
        if not isinstance(result, (*_CONSTANTS, *_TRACED)):
            raise RestrideError(f"restride: a saved model cannot return a {type(result).__name__}. {_ADVICE}")
        outputs.append(result)
        return len(outputs) - 1
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping) and all(map(_is_name, children)):
        children = dict.fromkeys(field.name for field in dataclasses.fields(result)) | children  # Torch drops a None.
    items = [describe(child, outputs, edited) for child in children.values()]
    kind = type(result)
    if isinstance(result, tuple) and hasattr(kind, "__match_args__"):
        return {"kind": "namedtuple", "name": kind.__name__, "keys": list(kind.__match_args__), "items": items}
    if not isinstance(result, Mapping) and [*children] == [*range(len(children))]:
        return {"kind": "tuple" if isinstance(result, tuple) else "list", "items": items}
    is_dict = kind in (dict, collections.OrderedDict, collections.defaultdict) or not all(map(_is_name, children))
    return {"kind": "dict" if is_dict else "fields", "keys": [*map(_plain_key, children)], "items": items}


def _is_name(key: Any) -> bool:
    return isinstance(key, str)


def assembler(described: Any) -> Callable[[Sequence[Any]], Any]:
    """From a graph's outputs, followed by the edited arguments, to the model's result."""
    if not isinstance(described, dict):
        return lambda outputs: None if described is None else outputs[described]
    parts, kind = [*map(assembler, described["items"])], described["kind"]
    make: Any
    if kind == "namedtuple":
        make = collections.namedtuple(described["name"], described["keys"])._make  # type: ignore[attr-defined]
    elif "keys" in described:
        make = functools.partial(_keyed, {"dict": dict, "fields": Fields}[kind], described["keys"])
    else:
        make = {"tuple": tuple, "list": list}[kind]
    return lambda outputs: make([part(outputs) for part in parts])


def _keyed(kind: type, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    return kind(zip(keys, values, strict=True))
