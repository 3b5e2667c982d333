"""The thresholds of the CPU's tactics and passes. Each changes speed, and never a result beyond a sum's last bits.

Sizes that follow from the caches, the vector width and the cores are computed where they are used.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuTuning:
    # Threads
    tasks_per_core: int = 32  # Indices of the parallel loops, so that uneven shares differ by a few percent.
    shrinking: int = 8  # Times smaller than in tracing that symbolic extents may be, and still give as many.
    rows_per_core: int = 8  # With fewer, rows are split into pieces, and not grouped into blocks.
    products_a_byte: int = 4  # Multiply-adds that take as long as moving a byte does.

    # Code size, which compile time follows
    most_cuts: int = 24  # Of one nest. Past that, the remaining cases use masks.
    least_cuts: int = 4  # However large the nest, since a pad needs as many.
    most_cut_nodes: int = 1200  # Over all the regions of a nest.
    most_copied_values: int = 128  # Among the cases of a statement. Past that, what they share is computed first.
    most_interleaved_nodes: int = 800  # Over all the unrolled copies of a short axis.
    most_cat_parts: int = 4  # Computed side by side. Each is one more stream of stores.
    most_cat_nodes: int = 400  # In a kernel whose parts are put side by side.

    # Rows
    aligned_row: int = 256  # Elements, from which a partial vector to align the rest pays.
    least_streamed_lines: int = 4  # From which it pays in a streamed row, which otherwise is seldom streamed.
    least_reversed_bytes: int = 64  # In a packed row that runs backwards, as a partial register is reversed slowly.
    least_idle_lanes: float = 0.25  # For each lane in use, from which short rows are joined.
    least_joined_blocks: int = 16  # Of joined rows, to repay filling their tables.
    least_table_reuse: int = 8  # Reads of each entry.
    least_table_cost: int = 2  # Instructions that a table must save, since reading it takes one.
    most_stack_bytes: int = 32 << 10  # Of one local buffer. A larger one goes on the heap.
    window_slack: float = 1.1  # Times the average step of ordered lookups that a window of loads allows for.
    most_window_words: int = 16  # For each lane of such a window.
    long_scattered_row: int = 64  # Elements, past which a longer axis suits a scatter's vectors no better.
    most_local_rows: int = 2  # Times L2, for a thread's own copy of the rows that a scatter updates.

    # Prefetching
    most_rows_ahead: int = 6  # For short rows that lie far apart.
    most_rows_in_a_run: int = 32  # That follow each other in the input, and so are read together.
    most_prefetched_lines: int = 12  # For one vector. More would wait for a free fill buffer.
    tile_lines_ahead: int = 2  # Cache lines, along the rows of a register tile.
    block_rows_ahead: int = 4  # In a staged block, for the operands that are not transposed.
    short_run_lines: int = 8  # A run of no more cache lines ends before its own prefetch arrives.
    lookups_ahead: int = 12  # Of a scatter, for which the rows that they choose are fetched.
    least_prefetched_share: float = 0.25  # Of L2, that an access must cover for its straight runs to be prefetched.
    least_prefetched_run: int = 4  # Prefetch distances. In a shorter run, too many prefetches fall past its end.
    gapped_step: float = 1.25  # Row lengths, from which a step leaves a gap that a prefetch must not land in.
    longest_gapped_step: int = 8  # Prefetch distances, up to which it then goes to a later row.

    # Transposes
    longest_tile_step: int = 4  # Elements between a tile's rows, such as a pixel's channels.
    most_unrolled_tile_cost: int = 6  # Instructions for each row. More would spill the tile's registers.
    least_long_row: int = 1024  # Bytes of the output, from which a staged block may be low and wide.
    long_for_its_height: int = 24  # Columns for each row, from which tiles go along the output.
    block_unit: int = 64  # Elements. A block's side is a multiple of this, so that it has whole lines of any type.
    far_block_lines: int = 16  # Cache lines in a block's row, for data that comes from memory,
    near_block_lines: int = 4  # and for data that does not.
    far_block_parts: int = 4  # A block takes one of so many parts of L2, for data that comes from memory,
    near_block_parts: int = 16  # and for data that does not.
    copied_block_width: int = 256  # Elements, where narrow ones are copied in squares of whole lines.
    long_block_bytes: int = 2048  # In a row of a low, wide block.
    least_height: int = 16  # Rows of such a block,
    most_height: int = 128
    most_narrow_height: int = 32  # and the most for 8- and 16-bit elements.

    # Reductions
    row_cache_parts: int = 4  # What two passes over a row share may take one of so many parts of L2.
    l1_bytes_a_term: int = 64  # Allowed for each element of the short rows that go through a stage together.
    l2_bytes_a_term: int = 16  # Allowed for each element of rows that a later stage reads again.
    l1_bytes_a_total: int = 32  # Allowed for each row of a block whose vectors run across the rows.
    blocks_per_core: int = 4  # With fewer such blocks, they shrink.
    float32_run: int = 32  # Terms that are summed in float32 before they join a float64 total.
    most_gathered_rows: int = 128  # The same for rows that indices choose, whose sums stay in registers that long.
    least_unrolled_sum: int = 256  # Terms along a row, from which four vectors of them share one step of the loop.
    terms_at_once: int = 4  # For each load and store of the accumulators.
    most_grouped_cost: int = 12  # Instructions of a term, past which those loads and stores no longer matter.

    # Products. Costs are in cycles of a core that starts two vector multiply-adds in each.
    most_tile_rows: int = 8  # Each has a general register for its address.
    most_tile_vectors: int = 8
    multiply_latency: int = 4
    load: float = 0.5  # Cycles for a vector or a broadcast word from L1.
    load_delay: float = 1 / 6  # Fitted: by which a load, and the panel's twice over, delays the rest of a step.
    hidden_by_a_sum: float = 1 / 16  # Fitted: of that delay, for each vector of sums.
    tile_start: int = 30  # Cycles to enter and leave a tile,
    tile_sum: float = 1.5  # and to clear and store each vector of its sums.
    aliasing_pitch: int = 256  # Words. Rows that are a multiple of this apart fall in few sets of the first cache.
    near_step: int = 64  # Words between the terms of a broadcast operand, up to which a slab of it stays in L1.
    most_work: float = 1.3  # Times the least total work, up to which a convolution is cut finer for many cores.
    last_task_wait: float = 0.25  # Of a task, for which the other threads wait on average.
    copied_vector: float = 1.5  # Cycles to load and store one,
    transposed_vector: int = 5  # or to do that with a transpose.
    copied_row: int = 2  # Cycles to start a row of a copy.
    deepest_slab: int = 512  # Terms summed in registers, so that a slab of the panel stays in L2 and errors stay small.
    least_near_slab: int = 128  # Terms. Cutting a sum finer to keep its panel in L1 costs more than it saves.
    held_share: float = 0.5  # Of L2, for an operand that a thread keeps while the other one streams past.
    far_byte: float = 0.03  # Cycles for a byte from beyond L2, most of which prefetching hides.
    exchanged_byte: float = 0.1  # Cycles for a byte of the result that is left in another core's cache.
    strided_panel: float = 0.2  # More time for tiles whose operand is spread over many pages and few cache sets.
    strided_rows: float = 0.6  # The same for the broadcast operand, of which a tile uses a part of each line.
    far_panel: float = 0.07  # More time for tiles that read their panel from L2, and so compete with the prefetches.
    most_epilogue_prefetches: int = 2  # Of an epilogue's operands, that tiles prefetch.
    task: int = 300  # Cycles to start one block.
    streamed_rows: int = 48  # Up to which a block's vectors may run along the sum.
    most_streamed_nodes: int = 40  # Of a weight's expression, which such a tile has several copies of.
    streamed_sum: float = 2.5  # Cycles to add up the lanes of one,
    streamed_start: int = 10  # and to start its tile.
    streamed_ahead: int = 8 << 10  # Bytes by which its weights are prefetched.
    most_keys: int = 192  # In one step of attention's running softmax.
    most_patches: int = 48  # In a block of Winograd's, each of which reads all the transformed weights again.
    patch_transform: int = 120  # Cycles for a vector of channels in one patch.
    weight_transform: int = 60  # Cycles for a vector of weights, where a block transforms its own.
    staged_pixel: int = 4  # Cycles to copy a vector of a pixel, or to start on a pixel.
    depthwise_run: int = 8  # Outputs in a depthwise register tile: enough to hide the latency of a multiply-add.


TUNING = CpuTuning()
