"""Export takes dicts, and no other `Mapping`. So it gets dicts, while the model still sees the caller's classes."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from torch_backend._saved.trees import children_of, node_type


@contextlib.contextmanager
def as_dicts(model: torch.nn.Module, example: Any) -> Iterator[Any]:
    """Gives the `example`, which is args and kwargs, with dicts. Calls of the model then take arguments like those."""
    plain = _with_dicts(example)
    calls: list[list[tuple[dict[Any, Any], Any]]] = []  # For each that is running, the dicts and their stand-ins.

    def before(_: Any, *arguments: Any) -> Any:
        calls.append([])
        return _like(example, arguments, calls[0]) if len(calls) == 1 else None  # The model may call itself.

    def after(*_: Any) -> None:
        for given, seen in calls.pop():
            given.clear()
            given.update(seen)

    with contextlib.ExitStack() as hooks:
        if plain is not example:
            hooks.enter_context(model.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(after, always_call=True))
        yield plain


def _is_other_mapping(x: Any) -> bool:
    return isinstance(x, Mapping) and node_type(x) is None


def _with_dicts(x: Any) -> Any:
    """`x` itself if it holds no other mapping."""
    if not (_is_other_mapping(x) or type(x) in (dict, list, tuple)):
        return x
    old = children_of(x) or {}
    new = {key: _with_dicts(child) for key, child in old.items()}
    if not _is_other_mapping(x) and all(new[key] is old[key] for key in old):
        return x
    return new if isinstance(x, Mapping) else type(x)(new.values())


def _like(original: Any, x: Any, replaced: list[tuple[dict[Any, Any], Any]]) -> Any:
    if _with_dicts(original) is original:
        return x
    children = {key: _like(original[key], child, replaced) for key, child in (children_of(x) or {}).items()}
    if not isinstance(original, Mapping):
        return type(original)(children.values())
    if not isinstance(original, MutableMapping):
        return type(original)(children)  # type: ignore[call-arg]
    twin = copy.copy(original)
    if hasattr(twin, "__dict__"):  # A shallow copy may share the dict that holds the items.
        vars(twin).update({name: x.copy() for name, x in vars(twin).items() if isinstance(x, dict)})
    twin.clear()
    twin.update(children)
    replaced.append((x, twin))
    return twin
