"""CPU memory for large tensors. An output takes the place of an earlier one that its caller has dropped.

malloc would give fresh pages, which fault, or alternate between two blocks, which halves the cache.
"""

import ctypes
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo import guards

_KEPT = 4
_MOST_BYTES = 64 << 20  # Of one output. With `_KEPT`, this bounds what stays allocated after callers let go.
_HUGE_PAGE = 2 << 20
_ALWAYS_FRESH = 32 << 20  # From here on glibc maps new pages for every allocation.
empty = guards._empty_strided_cpu  # type: ignore[attr-defined]
view = guards._reinterpret_tensor  # type: ignore[attr-defined]
_use_count = torch._C._storage_Use_Count
_madvise = ctypes.PyDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Block:
    """Memory that outputs view. A thread owns a block from popping it off `_recent` until it puts it back."""

    def __init__(self, elements: int, dtype: torch.dtype) -> None:
        self.kind = elements, dtype
        self.base = empty_large((elements,), (1,), dtype)
        self._storage = self.base.untyped_storage()
        self._when_new = self._state()

    def is_as_new(self) -> bool:
        """Whether nothing refers to the storage, and nobody has freed, moved, shared, pinned or marked it."""
        return self._state() == self._when_new

    def _state(self) -> tuple[Any, ...]:
        storage = self._storage
        holders = _use_count(storage._cdata), sys.getrefcount(storage), weakref.getweakrefcount(storage)
        return holders, storage.data_ptr(), storage.nbytes(), storage.resizable(), len(vars(storage))


_recent: deque[_Block] = deque(maxlen=_KEPT)


def empty_large(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Fresh memory costs a fault for each page, so ask for huge ones."""
    tensor = empty(shape, strides, dtype)
    if tensor.nbytes >= _ALWAYS_FRESH and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        _madvise(start, (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return tensor


def recycled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense tensor."""
    elements = math.prod(shape)
    if elements * dtype.itemsize > _MOST_BYTES:
        return empty_large(shape, strides, dtype)
    block = None
    for _ in range(len(_recent)):  # Few calls and no context manager: a kernel has just emptied the core's caches.
        try:
            block = _recent.pop()
        except IndexError:
            break
        if block.kind == (elements, dtype) and block.is_as_new():
            break
        _recent.appendleft(block)
        block = None
    block = block or _Block(elements, dtype)
    output = view(block.base, shape, strides, 0)
    _recent.append(block)
    return output
