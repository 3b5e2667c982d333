"""Keep a result for as long as the weights that it came from live, and have not changed.

Torch's version counter misses fused optimizers, batch norm's statistics, and writes through `.data` or numpy. So
optimizer steps are counted too, and on the CPU the weights' contents are compared.
"""

import array
import ctypes
import functools
import itertools
import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from torch_backend._runtime import host

_WHOLE_BYTES = 32 << 10  # Up to here, comparing all of a weight takes about as long as comparing a sample.
_SAMPLES = 128
_ALIASES = 8  # Models that may share one set of weights' memory without undoing each other's result.
_steps: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()
_graphs: set["weakref.ref[Frozen]"] = set()


class _Contents:
    """A copy of a CPU tensor's bits, or of a sample. It does not keep the tensor's memory alive.

    `watched` describes it to native code: `Watched` in csrc/runtime/compare.h.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
        length = span * weight.itemsize if weight.numel() else 0
        memory = memoryview((ctypes.c_char * length).from_address(weight.data_ptr())).cast("B")
        self._read: Callable[[], bytes | memoryview] = lambda: memory
        pieces = 1, length, 0
        # Statistics are vectors, and an inference tensor has no version counter at all.
        if length > _WHOLE_BYTES and weight.dim() > 1 and not weight.is_inference():
            step = span // _SAMPLES
            while math.gcd(step, span) > 1:  # Or every sample might fall in one column.
                step -= 1
            # Numpy's tight loop lets the cache misses overlap.
            samples = np.frombuffer(memory, f"u{min(weight.itemsize, 8)}")[::step]
            self._read, pieces = samples.tobytes, (len(samples), samples.itemsize, samples.strides[0])
        self._copy = bytearray(self._read())
        self.watched = weight.data_ptr(), np.frombuffer(self._copy, np.uint8).ctypes.data, *pieces

    def changed(self) -> bool:
        return self._copy != self._read()


@dataclass
class _Entry:
    """`versions` has an item for each list of tensors that was seen on this memory, since each counts for itself."""

    result: Any
    state: list[tuple[int, int | None]]
    versions: deque[list[tuple[int, int]]]
    contents: list[_Contents]
    watchers: list[Any]


class _Entries(dict[tuple[Any, ...], _Entry]):
    """A plain dict cannot be referred to weakly."""


_shared: "weakref.WeakValueDictionary[Hashable, _Entries]" = weakref.WeakValueDictionary()


class Once:
    """`compute` of some tensors, done again only for other tensors or after a change.

    Results are kept by storage. A reference to a tensor, even a weak one, would make `swap_tensors` refuse it.
    Those with one `recipe` compute the same, and share their results. Each is always given weights of one layout.
    """

    def __init__(self, compute: Callable[..., Any], recipe: Hashable) -> None:
        self._compute, self._recipe = compute, recipe
        self._entries: _Entries | None = None
        _watch_optimizers()

    def __call__(self, *weights: torch.Tensor) -> Any:
        return self.entry(weights).result

    def entry(self, weights: Sequence[torch.Tensor]) -> _Entry:
        if self._entries is None:
            layouts = tuple((weight.shape, weight.stride(), weight.dtype) for weight in weights)
            self._entries = _shared.setdefault((self._recipe, layouts), _Entries())
        places, state, versions = [], [], []
        for weight in weights:
            storage, counted = weight.untyped_storage(), not weight.is_inference()
            if not (counted or weight.is_cpu):  # Nothing would tell of a change.
                return _Entry(self._compute(*weights), [], deque(), [], [])
            places.append((id(storage), weight.storage_offset()))
            state.append((weight.data_ptr(), _steps.get(storage)))
            versions.append((id(weight), weight._version if counted else 0))
        key, entries = tuple(places), self._entries
        entry = entries.get(key)
        # `state` comes first: the contents may be read only while the addresses are the same.
        if entry and entry.state == state and versions in entry.versions:
            if not any(map(_Contents.changed, entry.contents)):
                return entry
        seen = deque([*(entry.versions if entry else ()), versions], _ALIASES)
        contents = [_Contents(weight) for weight in weights if weight.is_cpu]
        watchers = [weakref.ref(weight.untyped_storage(), _forgetter(entries, key)) for weight in weights]
        result = _apart_from(weights, self._compute(*(weight.detach() for weight in weights)))
        entry = entries[key] = _Entry(result, state, seen, contents, watchers)
        _forget_snapshots()
        return entry


class Preparation(NamedTuple):
    """A function of `arity` weights. Those with one `recipe` compute the same, if portable in any process."""

    compute: Callable[..., Any]
    recipe: Hashable
    arity: int
    is_portable: bool = False


def weights_of_each(preparations: Sequence[Preparation], weights: Sequence[Any]) -> list[Sequence[Any]]:
    ends = itertools.accumulate((each.arity for each in preparations), initial=0)
    return [weights[start:stop] for start, stop in itertools.pairwise(ends)]


class Results(list[Any]):
    """What a graph's preparations gave. No caller sees these tensors, so they stay where they are."""

    def __init__(self, results: Iterable[Any]) -> None:
        super().__init__(results)
        self._addresses: dict[int, list[int]] = {}

    def addresses(self, reader: int, paths: Sequence[Sequence[int]]) -> list[int]:
        """Of the tensors that the subscripts in `paths` lead to. Each `reader` always gives the same paths."""
        if reader not in self._addresses:
            tensors: list[Any] = [functools.reduce(operator.getitem, path, self) for path in paths]
            self._addresses[reader] = [x.data_ptr() for x in tensors]
        return self._addresses[reader]


