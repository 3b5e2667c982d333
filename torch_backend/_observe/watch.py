"""Looking on as a compiled graph runs."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_backend._runtime.library import Function
from torch_backend._symbolic.index import Extent, Size
from torch_backend._symbolic.node import find, replace


class Watcher:
    """Sees one run of a graph. Steps are numbered by their position in the program."""

    def step(self, number: int, variables: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Surrounds a step. `variables` are the script's, as they were before it, with the step's outputs allocated."""
        return contextlib.nullcontext()

    def launch(self, number: int, function: Function, *words: int) -> int:
        return function(*words)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For a watcher's own ops, which autograd, autocast and AOTAutograd's checks of a first call must not see."""
    with torch.no_grad(), torch._C._DisableAutocast(), _disable_current_modes():
        yield


def profiled(name: str, function: Function) -> Function:
    def launch(*words: int) -> int:
        with torch._C._profiler._RecordFunctionFast(name):
            return function(*words)

    return launch


def value_of(extent: Extent, variables: Mapping[str, Any]) -> int:
    """A size's name is the Python that computes it."""
    scope = {"math": math, "torch": torch}
    value = replace(extent, {size: eval(size.name, scope, variables) for size in find(Size, extent)})
    assert isinstance(value, int)
    return value
