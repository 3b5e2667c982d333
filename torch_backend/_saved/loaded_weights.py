"""A loaded model's weights, and what its programs compute from them once. All copies of the model share these."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from torch_backend._ops.weights import unpack_panels
from torch_backend._runtime.once import Preparation, Results, weights_of_each
from torch_backend._saved.weight_table import tensor_in


@dataclass(frozen=True)
class WeightNumber:
    """Stands for a weight: in a stored result, or where a program hands it to preparations and does not read it."""

    number: int


def unpacked_block(packed: Mapping[str, Any], panels_of: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """The bytes of a block, from the manifest's description of its pieces."""
    block = torch.zeros(packed["bytes"], dtype=torch.uint8, device="cpu")
    for piece in packed["pieces"]:
        tensor_in(block, piece).copy_(unpack_panels(panels_of(piece["panels"]), piece["shape"], piece["groups"]))
    return block


class LoadedWeights:
    """Weights go by number. `blocks` has the file's memory, which for a weight that changes is its first value.

    `prepared` are the results that the file holds, by their recipes and the numbers of their weights.
    """

    def __init__(
        self, manifest: Mapping[str, Any], blocks: Mapping[str, torch.Tensor], prepared: Mapping[Any, Any]
    ) -> None:
        self.described, self.blocks = manifest["weights"], {**blocks}
        self.zeros: Mapping[str, int] = manifest.get("zeros", {})
        self._packed, self._lock = manifest.get("packed", {}), threading.RLock()
        self._tensors: dict[int, torch.Tensor] = {}
        self._numbers: dict[int, int] = {}  # By the tensors' identities.
        self._exposed: set[int] = set()
        self._by_storage: dict[int, list[int]] = defaultdict(list)
        for number, x in enumerate(self.described):
            if x["block"] in blocks:
                self._by_storage[blocks[x["block"]].untyped_storage()._cdata].append(number)
        self._results: dict[object, Results] = {}
        self._kept = {key: tree_map_only(WeightNumber, self._tensor_for, result) for key, result in prepared.items()}

    def tensor(self, number: int) -> torch.Tensor:
        """A weight that does not change. One that the file holds only in panels is unpacked for good."""
        with self._lock, torch.inference_mode(False):
            if number not in self._tensors:
                name = self.described[number]["block"]
                with _disable_current_modes(), torch._C.DisableTorchFunction():  # It outlasts a caller's tracing.
                    block = self.blocks.setdefault(name, self._block(name))
                    self._tensors[number] = tensor_in(block, self.described[number])
                self._numbers[id(self._tensors[number])] = number
            return self._tensors[number]

    def _block(self, name: str) -> torch.Tensor:
        return self.blocks[name] if name in self.blocks else unpacked_block(self._packed[name], self.tensor)

    def _tensor_for(self, x: Any) -> torch.Tensor:
        """It keeps nothing that it unpacks."""
        if not isinstance(x, WeightNumber):
            return x
        return tensor_in(self._block(self.described[x.number]["block"]), self.described[x.number])

    def expose(self, storages: Collection[int]) -> list[int]:
        """The weights in this memory, of which nothing is kept from now on.

        Only an older file has weights that its callers get, and that are not marked as changing.
        """
        numbers = [number for storage in storages for number in self._by_storage.get(storage, ())]
        if not self._exposed.issuperset(numbers):
            self._exposed.update(numbers)
            self._results.clear()
        return numbers

    def keep(self, preparations: Sequence[Preparation]) -> Callable[..., Results]:
        """A `Keeper`. Nobody else can change these weights, so they need no checks."""
        return functools.partial(self._fetch, object(), preparations)

    def _fetch(self, key: object, preparations: Sequence[Preparation], *weights: Any) -> Results:
        if (results := self._results.get(key)) is None:
            with self._lock:
                results = Results(map(self._prepared, preparations, weights_of_each(preparations, weights)))
            if None not in map(self._private_number, weights):
                self._results[key] = results
        return results

    def _prepared(self, preparation: Preparation, weights: Sequence[Any]) -> Any:
        """Variants with equal recipes share the result."""
        key = preparation.recipe, *map(self._private_number, weights)
        if key in self._kept:
            return self._kept[key]
        result = preparation.compute(*map(self._tensor_for, weights))
        return result if None in key else self._kept.setdefault(key, result)

    def _private_number(self, x: Any) -> int | None:
        number = x.number if isinstance(x, WeightNumber) else self._numbers.get(id(x))
        return None if number in self._exposed else number