class _Snapshot:
    """The results of a whole graph, with one native comparison of all the contents that they came from."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self.results = Results(entry.result for entry in entries)
        self._contents = [each for entry in entries for each in entry.contents]
        self._table = array.array("q", [word for each in self._contents for word in each.watched])

    def holds(self) -> bool:
        if not (self._contents and host.is_loaded()):  # A graph with no CPU kernels needs no C++ compiler.
            return not any(map(_Contents.changed, self._contents))
        return not host.runtime().compare(self._table.buffer_info()[0], len(self._contents))


class Frozen:
    """A `Once` for each preparation of a graph, behind one quick check that nothing at all has changed.

    A snapshot serves the very tensors that it was taken of, at the same addresses and versions. An optimizer's step,
    a weight's death or a renewal, in any graph, drops all snapshots.
    """

    def __init__(self, preparations: Sequence[Preparation]) -> None:
        self._preparations = preparations
        self._onces = [Once(each.compute, each.recipe) for each in preparations]
        self.snapshots: dict[tuple[Any, ...], _Snapshot] = {}
        _graphs.add(weakref.ref(self, _graphs.discard))

    def __call__(self, *weights: torch.Tensor) -> Results:
        key = tuple(
            [(id(x), id(x.untyped_storage()), x.data_ptr(), None if x.is_inference() else x._version) for x in weights]
        )
        snapshots = self.snapshots  # If they are dropped meanwhile, the new one goes with them.
        if (snapshot := snapshots.get(key)) and snapshot.holds():
            return snapshot.results
        entries = [*map(Once.entry, self._onces, weights_of_each(self._preparations, weights))]
        if snapshots is self.snapshots and all(entry.watchers for entry in entries):
            snapshots[key] = _Snapshot(entries)
        return Results(entry.result for entry in entries)


def _forget_snapshots() -> None:
    for reference in [*_graphs]:
        if frozen := reference():
            frozen.snapshots = {}


def _forgetter(entries: _Entries, key: tuple[Any, ...]) -> Callable[[Any], None]:
    """It must not keep the entries alive, or results would outlive their graphs until the next collection."""
    reference = weakref.ref(entries)

    def forget(_: Any) -> None:
        if alive := reference():
            alive.pop(key, None)
        _forget_snapshots()

    return forget


def _apart_from(weights: Sequence[torch.Tensor], result: Any) -> Any:
    """A result that shared a weight's storage would keep it alive, and so itself."""
    storages = {weight.untyped_storage() for weight in weights}

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.layout == torch.strided and tensor.untyped_storage() in storages else tensor

    return tree_map_only(torch.Tensor, apart, result)


@functools.cache
def _watch_optimizers() -> None:
    count_untraced = torch.compiler.disable(_count_step)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # A traced step bumps version counters. Dynamo never traces a fused one, so that graph is broken already.
        if not torch.compiler.is_dynamo_compiling() or any(group.get("fused") for group in optimizer.param_groups):
            for group in optimizer.param_groups:
                count_untraced([p for p in group["params"] if p.requires_grad or p.grad is not None])

    register_optimizer_step_post_hook(after_step)


def _count_step(parameters: Iterable[Any]) -> None:
    for parameter in parameters:
        if is_traceable_wrapper_subclass(parameter):  # Such as a DTensor, whose inner tensors are what graphs get.
            inner = (getattr(parameter, name) for name in parameter.__tensor_flatten__()[0])
            _count_step(value for value in inner if isinstance(value, torch.Tensor))
        elif not torch.nn.parameter.is_lazy(parameter) and torch._C._has_storage(parameter):
            storage = parameter.untyped_storage()
            _steps[storage] = _steps.get(storage, 0) + 1
    _forget_snapshots()
