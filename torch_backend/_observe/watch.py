"""Looking on as a compiled graph runs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_backend._runtime.library import Function


class Watcher:
    """Sees one run of a graph. Steps are numbered by their position in the fused graph."""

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
