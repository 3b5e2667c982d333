"""`options={"keep_float32": names}`: which tensors are the weights of the named modules.

The paths that tracing records will not do. After a graph break they start at an inner module, one graph then serves
all the blocks of a model, and a module's weight may be read without calling it. So the names are looked up in the live
modules, and weights go by identity.
"""

import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx, nn
from torch._dynamo.guards import install_guard

from torch_backend._options import Options

KEPT = "restride_kept"  # In the `meta` of an input of Dynamo's graph.


class KeptWeights:
    """A name is a path from any module to one inside it, as in `named_modules`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._kept: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._seen: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        if names and (unknown := self._look_up()):
            raise ValueError(f"restride: 'keep_float32' names {unknown[0]!r}, but no module holds one of that name")

    def __reduce__(self) -> tuple[Any, ...]:
        """`aot_compile` pickles the guards."""
        return KeptWeights, (self._names,)

    def __contains__(self, weight: torch.Tensor) -> bool:
        if self._names and id(weight) not in self._seen:  # Of a newer model, which Dynamo offers the same graph.
            self._look_up()
            self._seen[id(weight)] = weight
        return id(weight) in self._kept

    def _look_up(self) -> list[str]:
        """Returns the names that lead nowhere."""
        modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
        self._seen.update((id(x), x) for module in modules for x in _own_tensors(module))
        unknown = []
        for name in self._names:
            named = [found for module in modules if (found := _submodule(module, name)) is not None]
            self._kept.update((id(x), x) for each in named for part in each.modules() for x in _own_tensors(part))
            if not named:
                unknown.append(name)
        return unknown


def mark_kept_weights(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
    """Dynamo then uses its graph only for weights of which the same ones are kept."""
    if options.precision == "float32" or not options.keep_float32:
        return
    kept = KeptWeights(options.keep_float32)
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"):
            node.meta[KEPT] = x in kept
            if source := getattr(node, "_dynamo_source", None):
                install_guard(source.make_guard(functools.partial(_guard, kept=kept, is_kept=node.meta[KEPT])))


def _guard(builder: Any, guard: Any, kept: KeptWeights, is_kept: bool) -> None:
    def holds(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and (x in kept) == is_kept

    text = f"{guard.name} is {'' if is_kept else 'not '}in a module that keep_float32 names"
    builder.get_guard_manager(guard).add_lambda_guard(holds, [text], guard.user_stack)


def _submodule(module: Any, path: str) -> nn.Module | None:
    """It runs none of a module's code, and sees through the wrappers of torch.compile."""
    for name in path.split("."):
        children = vars(module).get("_modules", {})
        if name not in children and "_orig_mod" in children:
            children = children["_orig_mod"]._modules
        if (module := children.get(name)) is None:
            return None
    return module


def _own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    members = vars(module)
    for group in (members, members.get("_parameters", {}), members.get("_buffers", {})):
        yield from [x for x in group.values() if issubclass(type(x), torch.Tensor)]
