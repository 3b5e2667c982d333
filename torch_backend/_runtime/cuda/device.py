"""Launch on a GPU: on torch's current stream, with torch's allocator, and without waiting for anything."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch

from torch_backend._runtime.cuda import compilers, driver
from torch_backend._runtime.cuda.launches import Launches, pack
from torch_backend._runtime.library import Function
from torch_backend._target import CudaTarget
from torch_backend.errors import BuildError


def load(kernels: Sequence[Launches], target: CudaTarget, device: torch.device) -> list[Function]:
    index = torch.cuda.current_device() if device.index is None else device.index
    sources = {kernel.source.name: kernel.source for kernel in kernels}

    def functions(cubin: bytes, name: str) -> list[c_void_p]:
        source = sources[name]
        try:
            context = driver.context(driver.LIBRARY, index)
            return [context.function(cubin, source.function(number)) for number in range(len(source.signatures))]
        except driver.DriverError as error:
            raise BuildError(f"{error}. Check with `nvidia-smi` that the driver supports this CUDA version") from error

    loaded = dict(zip(sources, compilers.cubins(list(sources.values()), target, functions), strict=True))
    return [_launcher(kernel, loaded[kernel.source.name], index) for kernel in kernels]


def _launcher(kernel: Launches, functions: Sequence[c_void_p], index: int) -> Function:
    launch_of, pack_words, pointer_bytes = kernel.of, kernel.pack, kernel.pointer_bytes
    start, device = driver.context(driver.LIBRARY, index).launch, torch.device("cuda", index)
    names = [f"{kernel.source.function(n)} ({variant.tactic})" for n, variant in enumerate(kernel.schedule.variants)]

    def launcher(*words: int) -> int:
        if launch := launch_of(packed := pack_words(*words)):
            number, grid, threads, scratch_bytes, values = launch
            if scratch_bytes:  # Freed on return: the allocator gives it only to later work on the same stream.
                scratch = [torch.empty(count, dtype=torch.uint8, device=device) for count in scratch_bytes]
                values = pack([tensor.data_ptr() for tensor in scratch]) + values
            stream = torch._C._cuda_getCurrentRawStream(index)
            start(functions[number], names[number], grid, threads, stream, packed[:pointer_bytes] + values)
        return 0

    return launcher
