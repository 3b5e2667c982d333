"""The loop rewrites that every target runs before it chooses a tactic."""

from torch_backend._ir.kernel import Kernel
from torch_backend._schedule.order_axes import merged, ordered
from torch_backend._schedule.remove_divisions import split
from torch_backend._schedule.row_cache import with_row_caches
from torch_backend._schedule.row_passes import staged


def prepare(kernel: Kernel, row_cache_bytes: int = 0) -> Kernel:
    """The result's only `Reduce` is an `OfStoredRow`. Its axes start at 0, outermost in memory first."""
    kernel = staged(split(kernel))
    if len(kernel.stages) == 1:
        return merged(ordered(kernel))
    return merged(with_row_caches(ordered(split(kernel)), row_cache_bytes))
