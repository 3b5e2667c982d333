"""The weights that a loaded model changes or returns. Each copy of the model has its own."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from torch_backend._saved.loaded_weights import LoadedWeights
from torch_backend._saved.memory_blocks import zeroed_blocks
from torch_backend._saved.weight_table import tensor_in


class LoadedState:
    """`tensors` are by number. `shared` are the numbers of those whose memory the caller may have too.

    A call holds the `lock`, so that it finds the state as a whole call has left it.
    """

    def __init__(self, weights: LoadedWeights, tensors: dict[int, torch.Tensor]) -> None:
        self._weights, self.tensors = weights, tensors
        self.shared: set[int] = set()
        self.lock = threading.RLock()
        self._originals = [*tensors.values()]  # So that no other storage takes the identity of one of theirs.
        self._numbers = defaultdict(list)
        for number, x in tensors.items():
            self._numbers[x.untyped_storage()._cdata].append(number)

    @staticmethod
    def as_saved(weights: LoadedWeights) -> "LoadedState":
        changing = {number: x for number, x in enumerate(weights.described) if x["changes"]}
        with torch.inference_mode(False):
            blocks = zeroed_blocks(weights.zeros, is_filled=False)
            names = {x["block"] for x in changing.values()} - blocks.keys()
            blocks |= {name: weights.blocks[name].clone() for name in names}
            return LoadedState(weights, {number: tensor_in(blocks[x["block"]], x) for number, x in changing.items()})

    def copy(self) -> "LoadedState":
        """Tensors that share memory still do."""
        storages: dict[int, torch.UntypedStorage] = {}
        tensors = {}
        with self.lock, torch.inference_mode(False):
            for number, x in self.tensors.items():
                storage = x.untyped_storage()
                if storage._cdata not in storages:
                    storages[storage._cdata] = storage.clone()
                tensors[number] = _placed_like(x, storages[storage._cdata])
        state = LoadedState(self._weights, tensors)
        state.shared.update(self.shared)  # An assigned tensor may have any strides.
        return state

    def tensor(self, number: int) -> torch.Tensor:
        return self.tensors[number] if number in self.tensors else self._weights.tensor(number)

    def share(self, tensors: Iterable[Any]) -> None:
        """The caller gets these, or the model replaces them."""
        storages = {
            x.untyped_storage()._cdata for x in tensors if isinstance(x, torch.Tensor) and x.layout == torch.strided
        }
        self.shared.update(number for storage in storages for number in self._numbers.get(storage, ()))
        self.shared.update(self._weights.expose(storages))

    def assign(self, number: int, x: torch.Tensor) -> None:
        if x.is_inference():  # A later call may change it outside inference mode.
            with torch.inference_mode(False):
                x = _placed_like(x, x.untyped_storage())
        self.tensors[number] = x.detach()
        self.shared.add(number)


def _placed_like(x: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    placed = torch.empty(0, dtype=x.dtype, device="cpu").set_(storage, x.storage_offset(), x.shape, x.stride())
    placed = placed.conj() if x.is_conj() else placed
    return placed._neg_view() if x.is_neg() else placed
