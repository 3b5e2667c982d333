"""Without a GPU, the first trace in a CUDA build of torch installs a stand-in for CUDA's device guard.

Torch 2.11 keeps that in the tracing thread's storage, so once the thread has ended, the next trace crashes.
"""

import torch


def install_device_guard() -> None:
    """The thread that calls `torch.compile` usually outlives those that serve the first calls."""
    if torch.__version__ < "2.13" and not torch.cuda.device_count():  # Counting does not start CUDA.
        torch._C._ensureCUDADeviceGuardSet()
