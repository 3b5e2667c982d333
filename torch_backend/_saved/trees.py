"""How arguments and results nest, in a form that needs none of the model's classes."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_backend._saved.weight_table import require_plain
from torch_backend.errors import RestrideError

LeafPath = tuple[Any, ...]  # An argument's name, and the keys that lead from it to a leaf.


class Fields(dict[str, Any]):
    """Stands for a result of one of the model's classes. Its fields go by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def leaves_by_path(arguments: Mapping[str, Any]) -> dict[LeafPath, Any]:
    found: dict[LeafPath, Any] = {}
    keys: Any
    for name, value in arguments.items():
        for keys, leaf in [((), value)] if type(value) is torch.Tensor else pytree.tree_flatten_with_path(value)[0]:
            found[path := (name, *(_plain_key(*dataclasses.astuple(key)) for key in keys))] = leaf
            if isinstance(leaf, torch.Tensor):
                require_plain(leaf, name)
            elif type(leaf) not in (type(None), bool, int, float, str):
                raise RestrideError(f"restride: a saved model cannot take a {type(leaf).__name__} as {path_text(path)}")
    return found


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


def describe_results(spec: Any, counter: Iterator[int] | None = None) -> Any:
    """A leaf is its position among the graph's outputs."""
    counter = counter or itertools.count()
    if spec.is_leaf():
        return next(counter)
    kind, context, items = spec.type, spec.context, [describe_results(child, counter) for child in spec.children()]
    if kind in (tuple, list):
        return {"kind": kind.__name__, "items": items}
    if kind is collections.namedtuple or issubclass(kind, tuple):
        kind = context if kind is collections.namedtuple else kind
        return {"kind": "namedtuple", "name": kind.__name__, "keys": list(kind.__match_args__), "items": items}
    if kind is collections.defaultdict:
        kind, context = dict, context[1]
    elif not issubclass(kind, Mapping) and dataclasses.is_dataclass(kind):  # Torch lists its None fields apart.
        by_name = dict(zip(context[0], items, strict=True))
        context = [field.name for field in dataclasses.fields(kind)]
        items = [by_name.get(name) for name in context]
    if not isinstance(context, list) or len(context) != len(items):
        raise RestrideError(f"restride: a saved model cannot return a {kind.__name__}: return the tensors in it")
    is_dict = kind in (dict, collections.OrderedDict)
    return {"kind": "dict" if is_dict else "fields", "keys": [*map(_plain_key, context)], "items": items}


def assembler(described: Any) -> Callable[[Sequence[Any]], Any]:
    """From a graph's outputs to the model's result."""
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
