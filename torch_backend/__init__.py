"""restride: a torch.compile backend that runs PyTorch models fast on a CPU, and saves them to ship."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_backend import errors, ops
    from torch_backend._inspect.benchmark import benchmark
    from torch_backend._inspect.explain import explain
    from torch_backend._saved.export import save
    from torch_backend._saved.model import load

__version__ = "0.1.0"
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
    from torch_backend._runtime.collector import collecting_seldom

    with collecting_seldom():
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
    return getattr(module, name) if name in _MODULES else module
