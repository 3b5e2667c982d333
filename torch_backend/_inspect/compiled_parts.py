"""Which parts of a module the user has compiled, and how a call can miss them."""

import gc
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from torch_backend._inspect.report.wording import printable

_IN_PLACE = 'model.compile(backend="restride")'
_MOST_NAMES = 6


class ModuleCall:
    """A call of a module that was compiled in place, or of a method such as `generate`."""

    def __init__(self, module: nn.Module, method: str | None) -> None:
        self._module, self._method = module, method
        self.compiled = [function for part in module.modules() for function in _compiled_functions(part)]
        self._is_bypass = not self.compiled and _is_wrapped(module)

    @staticmethod
    def of(fn: Callable[..., Any]) -> "ModuleCall | None":
        if isinstance(fn, nn.Module):
            return ModuleCall(fn, None) if fn._compiled_call_impl else None
        module, name = getattr(fn, "__self__", None), getattr(fn, "__name__", "forward")
        if not isinstance(module, nn.Module) or (name == "forward" and not module._compiled_call_impl):
            return None
        return ModuleCall.of(module) if fn == module.__call__ else ModuleCall(module, name)

    @property
    def is_set_up(self) -> bool:
        """Whether the user has compiled something, and so wants to know what the call does as it stands."""
        return self._method != "forward" and (bool(self.compiled) or self._is_bypass)

    def notes_if_compiled_whole(self) -> list[str]:
        if not self._method:
            return []
        if self._method == "forward":
            return [
                "This is the report for torch.compile(model.forward). A call of model.forward bypasses "
                "model.compile() and runs in eager. Call the model itself instead."
            ]
        return [
            f"This is the report for torch.compile(model.{self._method}). torch.compile(model).{self._method} "
            f"would bypass the compiled forward and run in eager. {_IN_PLACE} serves the model's own calls too."
        ]

    def notes_as_it_stands(self, inputs: Collection[int] | None) -> list[str]:
        """`inputs` are the ids of what the graphs read, or None if there was no graph."""
        if self._is_bypass:
            return [
                f"{self._method} bypasses the compiled forward: torch.compile(model) returns a wrapper, and "
                f"{self._method} belongs to the model inside it. Call {_IN_PLACE} instead."
            ]
        if inputs is not None:
            names = list(_unread("", self._module, inputs))
            if len(names) > _MOST_NAMES:
                names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES} more"]
            listed = printable(", ".join(names))
            return [f"No graph reads the weights of {listed}. Those ran in eager, if they ran."] if names else []
        notes = []  # Either may be the cause, since nothing shows which modules the call reached.
        if skipped := next(filter(_is_skipped_by_dynamo, self._module.modules()), None):
            kind = type(skipped).__name__
            notes.append(
                f"Dynamo starts no graph in torch's own {kind}.forward. Wrap that module in torch.compile instead."
            )
        if self._method:
            notes.append(
                f"{self._method} bypasses what was compiled. If it calls an inner module, compile that one. "
                "If it calls forward itself, which model.compile() does not serve, "
                'set model.forward = torch.compile(model.forward, backend="restride").'
            )
        return notes


def _compiled_functions(module: nn.Module) -> list[Any]:
    if isinstance(module, OptimizedModule):
        return [module]
    functions = module._compiled_call_impl, vars(module).get("forward")
    return [function for function in functions if hasattr(function, "get_compiler_config")]


def _is_wrapped(module: nn.Module) -> bool:
    """A wrapper hands out the module's own bound methods, which keep no trace of it."""
    return any(
        issubclass(type(x), OptimizedModule) and getattr(x, "_orig_mod", None) is module for x in gc.get_objects()
    )


def _is_skipped_by_dynamo(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None and type(module).forward.__module__.startswith("torch.nn.")


def _unread(path: str, module: nn.Module, inputs: Collection[int]) -> Iterator[str]:
    """The outermost modules inside `module` that have weights, of which none is among the `inputs`."""
    for name, child in module.named_children():
        is_read = [id(weight) in inputs for weight in child.parameters()]
        if any(is_read):
            yield from _unread(f"{path}{name}.", child, inputs)
        elif is_read:
            yield path + name
