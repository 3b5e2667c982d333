"""Products of 8-bit codes with weights of 8 or 4 bits, in exact integer sums."""

from collections.abc import Callable, Sequence

import torch

from torch_backend._ir.expr import Expr
from torch_backend._ir.products import GroupedDot
from torch_backend._ir.tiles import Tile, fastest_tile
from torch_backend._ir.view import Indices, Multiplied, View
from torch_backend._ops.narrow import UNSIGNED_ZERO
from torch_backend._symbolic.index import Extent
from torch_backend._symbolic.layout import dense_strides, indices_over, only_axes
from torch_backend._target import CpuTarget

GroupTerms = Callable[[Indices, Indices], tuple[Expr, Expr, Expr, Expr]]  # Left, right, start and scale.


def byte_tile(codes: torch.dtype, target: CpuTarget) -> tuple[Tile, torch.dtype]:
    """The fastest for int8 weights, and the type that it takes the `codes` in. They keep theirs if that is as fast."""
    other = torch.int8 if codes == torch.uint8 else torch.uint8
    return min(((fastest_tile(x, torch.int8, target), x) for x in (codes, other)), key=lambda found: found[0].cycles)


def sign_offset(old: torch.dtype, new: torch.dtype) -> int:
    """What codes and their zero point gain when they change between signed and unsigned."""
    return 0 if old == new else UNSIGNED_ZERO if new == torch.uint8 else -UNSIGNED_ZERO


def with_sign(code: Expr, dtype: torch.dtype) -> Expr:
    return code if code.dtype == dtype else (code + sign_offset(code.dtype, dtype)).to(dtype)


def summed_in_groups(
    shape: Sequence[Extent], depth: Sequence[Extent], terms: GroupTerms, nibbles: bool = False
) -> View:
    """The last of `depth` goes through a group, and the others choose one."""
    over = indices_over(depth, "k")

    def at(i: Indices) -> Expr:
        left, right, start, scale = terms(i, over)
        return GroupedDot(only_axes(over), left, right, torch.float32, start, scale, nibbles)

    return Multiplied(tuple(shape), torch.float32, at, dense_strides(shape))
