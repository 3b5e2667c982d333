"""CPU memory for large tensors. An output takes the place of an earlier one that its caller has dropped.

malloc would give fresh pages, which fault, or alternate between two blocks, which halves the cache.
"""

import ctypes
import mmap
from collections import deque
from collections.abc import Sequence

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

# Each entry has a size and a type, a tensor that no caller sees, and its StorageImpl. A storage whose Python
# object was ever made counts as in use for good, so one that was resized or shared through it never comes back.
# A thread owns an entry from popping it until it puts it back.
_recent: deque[tuple[int, torch.dtype, torch.Tensor, int]] = deque(maxlen=_KEPT)


def empty_large(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Fresh memory costs a fault for each page, so ask for huge ones."""
    tensor = empty(shape, strides, dtype)
    if tensor.nbytes >= _ALWAYS_FRESH and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        _madvise(start, (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return tensor


def recycled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, elements: int) -> torch.Tensor:
    """A dense tensor of that many `elements`."""
    if elements * dtype.itemsize > _MOST_BYTES:
        return empty_large(shape, strides, dtype)
    entry = None
    for _ in range(len(_recent)):  # Few calls and no context manager: a kernel has just emptied the core's caches.
        try:
            entry = _recent.pop()
        except IndexError:
            break
        if entry[0] == elements and entry[1] is dtype and _use_count(entry[3]) == 1:
            break
        _recent.appendleft(entry)
        entry = None
    if entry is None:
        base = empty_large((elements,), (1,), dtype)
        entry = elements, dtype, base, torch._C._storage_address(base)  # type: ignore[attr-defined]
    output = view(entry[2], shape, strides, 0)
    _recent.append(entry)
    return output
