"""What stands behind the names of torch's functions, which a program can replace.

Dynamo leaves a call to one of torch's Python functions in its graph, and that looks up others while it is traced.
"""

import contextlib
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch
import typing_extensions

from torch_backend.errors import Rejected

_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MODULES = """
    torch torch.functional torch.nn.functional torch._C._nn torch._VF torch.linalg torch.special torch.fft torch._refs
    torch._refs.nn.functional torch._prims torch._decomp.decompositions torch._meta_registrations
""".split()
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
)
_WRAPPERS = (staticmethod, classmethod, functools._lru_cache_wrapper)
_NEVER_TRACED = ("__repr__", "__str__", "__format__")
# No op calls these functions of `torch`, and libraries wrap them: importing Lightning replaces `torch.compile`.
_NEVER_CALLED_BY_OPS = ("compile", "load", "save")


def torch_functions() -> Iterator[str]:
    """The origin of each. Raises `Rejected` if one is not torch's."""
    owners = {name: sys.modules[name] for name in _MODULES if name in sys.modules} | {"torch.Tensor": torch.Tensor}
    for owner, namespace in owners.items():
        for name, member in [*vars(namespace).items()]:
            if namespace is torch and name in _NEVER_CALLED_BY_OPS:
                continue
            member = member.fget if type(member) is property else member
            if (callable(member) or hasattr(type(member), "__get__")) and name not in _NEVER_TRACED:
                if (origin := _origin(member)) is None:
                    raise Rejected(f"{owner}.{name} is not torch's own")
                yield f"{name}={origin}{_defaults(member)}"


def _defaults(function: Any) -> list[Any]:
    """A program can assign these at any time, so they are not remembered with the origin."""
    if not isinstance(function, types.FunctionType):
        return []
    given = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return list(filter(_is_a_setting, given))


@functools.lru_cache(1 << 13)
def _origin(function: Any) -> str | None:
    """None unless it is part of torch or of Python, and so is all that it wraps."""
    if isinstance(function, functools.partial):
        inner = _origin(function.func)
        arguments = [*function.args, *function.keywords.values()]
        parts = [_origin(x) if callable(x) and not isinstance(x, type) else repr(x) for x in arguments]
        return None if None in (inner, *parts) else f"{inner}({[*function.keywords]} {parts})"
    if isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(function)
    held = list(_closed_over(function))
    if isinstance(function, types.FunctionType):
        if not is_fixed_source(function.__code__.co_filename) or any(map(_is_a_context, held)):
            return None
    elif not _comes_with_torch(function):
        return None
    wrapped = getattr(function, "__wrapped__", None)
    inner = _origin(wrapped) if callable(wrapped) else ""
    name = getattr(function, "__qualname__", type(function).__name__)
    settings = list(filter(_is_a_setting, held))  # Such as the dimensions of `torch.vmap(F.linear, in_dims=1)`.
    return None if inner is None else f"{getattr(function, '__module__', '')}.{name} {settings} {inner}"


def _closed_over(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or () if isinstance(function, types.FunctionType) else ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def _is_a_context(x: Any) -> bool:
    """As in `torch.autocast("cpu")(F.linear)`. The code is torch's, but the settings are the program's."""
    return hasattr(type(x.__self__ if isinstance(x, types.MethodType) else x), "__enter__")


def _is_a_setting(x: Any) -> bool:
    return all(map(_is_a_setting, x)) if type(x) is tuple else isinstance(x, int | float | str | torch.dtype | None)


def is_fixed_source(file: str) -> bool:
    """Whether it is part of torch or of Python."""
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" + os.sep not in file
    return file.startswith(_TORCH) or is_standard or file == typing_extensions.__file__


def _comes_with_torch(x: Any) -> bool:
    """For what is no Python function. Any object with state of its own is refused, since its name does not tell that.

    Such are a module, a bound method, a scripted function and a custom op.
    """
    if isinstance(x, (type, *_NATIVE)):
        package = (getattr(x, "__module__", None) or "torch").partition(".")[0]
        is_bound = isinstance(x, _NATIVE) and isinstance(getattr(x, "__self__", None), torch.Tensor)
        return not is_bound and (package in ("torch", "typing_extensions") or package in sys.stdlib_module_names)
    return isinstance(x, (*_WRAPPERS, types.GenericAlias)) or type(x).__module__ in ("typing", "typing_extensions")
