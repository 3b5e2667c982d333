"""AOTAutograd is silently wrong when a mutated input overlaps another input differently than it did in tracing.

So such a graph is compiled only for inputs that lie apart, and a call whose inputs do not runs in eager.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef

_REMEMBERED_PLACES = 16  # Weights stay where they are, and the allocator gives other inputs the same few addresses.


def _plain(value: Any) -> list[torch.Tensor]:
    if hasattr(value, "__tensor_flatten__"):
        return [tensor for name in value.__tensor_flatten__()[0] for tensor in _plain(getattr(value, name))]
    return [value] if isinstance(value, torch.Tensor) and value.layout == torch.strided else []


def _reach(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.itemsize
    return (
        1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize


def spans_meet(spans: Iterable[tuple[int, int, bool]]) -> bool:
    """Each span is an address, a length, and whether it changes. Meta tensors are all at address 0."""
    end = changing_end = 0
    for start, length, changes in sorted(spans):
        if start and length:
            if start < (end if changes else changing_end):
                return True
            if start + length > end:
                end = start + length
            if changes:
                changing_end = start + length
    return False


def overlap(tensors: Iterable[tuple[torch.Tensor, bool]]) -> bool:
    """Whether a tensor that changes may share memory with another. Each comes with whether it changes."""
    return spans_meet((x.data_ptr(), _reach(x), changes) for x, changes in tensors)


def entangled(inputs: Sequence[Any], mutated: Collection[int]) -> bool:
    """Whether AOTAutograd might trace a mutated input as a view of memory that it shares with another.

    It takes contiguous tensors that lie apart, such as the two halves of a cache, as independent.
    """
    by_storage = defaultdict(list)
    for n, value in enumerate(inputs if mutated else ()):
        for tensor in _plain(value):
            by_storage[StorageWeakRef(tensor.untyped_storage())].append((tensor, n in mutated))
    return any(
        any(is_fake(tensor) or not tensor.is_contiguous() for tensor, _ in group)
        or spans_meet((tensor.data_ptr(), _reach(tensor), changes) for tensor, changes in group)
        for group in by_storage.values()
        if len(group) > 1 and any(changes for _, changes in group)
    )


class Watch(NamedTuple):
    """The inputs to keep apart, by position and with whether they change. Dynamo's guards fix a static one's reach."""

    static: list[tuple[int, int, bool]]
    others: list[tuple[int, bool]]


def watch_for(examples: Sequence[Any], mutated: Collection[int]) -> Watch | None:
    """`examples` are the traced inputs."""
    tensors = {n: example for n, example in enumerate(examples if mutated else ()) if _plain(example)}
    if len(tensors) < 2:
        return None
    static = [(n, _reach(x), n in mutated) for n, x in tensors.items() if _is_static(x)]
    return Watch(static, [(n, n in mutated) for n, x in tensors.items() if not _is_static(x)])


def guarded(compiled: Callable[..., Any], eager: Callable[..., Any], watch: Watch | None) -> Callable[..., Any]:
    if watch is None:
        return compiled
    static, others = watch
    positions = [n for n, _, _ in static]

    @functools.lru_cache(_REMEMBERED_PLACES)
    def meet(addresses: tuple[int, ...], spans: tuple[tuple[int, int, bool], ...]) -> bool:
        return spans_meet([*((start, reach, changes) for start, (_, reach, changes) in zip(addresses, static)), *spans])

    def run(*args: Any) -> Any:
        addresses = tuple([args[n].data_ptr() for n in positions])
        spans = tuple([(x.data_ptr(), _reach(x), changes) for n, changes in others for x in _plain(args[n])])
        return (eager if meet(addresses, spans) else compiled)(*args)

    return run


def _is_static(x: torch.Tensor) -> bool:
    return not hasattr(x, "__tensor_flatten__") and all(isinstance(n, int) for n in (*x.shape, *x.stride()))
