"""The multiply-add instructions of register tiles. Packing, blocking and the cost models all read this table.

Each adds to every 32-bit lane of a vector of sums the products of a few neighbouring terms, which fill one word.
"""

from dataclasses import dataclass

import torch
from torch import float32

from torch_backend._target import CpuTarget

WORD_BYTES = 4


@dataclass(frozen=True)
class Tile:
    """`isa::routine(sums, a, b)` of `csrc/cpu/` takes words of the two `types`, each with `packed` terms.

    Either operand may be the one that is broadcast. A step takes `cycles` for each vector of sums, and `registers` for
    each vector of an operand. The target must have the feature that it `needs`.
    """

    routine: str
    types: tuple[torch.dtype, torch.dtype]
    total: torch.dtype
    packed: int
    needs: str = ""
    cycles: float = 0.5
    registers: int = 1

    def __str__(self) -> str:
        return f"isa::{self.routine}"

    def fits(self, rows: int, vectors: int, target: CpuTarget) -> bool:
        """Whether so many sums leave room for the panel's vectors, a broadcast word and a temporary."""
        return rows * vectors + self.registers * (vectors + 2) - 1 <= target.registers


FLOAT_TILE = Tile("add_product", (float32, float32), float32, packed=1)  # It takes any factors, once they are widened.
TILES = (FLOAT_TILE,)


def fastest_tile(left: torch.dtype, right: torch.dtype, target: CpuTarget) -> Tile:
    """For factors of these types, in either order."""
    usable = (tile for tile in TILES if tile.needs in ("", *target.features) and {*tile.types} == {left, right})
    return min(usable, key=lambda tile: tile.cycles, default=FLOAT_TILE)
