"""Which of a graph's outputs the loss has used, and the op through which its backward graph learns of that."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Group = int  # A set of outputs, with bit n for the autograd function's output n.
_current = threading.local()


def members(group: Group) -> list[int]:
    return [n for n in range(group.bit_length()) if group >> n & 1]


@dataclass(frozen=True)
class Reach:
    """The outputs that have gradients, those that reach each input, and those behind each flag of `used_groups`."""

    outputs: Group
    inputs: tuple[Group, ...]
    groups: tuple[Group, ...]

    def gradients(self, used: Group, backward: Callable[[], Sequence[Any]]) -> tuple[Any, ...]:
        if not used:
            return (None,) * len(self.inputs)
        outer, _current.flags = getattr(_current, "flags", None), [bool(group & used) for group in self.groups]
        try:
            return tuple(x if group & used else None for x, group in zip(backward(), self.inputs, strict=True))
        finally:
            _current.flags = outer


def _used_groups(count: int) -> Tensor:
    """Compiled autograd runs the graph by itself, and then every group counts as used."""
    flags = getattr(_current, "flags", None) or [True] * count
    return torch.tensor(flags[:count], dtype=torch.bool, device="cpu")


_library = torch.library.Library("restride", "FRAGMENT")
_library.define("used_groups(int count) -> Tensor")
_library.impl("used_groups", _used_groups, "CompositeExplicitAutograd")
used_groups = torch.ops.restride.used_groups.default
torch.library.register_fake(used_groups, lambda count: torch.empty(count, dtype=torch.bool, device="cpu"), lib=_library)
