"""Weights as blocks of memory, and tensors that lie in them. Tied weights are stored once, and stay tied."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_backend._runtime.conform import PLAIN_TENSORS
from torch_backend.errors import RestrideError


def require_plain(x: Any, what: str) -> None:
    if type(x) not in PLAIN_TENSORS or x.layout != torch.strided or x.is_quantized or x.is_nested:
        raise RestrideError(f"restride: a saved model takes only plain dense tensors, and {what} is not one")
    if not x.is_cpu:
        raise RestrideError(f"restride: a saved model runs on the CPU, and {what} is on {x.device}")


class WeightTable:
    """`described` is for the manifest, and `members` for the archive. `tensors` are the weights, by number."""

    def __init__(self) -> None:
        self.described: list[dict[str, Any]] = []
        self.members: dict[str, torch.Tensor] = {}
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}  # By identity: one of two tensors in the same place may be assigned to.
        self._blocks: dict[int, str] = {}

    def number(self, weight: Any, name: str) -> int:
        require_plain(weight, name)
        x = weight.detach().resolve_conj().resolve_neg()
        storage = x.untyped_storage()
        block = self._blocks.setdefault(storage._cdata, f"weights/{len(self._blocks)}")
        self.members.setdefault(block, torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        if self._numbers.setdefault(id(weight), len(self.described)) == len(self.described):
            self.described.append({"name": name, "block": block, **place_of(x), "changes": False})
            self.tensors.append(weight)
        return self._numbers[id(weight)]

    def block_of(self, x: torch.Tensor) -> str | None:
        return self._blocks.get(x.untyped_storage()._cdata)

    def take_zeros(self) -> dict[str, int]:
        """Takes the state that starts as zeros, such as a cache, from the members. Returns the bytes of its blocks."""
        changing = dict.fromkeys(x["block"] for x in self.described if x["changes"])
        return {name: len(self.members.pop(name)) for name in changing if not self.members[name].any()}


def place_of(x: torch.Tensor) -> dict[str, Any]:
    dtype = str(x.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": tuple(x.shape), "strides": x.stride(), "offset": x.storage_offset()}


def tensor_in(block: torch.Tensor, place: Mapping[str, Any]) -> torch.Tensor:
    x = torch.empty(0, dtype=getattr(torch, place["dtype"]), device="cpu")
    return x.set_(block.untyped_storage(), place["offset"], place["shape"], place["strides"])
