"""The multiply-add instructions of register tiles. Packing, blocking and the cost models all read this table.

Each adds to every 32-bit lane of a vector of sums the products of a few neighbouring terms, which fill one word.
"""

from dataclasses import dataclass

import torch
from torch import bfloat16, float32, int8, int32, uint8

from torch_backend._target import CpuTarget

WORD_BYTES = 4
uint4: torch.dtype = torch.uint4  # type: ignore[attr-defined]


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

    @property
    def speed(self) -> float:
        """As a multiple of float32's."""
        return self.packed * FLOAT_TILE.cycles / self.cycles

    def fits(self, rows: int, vectors: int, target: CpuTarget) -> bool:
        """Whether so many sums leave room for the panel's vectors, a broadcast word and a temporary."""
        return rows * vectors + self.registers * (vectors + 2) - 1 <= target.registers


FLOAT_TILE = Tile("add_product", (float32, float32), float32, packed=1)  # It takes any factors, once they are widened.
TILES = (
    FLOAT_TILE,
    Tile("add_bfloat_dots", (bfloat16, bfloat16), float32, packed=2, needs="bf16"),
    Tile("add_vnni_dots", (int8, uint8), int32, packed=4, needs="vnni"),
    Tile("add_vnni_dots", (int8, uint8), int32, packed=4, needs="avx_vnni"),
    Tile("add_neon_dots", (int8, int8), int32, packed=4, needs="dot"),
    Tile("add_mixed_dots", (int8, uint8), int32, packed=4, cycles=1.25, registers=2),
    Tile("add_signed_dots", (int8, int8), int32, packed=4, cycles=1.25, registers=2),
    # Nibbles are always the panel. A step takes the low and then the high ones, each with a broadcast word.
    Tile("add_vnni_dots", (int8, uint4), int32, packed=8, needs="vnni", cycles=1, registers=2),
    Tile("add_vnni_dots", (int8, uint4), int32, packed=8, needs="avx_vnni", cycles=1, registers=2),
    Tile("add_neon_dots", (int8, uint4), int32, packed=8, needs="dot", cycles=1, registers=2),
    Tile("add_nibble_dots", (int8, uint4), int32, packed=8, cycles=2, registers=2),
)


def fastest_tile(left: torch.dtype, right: torch.dtype, target: CpuTarget) -> Tile:
    """For factors of these types, in either order."""
    usable = (tile for tile in TILES if tile.needs in ("", *target.features) and {*tile.types} == {left, right})
    return min(usable, key=lambda tile: tile.cycles, default=FLOAT_TILE)
