"""Kernels over [B, P, L] with operands that depend on P alone, such as a batch norm's statistics.

    small    L <= 1024: a block takes several rows, and a vector may cross rows, so 7x7 maps fill their warps
    medium   L <= 2048: two blocks share a row; grid (2P, B)
    large    grid (B x L in blocks, P), so that a block sees one channel
    channels last, [B, P]: a thread keeps its channels' operands in registers and strides over B

Where L is symbolic, all three classes are built and each launch picks one.
"""

from torch_backend._ir.loops import If, Kind, assign, block
from torch_backend._schedule.cuda.contiguous import ThreadShare, flat, output_lanes, scalars
from torch_backend._schedule.cuda.mapping import Position, coalesce, let, looped, pin, to_grid
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._schedule.cuda.variant import Assumptions, CudaVariant
from torch_backend._schedule.cuda.vectors import most_points
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.node import axes_of, substitute
from torch_backend._symbolic.ranges import ceil_div, ceil_divide, negative
from torch_backend._target import CudaTarget


def broadcast(variant: CudaVariant, target: CudaTarget) -> list[CudaVariant]:
    axes, operands = variant.kernel.outer, {axes_of(load.index) for load in variant.kernel.loads}
    by_row = len(axes) in (2, 3) and frozenset(axes[-2:-1]) in operands
    by_column = len(axes) == 2 and frozenset(axes[-1:]) in operands
    if not (by_row or by_column):
        return []
    lanes = output_lanes(variant)
    if lanes == 1:
        return [scalars(variant, "broadcast", "one element at a time: the output is not aligned")]
    classes = (_large, _medium) if by_row else (_channels_last,)
    found = [result for mapped in classes if (result := mapped(Assumptions(variant), lanes))]
    if found and not found[-1].requires:
        return found
    return [*found, flat(variant, lanes, "broadcast", "small: a block takes several rows")]


def _large(assumed: Assumptions, lanes: int) -> CudaVariant | None:
    *batch, channel, row = assumed.kernel.outer
    conditions = [row.extent - TUNING.medium_row - 1, TUNING.grid_y - channel.extent]
    if any(map(negative, conditions)) or not assumed.divides(lanes, row.extent):
        return None
    assumed.require(*conditions)
    vectors = coalesce(assumed, [*batch, row], lanes, assign(assumed.kernel.stores))
    nest = looped([(channel, Kind.GPU_BLOCK)], to_grid(vectors, TUNING.threads))
    numbers = ThreadShare(TUNING.threads, lanes)
    return assumed.variant(tactic="broadcast", reason="large: a block sees one channel", numbers=numbers, nest=nest)


def _medium(assumed: Assumptions, lanes: int) -> CudaVariant | None:
    *batch, channel, row = assumed.kernel.outer
    conditions = [row.extent - TUNING.small_row - 1, TUNING.medium_row - row.extent]
    conditions += [TUNING.grid_y - axis.extent for axis in batch]
    if any(map(negative, conditions)) or not assumed.divides(lanes, row.extent):
        return None
    assumed.require(*conditions)
    longest = row.extent if isinstance(row.extent, int) else TUNING.medium_row
    numbers = ThreadShare(TUNING.warp * ceil_div(longest, 2 * lanes * TUNING.warp), lanes)
    half, thread = Axis("half", 0, 2 * channel.extent), Axis("thread", 0, numbers.threads)
    vectors = coalesce(assumed, [row], lanes, substitute(assign(assumed.kernel.stores), {channel: half // 2}))
    loops = [*((axis, Kind.GPU_BLOCK) for axis in (*batch, half)), (thread, Kind.GPU_THREAD)]
    nest = looped(loops, pin(vectors, half % 2 * numbers.threads + thread))
    return assumed.variant(tactic="broadcast", reason="medium: two blocks share a row", numbers=numbers, nest=nest)


def _channels_last(assumed: Assumptions, lanes: int) -> CudaVariant | None:
    """Each repeat covers a multiple of `lanes` rows, so it ends on a whole vector and a thread's channels recur."""
    rows, channel = assumed.kernel.outer
    total = rows.extent * channel.extent
    repeats = min(TUNING.channel_repeats, most_points(assumed.kernel) // (2 * lanes))
    if repeats < 2 or hint(rows.extent) < repeats * lanes:
        return None
    if not (assumed.assume_divides(lanes, channel.extent) or assumed.assume_divides(lanes, total)):
        return None
    first = Axis("first", 0, ceil_divide(rows.extent, repeats * lanes) * lanes)
    repeat, row = Axis("repeat", 0, repeats), Position("row", 0, rows.extent)
    chunk = coalesce(assumed, [first, channel], lanes, block()).axis
    body = let(row, first + repeat * first.extent, substitute(assign(assumed.kernel.stores), {rows: row}))
    in_range = If(total // lanes - 1 - chunk - repeat * chunk.extent, body, block())
    vectors = coalesce(assumed, [first, channel], lanes, looped([(repeat, Kind.UNROLLED)], in_range))
    reason = f"channels last: a thread keeps its operands for {repeats} rows"
    numbers = ThreadShare(TUNING.threads, lanes, repeats)
    return assumed.variant(tactic="broadcast", reason=reason, numbers=numbers, nest=to_grid(vectors, numbers.threads))
