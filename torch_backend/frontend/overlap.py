"""AOTAutograd is silently wrong when a mutated input overlaps another input differently than it did in tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (reach + 1) * tensor.itemsize


def _plain(value: Any) -> list[torch.Tensor]:
    if hasattr(value, "__tensor_flatten__"):
        return [tensor for name in value.__tensor_flatten__()[0] for tensor in _plain(getattr(value, name))]
    return [value] if isinstance(value, torch.Tensor) and value.layout == torch.strided else []


def overlaps(args: Sequence[Any], mutated: Sequence[int]) -> bool:
    """Whether the memory of an argument in `mutated` meets any other argument's."""
    spans = sorted((*_span(tensor), n in mutated) for n, arg in enumerate(args) for tensor in _plain(arg))
    reached = {False: 0, True: 0}
    for start, stop, changes in spans:
        if 0 < start < stop:
            if start < reached[True] or (changes and start < reached[False]):
                return True
            reached[changes] = max(reached[changes], stop)
    return False


def guarded(compiled: Callable[..., Any], eager: Callable[..., Any], mutated: Sequence[int]) -> Callable[..., Any]:
    changes = frozenset(mutated)
    return lambda *args: (eager if overlaps(args, changes) else compiled)(*args)  # type: ignore[arg-type]
