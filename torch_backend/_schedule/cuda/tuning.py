"""The thresholds of the CUDA tactics. They follow from the hardware's limits, and none has been timed on a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CudaTuning:
    # What every architecture has.
    warp: int = 32  # Threads; also the number of shared-memory banks.
    bank_bytes: int = 4  # A narrower element still takes a whole slot of a tile.
    vector_bytes: int = 16  # The widest load or store.
    sector_bytes: int = 32  # The least that memory transfers.
    line_bytes: int = 128  # An L1 cache line.
    shared_bytes: int = 48 << 10  # What a block may declare.
    grid_y: int = 65535  # Blocks along the grid's second dimension.
    immediate: int = 1 << 19  # Elements. An instruction holds an offset below this.

    threads: int = 256  # In a block: several blocks then fit a multiprocessor.
    unrolled_nodes: int = 2400  # In a thread's code, which bounds its registers and its build time.
    near_stride: int = 2  # Elements. Up to this step, a warp still uses half of each sector.
    scalar_repeats: int = 4  # Elements a thread without vectors, to keep 16 bytes in flight. Twice that if narrow.
    scalar_nodes_factor: int = 8  # A copy without vectors has its own indices, and counts as this many.

    branch_saving: int = 32  # Instructions that a branch must skip to beat predication.
    branch_share: int = 4  # It must also skip one in so many of all the instructions.
    load_cost: int = 4  # Instructions that a load counts as in that saving.
    most_hoisted_tests: int = 32  # In the guard of a load that is staged, since each becomes a case again.
    branch_depth: int = 3  # Nested branches, each of which doubles the code.
    branch_candidates: int = 4  # Conditions tried at each depth, which bounds the time to schedule.

    small_row: int = 1024  # Elements: one block's float32 vectors. A broadcast packs shorter rows into blocks.
    medium_row: int = 2048  # Elements: two blocks' float32 vectors.
    channel_repeats: int = 4  # Rows for which a thread reuses channels-last operands.

    large_tile: int = 64 * 64  # Elements: 16 a thread.
    large_tile_bytes: int = 8  # Staged for each element. With more, too few blocks fit a multiprocessor.
    small_tile: int = 32 * 32  # Elements: 4 a thread.
    tile_side: int = 64  # Elements: 16 threads' float32 vectors. Halved where that saves much padding,
    least_tile_saving: int = 8  # which is one element for so many of the side's length.
    tile_sides: int = 3  # With more, a side is too short to fill a sector.
    long_side: int = 512  # Elements. From this length a last, partial tile wastes little, so a side stops growing.

    team_threads: int = 512  # In a block of a reduction, which leaves each thread 128 registers.
    busy_threads: int = 1024  # What a multiprocessor needs to hide the latency of memory.
    waves: int = 4  # Times that the blocks which share a row may fill the device, to even out their ends.
    row_lanes: int = 4  # Rows a thread. Each has its own accumulators and shuffles.
    resident_elements: int = 32  # A thread's part of a row that stays in registers between stages.
    pass_elements: int = 16  # A thread's part of one pass over a longer row.
    pass_repeats: int = 4  # Loads of one operand that a pass keeps in flight.
    float32_passes: int = 16  # A longer running sum is kept in float64, to stay as accurate as eager.
    grown_row: int = 1024  # Elements. A symbolic row of this length gets a larger team,
    growth: int = 4  # if it is also so many times as long as in tracing.
    grown_row_hint: int = 8192  # Elements that this larger team is sized for.


TUNING = CudaTuning()
