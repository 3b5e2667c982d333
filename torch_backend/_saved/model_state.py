"""The Python state that a model can reach, so that what one call changes can be found and undone."""

import collections
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_backend._saved.containers import contents_of, is_watched_array, write

MISSING = object()
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules", "training"}
_NUMBERS_AND_TEXT = (bool, int, float, complex, str, bytes)


class Slot(NamedTuple):
    """A place that holds a value: an attribute, an item or a variable."""

    name: str
    key: tuple[int, Any]  # The same in every snapshot.
    old: Any
    new: Any


class _Holder(NamedTuple):
    """A container, and its contents at one time."""

    name: str
    container: Any
    keys: tuple[Any, ...] | None
    contents: dict[Any, Any]

    def now(self) -> dict[Any, Any]:
        return contents_of(self.container, self.keys)


class Snapshot:
    """It holds references, and copies no tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._holders: list[_Holder] = []
        self.tensors: list[torch.Tensor] = []  # Once for each slot.
        seen: dict[int, Any] = {}
        pending: collections.deque[tuple[str, Any]] = collections.deque([("self", model)])
        while pending:
            name, x = pending.popleft()
            if isinstance(x, torch.Tensor):
                self.tensors.append(x)
            elif type(x) not in _NUMBERS_AND_TEXT and id(x) not in seen:
                seen[id(x)] = x
                pending.extend(self._visit(name, x))

    def changes(self) -> list[Slot]:
        found = {}
        for holder in self._holders:
            before, after = holder.contents, holder.now()
            for key in before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if not _is_same(old, new):
                    place = id(holder.container), key
                    found[place] = Slot(_child_name(holder.name, key), place, old, new)
        return [*found.values()]

    def value_in(self, slot: Slot) -> Any:
        """What the slot held when this snapshot was taken."""
        container, key = slot.key
        holders = (each for each in self._holders if id(each.container) == container and key in each.contents)
        return next((holder.contents[key] for holder in holders), MISSING)

    def put(self, slot: Slot, value: Any) -> None:
        holder = next(each for each in self._holders if id(each.container) == slot.key[0])
        write(holder.container, holder.now() | {slot.key[1]: value}, [slot.key[1]])

    def restore(self, only: frozenset[str] | None = None) -> None:
        """All slots, or `only` those of these names."""
        for holder in self._holders:
            container, now = holder.container, holder.now()
            keys = [k for k in holder.contents | now if holder.contents.get(k, MISSING) is not now.get(k, MISSING)]
            keys = [key for key in keys if only is None or _child_name(holder.name, key) in only]
            if keys:
                write(container, holder.contents, keys)

    def _hold(self, name: str, container: Any, keys: tuple[Any, ...] | None = None) -> list[tuple[str, Any]]:
        self._holders.append(holder := _Holder(name, container, keys, contents_of(container, keys)))
        return [(_child_name(name, key), x) for key, x in holder.contents.items() if key not in _MODULE_INTERNALS]

    def _visit(self, name: str, x: Any) -> list[tuple[str, Any]]:
        """What `x` refers to. Objects of the standard library, such as loggers and queues, are not the model's."""
        if isinstance(x, dict | list | set | collections.deque) or is_watched_array(x):
            return self._hold(name, x)
        if isinstance(x, tuple):
            return [(_child_name(name, n), item) for n, item in enumerate(x)]
        if isinstance(x, types.MethodType):
            return [(name, x.__self__), (name, x.__func__)]
        if isinstance(x, functools.partial):
            return [(name, x.func), (name, x.args), (name, x.keywords)]
        if isinstance(x, types.FunctionType):
            return self._visit_function(x)
        if isinstance(x, type):
            return [] if _is_library(x.__module__) else [*self._hold(x.__name__, x), (name, x.__bases__)]
        if isinstance(x, torch.nn.Module):
            return [*self._hold(name, vars(x)), (name, type(x).forward), (name, type(x))]
        if isinstance(x, types.SimpleNamespace) or not _is_library(type(x).__module__):
            return self._visit_object(name, x)
        return []

    def _visit_object(self, name: str, x: Any) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = [(name, type(x))]
        if type(getattr(x, "__dict__", None)) is dict:
            found += self._hold(name, vars(x))
        members = (member for kind in type(x).__mro__ if "__slots__" in vars(kind) for member in vars(kind).items())
        if slots := tuple(key for key, member in members if isinstance(member, types.MemberDescriptorType)):
            found += self._hold(name, x, slots)
        return found

    def _visit_function(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        found = [("", inspect.unwrap(function))]
        if not _is_library(function.__globals__.get("__name__", "")):
            found += self._hold("", function.__globals__, function.__code__.co_names)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                found += self._hold(name, cell)
        return found


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in ("torch", "torch_backend") or package in sys.stdlib_module_names


def _child_name(name: str, key: Any) -> str:
    if key is None or key in ("_parameters", "_buffers", "_modules"):
        return name
    return f"{name}.{key}".lstrip(".") if isinstance(key, str) else f"{name}[{key!r}]"


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _NUMBERS_AND_TEXT and old == new)


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(model)
    try:
        yield snapshot
    finally:
        snapshot.restore()
