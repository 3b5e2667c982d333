"""What compiled code is tied to: the restride and torch that made it, and the processor that it was tuned for."""

import functools
import hashlib
import platform
import sys
from pathlib import Path

import torch

from torch_backend._runtime.toolchain import folder_digest, headers_digest
from torch_backend._target import cpu_info

# Of all that a saved model's kernels and programs rely on: the classes that its builds pickle, the functions that its
# programs call by name, and the runtime library. Raise it when one of those changes, or a fault in kernels is fixed.
_KERNEL_INTERFACE = 2


def kernel_interface() -> str:
    """A saved model's builds are used only where this is the same."""
    return f"{_KERNEL_INTERFACE} {sys.platform} {platform.machine()}"


def torch_build() -> str:
    return f"{torch.__version__} ({torch.version.git_version[:12]})"


@functools.cache
def builder() -> str:
    """Cached code is used only where this is the same."""
    sources = folder_digest(Path(__file__).resolve().parents[1], "*.py")
    digest = hashlib.sha256((headers_digest() + sources).encode())
    return f"restride {digest.hexdigest()[:24]}, torch {torch_build()}, {sys.platform} {platform.machine()}"


@functools.cache
def processor() -> str:
    return f"{cpu_info('vendor_id')} {cpu_info('flags', 'Features')}"
