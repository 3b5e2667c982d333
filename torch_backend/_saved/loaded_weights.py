"""A loaded model's weights, and what its programs compute from them once."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_backend._ir.executable import Executable, Script
from torch_backend._runtime.script import Keeper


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
        self._results: dict[Callable[..., Any], Any] = {}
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

    def keeper(self, executable: Executable) -> Keeper:
        """A script's function and its globals form a cycle, so they get only a weak reference to the results."""
        constants, owner = tuple(map(id, executable.constants.values())), weakref.proxy(self)
        return lambda compute, script: functools.partial(LoadedWeights._once, owner, constants, compute, script)

    def _once(self, constants: tuple[int, ...], compute: Callable[..., Any], script: Script, *weights: Any) -> Any:
        """Variants with equal scripts share the result."""
        if (result := self._results.get(compute)) is None:
            for x in weights:
                numbers = self._numbers.get(x.untyped_storage()._cdata)
                if numbers is None or not self.shared.isdisjoint(numbers):  # Only an older file freezes these.
                    return compute(*weights)
            key = constants, repr(script), *((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in weights)
            if key not in self._kept:
                self._kept[key] = compute(*weights)
            result = self._results[compute] = self._kept[key]
        return result


def _place_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
