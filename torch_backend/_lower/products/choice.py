"""Generated or library: each op's time both ways, estimated in cycles of one core."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from torch_backend._choices import chosen
from torch_backend._ir.tiles import fastest_tile
from torch_backend._lower.library.site import Site
from torch_backend._lower.nodes import is_view
from torch_backend._lower.table import aten
from torch_backend._symbolic.index import Extent, hint
from torch_backend._target import CpuTarget, library_speed
from torch_backend.errors import Rejected


@dataclass(frozen=True)
class ChoiceTuning:
    call: int = 40_000  # Cycles for a library call, which also ends a native run of launches.
    byte: float = 0.15  # Cycles for a byte that is stored and loaded again, or for a weight's from memory.
    library_share: float = 0.85  # Of the peak rate, which a library reaches on large operands.
    library_rows: int = 16  # At which it reaches half of that, since it first packs its weights.
    generated_share: float = 0.9
    complex_waste: float = 1.4  # Beside a real product as large, since one operand is staged at twice its size.
    winograd_transform: int = 250  # Cycles for a vector of channels in one patch, coming in or going out.
    winograd_weights: int = 250  # Cycles to transform a vector of live weights.
    own_weights: int = 100  # Cycles for a block to transform a vector of weights itself, with its shorter sums.
    most_own_patches: int = (
        32  # Up to which it does, since reading four times the weights from memory would take longer.
    )
    least_direct_pixels: int = 48  # In a plane of outputs. Smaller maps fill a block only together.
    usual_block_side: int = 10  # Outputs, in two dimensions.
    least_library_pixels: int = 600  # In a weight's gradient, from which the library makes up for its reorders.
    widest_library_depthwise: int = 3  # Taps in a row, up to which it has a kernel for a depthwise weight's gradient.
    copied_terms: int = 60  # Multiply-adds in the time that it takes to copy a float.
    most_added_outputs: float = 1.3  # Times as many as a convolution has, with zeros that fill its last panel.
    restaged_vector: float = 1.6  # Multiply-adds of whole vectors in the time that it takes to stage a window's float.
    least_library_gain: float = 1.35  # Over a convolution that does so for each tap, which would fuse its neighbours.
    widest_chained: int = 128  # Elements of a key or a value, up to which a second product is chained to the first,
    least_chained: int = 256  # if there are so many queries and keys.
    least_shared_keys: int = 8  # In a thread's part of one query's sum over its values.
    library_attention_share: float = 0.6  # Of its products' rate, which the library's backward pass reaches.
    least_trimmed_keys: int = 512  # From which it repays a call to find how many of them a mask shows.
    least_amx_rows: int = 64  # From which the library's matrix unit repays a call, and an epilogue of its own.
    least_packed_rows: int = 12  # From which frozen weights are packed. Fewer rows stream them as they are.
    least_int4_rows: int = 9  # Of bfloat16. For fewer, torch's kernel unpacks its own nibbles faster.
    least_repacked_rows: int = 256  # From which a convolution's live weights are packed again in every call.


CHOICE = ChoiceTuning()


def cpu_of(site: Site, dtype: torch.dtype) -> CpuTarget:
    target = site.target if site.device.type in ("cpu", "cuda") else None
    if not isinstance(target, CpuTarget):
        raise Rejected("products are generated only for CPUs")
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Rejected("products are generated only in float32, bfloat16 and float16")
    return target


def is_worth_packing(site: Site, node: Any, rows: Extent) -> bool:
    """For a frozen weight. A saved file holds each in one form, whatever the rows of its graphs."""
    if not site.context.owns_weights:
        return hint(rows) >= CHOICE.least_packed_rows
    while is_view(node):
        node = node.all_input_nodes[0]
    return not any(user.target is aten.embedding.default for user in node.users)


def require_faster(
    target: CpuTarget, dtype: torch.dtype, rows: int, columns: int, depth: int, count: int = 1, waste: float = 1
) -> None:
    """For `count` products of these traced sizes. The generated form does `waste` times the multiplications."""
    if not target.has_libraries:
        return
    peak = count * rows * columns * depth / (2 * target.lanes)
    speed, few = library_speed(dtype, target), max(min(rows, columns), 1)
    library = peak / speed / CHOICE.library_share * (1 + CHOICE.library_rows / few)
    library += CHOICE.call + count * (rows * columns + few * depth) * dtype.itemsize * CHOICE.byte
    generated = peak * waste / fastest_tile(dtype, dtype, target).speed / CHOICE.generated_share
    if library < generated and chosen("estimate", True, [False]):
        cause = (
            f"the processor has {str(dtype).removeprefix('torch.')} dot products"
            if speed > 1
            else "a kernel would compute idle terms"
        )
        raise Rejected(f"the library should be {generated / library:.1f} times as fast, since {cause}")


def require_cheap_staging(
    site: Site, dtype: torch.dtype, rows: int, inputs: int, taps: int, outputs: int, waste: float
) -> None:
    """For a convolution that stages its pixels again for each tap. oneDNN reads whole vectors of them in place."""
    target = cpu_of(site, dtype)
    if not (target.has_libraries and site.has_onednn and dtype == torch.float32 and inputs >= target.lanes):
        return
    steps, vectors = rows * inputs * taps / 2, math.ceil(outputs / target.lanes)
    library, generated = steps * vectors + CHOICE.call, steps * (vectors + CHOICE.restaged_vector) * waste
    if CHOICE.least_library_gain * library < generated and chosen("estimate", True, [False]):
        raise Rejected("the library should be faster, since a kernel would stage each pixel often, for few outputs")


def winograd_wins(target: CpuTarget, outputs: int, patches: int, inputs: int, channels: int, frozen: bool) -> bool:
    weights, rate = inputs * channels, 2 * target.lanes * CHOICE.generated_share
    if patches <= CHOICE.most_own_patches:
        preparing = CHOICE.own_weights / target.lanes
    else:
        preparing = (0 if frozen else CHOICE.winograd_weights / target.lanes) + (36 - 9) * 4 * CHOICE.byte
    transforms = patches * (inputs + channels) * CHOICE.winograd_transform / target.lanes
    cycles = 36 * patches * weights / rate + transforms + weights * preparing
    wins = cycles < 9 * outputs * weights / rate
    return chosen("winograd", wins, [not wins])
