"""An empty container, such as a new cache, stands for the example's with tensors of no elements."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from torch_backend._saved.trees import Flattened
from torch_backend._saved.unsaved_state import give_the_same


def empty_arguments(model: torch.nn.Module, names: Sequence[str], args: Any, kwargs: Any) -> list[str]:
    """Those that hold only empty tensors, and for which the model gives the same with a new object of their class."""
    found = []
    for name, value in (dict(zip(names, args, strict=False)) | kwargs).items():
        leaves = Flattened({name: value}).leaves
        if (
            (name,) in leaves
            or not leaves
            or not all(isinstance(x, torch.Tensor) and not x.numel() for x in leaves.values())
        ):
            continue
        with contextlib.suppress(Exception):  # Its class may need arguments.
            new = type(value)()
            other_args = tuple(new if each == name else x for each, x in zip(names, args, strict=False))
            other = other_args, {each: new if each == name else x for each, x in kwargs.items()}
            if not Flattened({name: new}).leaves and give_the_same(model, (args, kwargs), other):
                found.append(name)
    return found
