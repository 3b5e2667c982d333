"""The things in which Python keeps state, each read and written as a dict."""

import collections
import contextlib
import operator
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

_MOST_ARRAY_BYTES = 1 << 20  # Each reading copies an array, and a large one is most likely a table.


def contents_of(container: Any, keys: Collection[Any] | None) -> dict[Any, Any]:
    """Of a dict, only `keys` may matter. Of an object, they are the names of its `__slots__`."""
    if isinstance(container, dict):
        return dict(container.items()) if keys is None else {key: container[key] for key in keys if key in container}
    if isinstance(container, list | collections.deque):
        return dict(enumerate(container))
    if isinstance(container, set):
        return dict.fromkeys(container, True)
    if isinstance(container, np.ndarray):
        return {None: container.tobytes()}
    if isinstance(container, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            return {None: container.cell_contents}
        return {}
    if isinstance(container, type):
        return {
            key: x for key, x in vars(container).items() if not (key.startswith("__") or hasattr(type(x), "__get__"))
        }
    return {key: getattr(container, key) for key in keys or () if hasattr(container, key)}


def write(container: Any, contents: Mapping[Any, Any], keys: Collection[Any]) -> None:
    """Make the container agree with `contents` at `keys`."""
    if isinstance(container, list | collections.deque):
        container.clear()
        container.extend(contents.values())
    elif isinstance(container, set):
        container.difference_update(keys)
        container.update(key for key in keys if key in contents)
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(contents[None], container.dtype).reshape(container.shape)
    elif isinstance(container, types.CellType):
        container.cell_contents = contents.get(None)
    else:
        put: Any = operator.setitem if isinstance(container, dict) else setattr
        remove: Any = operator.delitem if isinstance(container, dict) else delattr
        for key in keys:
            if key in contents:
                put(container, key, contents[key])
            else:
                remove(container, key)


def is_watched_array(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.writeable and not x.dtype.hasobject and 0 < x.nbytes <= _MOST_ARRAY_BYTES
