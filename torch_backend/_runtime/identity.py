"""What compiled code is tied to: the restride and torch that made it, and the processor that it was tuned for."""

import functools
import hashlib
import platform
import sys
from pathlib import Path

import torch

from torch_backend._runtime.toolchain import folder_digest, headers_digest
from torch_backend._target import cpu_info


@functools.cache
def builder() -> str:
    """Stored code is used only where this is the same."""
    sources = folder_digest(Path(__file__).resolve().parents[1], "*.py")
    digest = hashlib.sha256((headers_digest() + sources).encode())
    versions = f"torch {torch.__version__} ({torch.version.git_version[:12]})"
    return f"restride {digest.hexdigest()[:24]}, {versions}, {sys.platform} {platform.machine()}"


@functools.cache
def processor() -> str:
    return f"{cpu_info('vendor_id')} {cpu_info('flags', 'Features')}"
