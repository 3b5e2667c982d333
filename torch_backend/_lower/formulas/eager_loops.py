"""Which of eager's loops computes an element. Some ops' vector and scalar loops give different answers at a NaN."""

import platform

import torch

from torch_backend._ir.expr import Expr, const, iota
from torch_backend._ir.view import Indices
from torch_backend._lower.table import Spec
from torch_backend._symbolic.index import product
from torch_backend._symbolic.layout import flatten

_MOST_FOR_ONE_THREAD = 32768  # ATen's GRAIN_SIZE. Beyond it, each thread has a remainder of its own.
_VECTORS_PER_STEP = 2


def vector_bytes(has_avx512_form: bool = False) -> int:
    """Only some of eager's CPU kernels are built for AVX-512."""
    if has_avx512_form and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return 64
    return 16 if platform.machine() in ("aarch64", "arm64") else 32


def in_vector_loop(out: Spec, i: Indices, has_avx512_form: bool = False) -> Expr:
    """The CPU's scalar loop takes the remainder of a contiguous tensor, and CUDA's formula is the scalar one."""
    if out.device.type != "cpu":
        return const(False, torch.bool)
    count, step = product(out.shape), _VECTORS_PER_STEP * vector_bytes(has_avx512_form) // out.dtype.itemsize
    if not isinstance(count, int):
        return iota(count) >= step
    if count < step or count % step == 0 or count > _MOST_FOR_ONE_THREAD:
        return const(count >= step, torch.bool)
    return iota(flatten(i, out.shape)) < count - count % step
