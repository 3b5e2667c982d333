"""A library's weights: blocks of bytes, one after the other. The library itself has their places and checksums."""

from collections import defaultdict
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from torch_backend._saved.loaded_weights import LoadedWeights
from torch_backend._target import LINE_BYTES

_PIECE = 1 << 20  # Bytes that are read and checked at a time, so that threads share them evenly.


class Piece(NamedTuple):
    """`Block` in csrc/standalone/model.h."""

    offset: int
    bytes: int
    checksum: int


class WeightsFile:
    """`pieces` has those that each target reads. `state` has (offset in the state, offset in the file, bytes)."""

    def __init__(self, file: BinaryIO, weights: LoadedWeights) -> None:
        self._file, self._weights = file, weights
        self._written: dict[int, tuple[torch.UntypedStorage, int, list[Piece]]] = {}
        self._state_offsets: dict[str, int] = {}
        self.pieces: dict[str, dict[Piece, None]] = defaultdict(dict)
        self.state: list[tuple[int, int, int]] = []
        self.bytes = self.state_bytes = 0

    def offset_of(self, x: torch.Tensor, target: str) -> int:
        storage = x.untyped_storage()
        if storage._cdata not in self._written:
            self._written[storage._cdata] = storage, self.bytes, self._write(storage)
        _, start, pieces = self._written[storage._cdata]
        self.pieces[target] |= dict.fromkeys(pieces)
        return start + int(x.storage_offset()) * x.itemsize

    def offset_in_state(self, number: int, target: str) -> int:
        described = self._weights.described[number]
        name, first = described["block"], self._weights.blocks.get(described["block"])
        source = None if first is None else self.offset_of(first, target)
        if name not in self._state_offsets:
            size = self._weights.zeros[name] if first is None else len(first)
            self._state_offsets[name] = self.state_bytes
            if source is not None and size:
                self.state.append((self.state_bytes, source, size))
            self.state_bytes += size + -size % LINE_BYTES
        return self._state_offsets[name] + described["offset"] * getattr(torch, described["dtype"]).itemsize

    def _write(self, storage: torch.UntypedStorage) -> list[Piece]:
        whole, pieces = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), []
        for start in range(0, len(whole), _PIECE):
            part = whole[start : start + _PIECE]
            words = torch.nn.functional.pad(part, (0, -len(part) % LINE_BYTES)).numpy().view(np.uint64)
            sums = words.cumsum()
            pieces.append(Piece(self.bytes, words.nbytes, (int(sums[-1]) ^ int(sums.sum()) << 1) % 2**64))
            self.bytes += self._file.write(words.data)
        return pieces
