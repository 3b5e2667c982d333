"""What compiled code is tied to: the restride and torch that made it, and the processor that it was tuned for."""

import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

import torch

from torch_backend._runtime.toolchain import headers_digest
from torch_backend._target import cpu_info


@functools.cache
def builder() -> str:
    """Stored code is used only where this is the same."""
    package, digest = Path(__file__).resolve().parents[1], hashlib.sha256(headers_digest().encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(os.fsencode(path.relative_to(package)) + b"\0" + path.read_bytes() + b"\0")
    versions = f"torch {torch.__version__} ({torch.version.git_version[:12]})"
    return f"restride {digest.hexdigest()[:24]}, {versions}, {sys.platform} {platform.machine()}"


@functools.cache
def processor() -> str:
    return f"{cpu_info('vendor_id')} {cpu_info('flags', 'Features')}"
