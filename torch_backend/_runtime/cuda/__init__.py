"""Build and load CUDA kernels, for a device or for the emulator."""

from collections.abc import Sequence

import torch

from torch_backend._emit.cuda import CudaSource
from torch_backend._ir.schedule import Schedule
from torch_backend._runtime.cuda import device as on_device
from torch_backend._runtime.cuda import emulator
from torch_backend._runtime.cuda.launches import Launches
from torch_backend._runtime.library import Function
from torch_backend._target import CudaTarget


def load(compiled: Sequence[tuple[Schedule, CudaSource]], target: CudaTarget, device: torch.device) -> list[Function]:
    """A launcher for each kernel. Raises BuildError."""
    if not compiled:
        return []
    kernels = [Launches(schedule, source) for schedule, source in compiled]
    return emulator.load(kernels) if target.emulated else on_device.load(kernels, target, device)
