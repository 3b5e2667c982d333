"""The memory of a loaded model: a few large mappings, divided into the file's blocks."""

import contextlib
import itertools
import mmap
from collections.abc import Mapping

import torch

from torch_backend._target import LINE_BYTES


def zeroed_blocks(sizes: Mapping[str, int], is_filled: bool) -> dict[str, torch.Tensor]:
    """Rows of bytes. A page takes no memory until it is written. If all will be, huge ones are quicker."""
    starts = [0, *itertools.accumulate(size + -size % LINE_BYTES for size in sizes.values())]
    region = mmap.mmap(-1, max(starts[-1], 1), flags=mmap.MAP_PRIVATE)
    if is_filled:
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)

    def block(start: int, size: int) -> torch.Tensor:
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start)

    return {name: block(start, size) for start, (name, size) in zip(starts, sizes.items(), strict=False)}
