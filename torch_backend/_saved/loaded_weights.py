"""A loaded model's weights, and what its programs compute from them once."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_backend._runtime.once import Preparation, Results, weights_of_each


class LoadedWeights:
    """`tensors` are by number. `shared` are the numbers of those whose memory the caller may have too."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in tensors]
        self.shared: set[int] = set()
        self._numbers: dict[int, list[int]] = {}  # By the storage that they were read into.
        self._storages = [x.untyped_storage() for x in tensors]
        for number, storage in enumerate(self._storages):
            self._numbers.setdefault(storage._cdata, []).append(number)
        self._results: dict[object, Results] = {}
        self._kept: dict[tuple[Any, ...], Any] = {}

    def share(self, tensors: Iterable[Any]) -> None:
        """The caller gets these, or the model replaces them. Nothing is kept of weights in their memory."""
        for x in tensors:
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                numbers = self._numbers.get(x.untyped_storage()._cdata, ())
                if not self.shared.issuperset(numbers):
                    self.shared.update(numbers)
                    self._results.clear()

    def assign(self, number: int, x: torch.Tensor) -> None:
        if x.is_inference():  # A later call may change it outside inference mode.
            with torch.inference_mode(False):
                x = torch.empty(0, dtype=x.dtype, device="cpu").set_(*_place_of(x.resolve_conj().resolve_neg()))
        self.tensors[number] = x.detach()

    def keep(self, preparations: Sequence[Preparation]) -> Callable[..., Results]:
        """A `Keeper`. Nobody else can change these weights, so they need no checks."""
        return functools.partial(self._fetch, object(), preparations)

    def _fetch(self, key: object, preparations: Sequence[Preparation], *weights: Any) -> Results:
        if (results := self._results.get(key)) is None:
            results = Results(map(self._prepared, preparations, weights_of_each(preparations, weights)))
            if all(map(self._is_private, weights)):
                self._results[key] = results
        return results

    def _prepared(self, preparation: Preparation, weights: Sequence[Any]) -> Any:
        """Variants with equal recipes share the result."""
        if not all(map(self._is_private, weights)):  # Only an older file freezes these.
            return preparation.compute(*weights)
        key = preparation.recipe, *((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in weights)
        if key not in self._kept:
            self._kept[key] = preparation.compute(*weights)
        return self._kept[key]

    def _is_private(self, x: torch.Tensor) -> bool:
        numbers = self._numbers.get(x.untyped_storage()._cdata)
        return numbers is not None and self.shared.isdisjoint(numbers)


def _place_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
