"""restride: a torch.compile backend that fuses pads, resizes, broadcasts and transposes."""

import importlib
from typing import Any

__all__ = ["benchmark", "errors", "explain", "load", "ops", "save"]
_MODULES = {
    "benchmark": "_inspect.benchmark",
    "explain": "_inspect.explain",
    "load": "_saved.model",
    "save": "_saved.export",
}


def __getattr__(name: str) -> Any:
    """Nothing is imported before it is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
    return getattr(module, name) if name in _MODULES else module
