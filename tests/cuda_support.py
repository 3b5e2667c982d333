"""Kernels written straight in the IR, for testing the CUDA path without tracing."""

import ctypes
import os

import pytest
import torch

from torch_backend._emit.cuda import emit
from torch_backend._ir.expr import Buffer, Load, apply
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.view import reduction
from torch_backend._runtime import cuda
from torch_backend._runtime.cuda import compilers
from torch_backend._runtime.cuda.launches import Launches
from torch_backend._schedule.cuda import schedule
from torch_backend._symbolic.index import Axis
from torch_backend._symbolic.layout import flatten
from torch_backend._target import CudaTarget, target_for

DEVICE = torch.device(os.environ.get("RESTRIDE_TEST_DEVICE", "cpu"))
EMULATOR = CudaTarget(emulated=True)


def require_nvcc():
    if nvcc := compilers.find_nvcc():
        return nvcc
    reason = "nvcc was not found on PATH or under CUDA_HOME"
    pytest.fail(reason) if os.environ.get("RESTRIDE_REQUIRE_NVCC") == "1" else pytest.skip(reason)


def reader(name, shape, dtype=torch.float32):
    """Loads from a contiguous tensor."""
    return lambda *indices: Load(Buffer(name, dtype, None), flatten(indices, shape))


def kernel_of(shape, element, orders=None):
    """Writes `element(*indices)` to a contiguous "out". With `orders`, it gives one value for each permuted output."""
    axes = [Axis(f"i{n}", 0, extent) for n, extent in enumerate(shape)]
    values = element(*axes) if orders else [element(*axes)]
    stores = []
    for n, (value, order) in enumerate(zip(values, orders or [range(len(shape))])):
        index = flatten([axes[dim] for dim in order], [shape[dim] for dim in order])
        stores.append(Store(Buffer(f"out{n or ''}", value.dtype, None), index, value, None))
    return pointwise_kernel(axes, stores)


def permutation(shape, order, dtype=torch.float32):
    x = reader("x", shape, dtype)
    return kernel_of([shape[dim] for dim in order], lambda *i: x(*(i[order.index(dim)] for dim in range(len(shape)))))


def scaled_channels(b, p, length):
    x, scale = reader("x", (b, p, length)), reader("scale", (p,))
    return kernel_of((b, p, length), lambda n, c, i: x(n, c, i) * scale(c))


def softmax(shape, x, axis):
    """Over `axis` of the output, whose element at an index comes from `x(*index)`."""

    def element(*i):
        def at(r):
            return x(*i[:axis], r[0], *i[axis + 1 :])

        top = reduction("max", [shape[axis]], at)
        return apply("exp", x(*i) - top) / reduction("add", [shape[axis]], lambda r: apply("exp", at(r) - top))

    return kernel_of(shape, element)


class Compiled:
    """A kernel in the emulator, or on the GPU under RESTRIDE_TEST_DEVICE=cuda. Tensors and sizes go by name."""

    def __init__(self, kernel, device=DEVICE):
        self.kernel, self.device = kernel, device
        self.target = target_for(device) if device.type == "cuda" else EMULATOR
        self.schedule = schedule(kernel, self.target)
        self.source = emit(self.schedule)
        self.details = (ctypes.c_int64 * 3)()
        (self.launch,) = cuda.load([(self.schedule, self.source)], self.target, device)

    def __call__(self, **given):
        """The status. `self.ran` is then the variant that was chosen."""
        tensors = [given[buffer.name] for buffer in self.kernel.buffers]
        storages = [tensor.untyped_storage().to(device=self.device) for tensor in tensors]
        words = [s.data_ptr() + t.storage_offset() * t.itemsize for s, t in zip(storages, tensors)]
        words += [given[size.name] for size in self.kernel.sizes]
        words += [ctypes.addressof(self.details)] * bool(self.kernel.failures)
        launches = Launches(self.schedule, self.source)
        chosen = launches.of(launches.pack(*words))
        if self.target.emulated:
            words += [end for s in storages for end in (s.data_ptr(), s.data_ptr() + s.nbytes())]
        self.ran = chosen and self.schedule.variants[chosen.variant]
        status = self.launch(*words)
        for tensor, storage in zip(tensors, storages) if self.device.type == "cuda" else ():
            tensor.untyped_storage().copy_(storage)
        return status

    def gives(self, expected, tolerance=0, **given):
        out = torch.full(expected.shape, 77).to(expected.dtype)
        assert self(out=out, **given) == 0
        torch.testing.assert_close(out, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        return self.ran


def data(*shape, dtype=torch.float32, offset=0):
    count = torch.Size(shape).numel() + offset
    flat = torch.randn(count).to(dtype) if dtype.is_floating_point else torch.randint(0, 100, (count,)).to(dtype)
    return flat[offset:].view(shape)
