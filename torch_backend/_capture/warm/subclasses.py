"""The tensor subclasses whose meaning a key can settle: torchao's weights, by a digest of torchao's source.

Torchao is never imported here. A program that has one of its tensors has done that.
"""

import dataclasses
import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_backend._capture.warm.torch_functions import is_fixed_source
from torch_backend._runtime.toolchain import folder_digest
from torch_backend.errors import Rejected

_PACKAGE = "torchao"
_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor")  # They hold plain data, and trace to ATen ops.
_TRACED_MODULES = ("torchao.quantization", "torchao.kernel", "torchao.utils")
_OP_TABLES = ("_ATEN_OP_TABLE", "_TORCH_FN_TABLE")


def is_known_subclass(kind: type) -> bool:
    return _is_torchaos(kind) and kind.__name__ in _CLASSES


def _is_torchaos(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == _PACKAGE


def plain_data(x: Any) -> Any:
    """What a subclass holds beside its tensors, with torchao's enums and records spelled out."""
    if isinstance(x, list | tuple):
        return [*map(plain_data, x)]
    if isinstance(x, dict):
        return {name: plain_data(value) for name, value in x.items()}
    if _is_torchaos(type(x)) and isinstance(x, enum.Enum):
        return f"{type(x).__qualname__}.{x.name}"
    if _is_torchaos(type(x)) and dataclasses.is_dataclass(x):
        return type(x).__qualname__, plain_data(vars(x))
    return x


def code_behind(kinds: set[type]) -> Iterator[str]:
    """For known subclasses. Raises `Rejected` if the program has replaced or added a function that tracing may run."""
    if not kinds:
        return
    folder = os.path.dirname(sys.modules[_PACKAGE].__file__ or "") + os.sep
    yield _digest(folder)
    yield repr(sorted(item for item in os.environ.items() if item[0].startswith("TORCHAO")))
    modules = [module for name, module in [*sys.modules.items()] if name.startswith(_TRACED_MODULES)]
    for module in modules:  # Which of them are loaded varies, so they are checked but not listed.
        for name, member in [*vars(module).items()]:
            _origin(member, f"{module.__name__}.{name}", folder)
    for kind in sorted(kinds, key=str):
        members = [item for base in kind.__mro__ if _is_torchaos(base) for item in vars(base).items()]
        handlers = [item for table in _OP_TABLES for item in getattr(kind, table, {}).get(kind, {}).items()]
        for name, member in (*members, *handlers):
            name = getattr(name, "__name__", name)
            yield f"{name}={_origin(getattr(member, '__func__', member), f'{kind.__name__}.{name}', folder)}"


def _origin(member: Any, name: str, folder: str) -> str:
    """Where a function, and each one that it wraps, was defined."""
    if isinstance(member, functools.partial):
        return _origin(member.func, name, folder)
    if not isinstance(member, types.FunctionType):
        return ""
    for code in (member.__code__, getattr(inspect.unwrap(member), "__code__", member.__code__)):
        if not (code.co_filename.startswith(folder) or is_fixed_source(code.co_filename)):
            raise Rejected(f"{name} is not torchao's own")
    return f"{code.co_name}:{code.co_firstlineno}"


@functools.cache
def _digest(folder: str) -> str:
    return folder_digest(Path(folder), "*.py")
