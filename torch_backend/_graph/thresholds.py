"""The thresholds of fusion and its cost model. A cost is in ops: arithmetic operations on one element."""

from dataclasses import dataclass, replace

from torch_backend._target import CpuTarget, Target


@dataclass(frozen=True)
class FusionTuning:
    lanes: int = 16  # Elements of a vector. A value hoisted out of a row is still computed in a whole one.
    table: int = 4096  # Elements of the longest axis whose values the tactics tabulate.
    long_row: int = 32  # Elements, from which a value that is hoisted out of a row costs next to nothing.
    byte: float = 3  # Ops for a byte to or from memory, which are more where vectors are wider.
    launch: int = 400_000  # Ops for one more kernel, with its allocation.
    tap: int = 3  # Ops for one more load of the same input, as in a stencil.
    crossed_tap: int = 16  # Ops for a tap or a lookup against the input's layout: a gather, or a tile of its own.
    most_resampled_taps: int = 2  # Of a view that is computed inside a resize, where each becomes a gather.
    after_reduction: int = 24  # Ops to compute elsewhere what follows a reduction: another pass over its input.
    most_repeated_bytes: int = 8  # Read again for one element. Else each layer would add up all earlier residuals.
    most_cost: int = 1000  # Ops or bytes that a view counts as. A value used twice doubles them at each level.
    most_nodes: int = 600  # In a kernel. This limit and the next nine keep compile time linear in the graph's size.
    most_depth: int = 100  # Levels of an expression.
    most_index_depth: int = 24  # Levels of an index.
    most_gathers: int = 2  # Of gathers of a view, past which it is stored. Each multiplies the cases of the next.
    most_repeated_ops: int = 256  # Copied into a kernel that reads one view at several indices.
    long_chain: int = 100  # Nodes in a run of views, each computed from the last. A mask or a position code has fewer.
    most_chain_copies: int = 4  # Kernels that may each compute the end of a long chain.
    most_uses: int = 64  # Reads of one view in a kernel.
    most_sources: int = 16  # Large inputs remembered for a view, by which its siblings are found.
    most_of_a_region: float = 0.9  # Of a stored view's elements, up to which only those that are read are computed.
    siblings: int = 8  # Kernels searched for one with the same axes and inputs, to fuse horizontally.
    stagings: int = 2  # Times that a product's operand is computed, since threads and blocks each stage their own.
    most_products: int = 4  # In a kernel, as for the gates of an LSTM.
    deepest_expansion: int = 64  # Terms of a product that a depthwise convolution computes for itself,
    near_share: float = 0.25  # if its result takes more than this share of the last cache.
    most_live: int = 256  # Buffers in use at once in a run's arena, so that placing them stays quick.
    held_bytes: int = 1 << 20  # Of a tensor that a run may keep for longer than it is needed.
    least_part: int = 1 << 15  # Elements of a long reduction, below which a part is not worth a task.
    run: int = 64  # Adjacent elements that one task keeps together, so that it reads whole cache lines.
    columns_a_task: int = 512  # Of a reduction across rows.
    parts_a_worker: int = 8  # Of a long reduction, for each core or multiprocessor, so that they finish together.
    least_part_steps: int = 4  # Along an axis for each part, from which it is the axis that is divided.
    few_cores: int = 2  # Up to which a scatter's columns and a product's outputs are enough to share.
    least_scattered_part: int = 1 << 13  # Elements of a scatter's updates, below which a part is not worth a task.
    most_copied_share: float = 0.25  # Of those elements, that all the copies of its result may have.
    least_sorted_chunk: int = (
        1 << 13
    )  # Entries of a scatter that one task sorts, so that each bucket gets a run of them.
    product_block: int = 64  # Outputs along a side of a block that reads its operands few enough times.
    least_product_depth: int = 512  # Terms in a part of a product's sum, so that adding up the parts costs little.
    least_product_part: int = 1 << 19  # Multiply-adds of a block, below which a part is not worth a task.
    products_a_load: int = 16  # Multiply-adds that take as long as an operand's element takes to arrive.


FUSION = FusionTuning()
# From the data sheets of the A100 and the H100, and not from timings.
CUDA_FUSION = FusionTuning(
    lanes=1 << 30,  # Every thread computes all that its elements need, so nothing is hoisted,
    table=0,  # and nothing is tabulated.
    byte=8,
    launch=40_000_000,  # About three microseconds.
    crossed_tap=64,  # Each lane of a warp then fetches a sector of its own.
    after_reduction=32,
)


def fusion_tuning(target: Target) -> FusionTuning:
    if not isinstance(target, CpuTarget):
        return CUDA_FUSION
    return replace(FUSION, lanes=target.lanes, table=target.table_length, byte=FUSION.byte * (target.lanes / 16) ** 0.5)
