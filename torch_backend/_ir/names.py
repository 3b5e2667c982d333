"""Torch's objects, by the names under which another process finds them."""

import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Global:
    """An op, a function, a dtype, a layout or a memory format, by its qualified name: `torch:ops.aten.mm.default`."""

    name: str


@dataclass(frozen=True)
class Device:
    name: str


def qualified_name(value: Any) -> str | None:
    """None if no name leads to this very object."""
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        name = str(value).replace(".", ":")
    elif isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = f"torch:ops.{value}"
    elif isinstance(value, torch._ops.HigherOrderOperator):
        name = f"torch:ops.higher_order.{value.name()}"
    else:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__name__', '')}"
    try:
        return name if pkgutil.resolve_name(name) is value else None
    except (AttributeError, ImportError, ValueError):
        return None


def resolve(name: str) -> Any:
    """Ops exist only once the module that defines them has been imported."""
    if name.startswith("torch:ops.restride."):
        register_our_ops()
    elif name.startswith("torch:ops.higher_order."):
        importlib.import_module("torch._higher_order_ops.wrap")
    return pkgutil.resolve_name(name)


def register_our_ops() -> None:
    for module in ("fixed_point", "narrow", "random", "recurrent", "shapes", "whole"):
        importlib.import_module(f"torch_backend._ops.{module}")
