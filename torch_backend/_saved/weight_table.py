"""Weights as blocks of memory, and tensors that lie in them. Tied weights are stored once, and stay tied."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_backend._saved.archive import Reader
from torch_backend.errors import RestrideError


def require_plain(x: Any, what: str) -> None:
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_quantized or x.is_nested:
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
        place = block, str(x.dtype).removeprefix("torch."), tuple(x.shape), x.stride(), x.storage_offset()
        if self._numbers.setdefault(id(weight), len(self.described)) == len(self.described):
            fields = dict(zip(("block", "dtype", "shape", "strides", "offset"), place, strict=True))
            self.described.append({"name": name, **fields, "changes": False})
            self.tensors.append(weight)
        return self._numbers[id(weight)]


def read_weights(reader: Reader, described: Sequence[Mapping[str, Any]]) -> list[torch.Tensor]:
    blocks = {name: reader.memory(name).untyped_storage() for name in dict.fromkeys(x["block"] for x in described)}
    weights = [torch.empty(0, dtype=getattr(torch, x["dtype"]), device="cpu") for x in described]
    return [w.set_(blocks[x["block"]], x["offset"], x["shape"], x["strides"]) for w, x in zip(weights, described)]
