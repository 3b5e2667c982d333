"""What the generated Python calls: allocation, views, and turning a kernel's status into an exception."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from torch_backend._ir.expr import Failure
from torch_backend._runtime import allocation, conform


def empty_on(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def tracked_view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def bounds(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Failures:
    """Raises what a kernel's status stands for, with the details that the kernel left at `address`."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        self._failures = failures
        self._details = (ctypes.c_int64 * 3)()
        self.address = ctypes.addressof(self._details)

    def __call__(self, status: int) -> None:
        if status < 0:
            raise MemoryError("restride: a kernel could not allocate its working memory")
        failure = self._failures[status - 1]
        raise failure.kind(failure.message.format(*self._details))


NAMES: dict[str, Any] = {
    "empty": allocation.empty,
    "empty_large": allocation.empty_large,
    "recycled": allocation.recycled,
    "empty_on": empty_on,
    "view": allocation.view,
    "tracked_view": tracked_view,
    "size_of": conform.size_of,
    "misjudged": conform.misjudged,
    "as_traced": conform.as_traced,
    "of_traced_shape": conform.of_traced_shape,
    "with_traced_strides": conform.with_traced_strides,
    "bounds": bounds,
}
