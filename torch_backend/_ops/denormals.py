"""`torch.set_flush_denormal` also governs Python's own arithmetic, and so the compiler's."""

import contextlib
import sys
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def keeping_denormals() -> Iterator[None]:
    """A tiny constant then reaches the kernel, which flushes it or not as its caller's mode says."""
    flushes = sys.float_info.min / 2 == 0
    if flushes:
        torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if flushes:
            torch.set_flush_denormal(True)
