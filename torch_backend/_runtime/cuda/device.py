"""Launch on a GPU: on torch's current stream, with torch's allocator, and without waiting for anything."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch

from torch_backend._runtime.cuda import compilers, driver
from torch_backend._runtime.cuda.launches import Launches
from torch_backend._runtime.cuda.runs import Argument, launcher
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
    return [DeviceKernel(kernel, loaded[kernel.source.name], index) for kernel in kernels]


class DeviceKernel:
    """A call launches it. `joined` makes one call of several."""

    def __init__(self, launches: Launches, functions: Sequence[c_void_p], index: int) -> None:
        self.launches, self.functions, self.index = launches, functions, index
        own = [(word, 0) for word in range(launches.argument_bytes // 8)]
        self._alone = self.joined([(self, own)])

    def __call__(self, *words: int) -> int:
        return self._alone(*words)

    def joined(self, kernels: Sequence[tuple["DeviceKernel", Sequence[Argument]]]) -> Function:
        return launcher([(x.launches, x.functions, arguments) for x, arguments in kernels], self.index)
