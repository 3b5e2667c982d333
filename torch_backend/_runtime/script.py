"""From a printed script to a function, with each of its names bound to what it stands for."""

import math
import pkgutil
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_backend._emit.python import Script
from torch_backend._ir.program import Device, Global
from torch_backend._runtime import helpers
from torch_backend._runtime.kernels import Loaded
from torch_backend._runtime.library import Function
from torch_backend._runtime.once import Once

Run = Callable[[list[Any]], Any]


def load_script(script: Script, constants: Mapping[str, Any], kernels: Mapping[int, Loaded]) -> Run:
    scope = {"math": math, "torch": torch, **helpers.NAMES, **constants}
    scope |= {name: _resolved(value, constants) for name, value in script.names.items()}
    for number, loaded in kernels.items():
        scope[f"kernel{number}"] = loaded.function
        scope[f"fail{number}"] = helpers.Failures(loaded.code.kernel.failures)
    exec(compile(script.text, "<restride>", "exec"), scope)
    return scope["run"]


def _resolved(value: Any, constants: Mapping[str, Any]) -> Any:
    match value:
        case Global(name):
            return pkgutil.resolve_name(name)
        case Device(name):
            return torch.device(name)
        case Script():
            body = load_script(value, constants, {})
            return Once(lambda *weights: body([*weights])[0])
    return value


def with_launchers(run: Run, functions: Mapping[int, Function], **names: Any) -> Run:
    """The same script, launching through other functions."""
    names |= {f"kernel{number}": function for number, function in functions.items()}
    return types.FunctionType(run.__code__, run.__globals__ | names)
