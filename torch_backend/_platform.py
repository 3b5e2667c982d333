"""Kernels are built and loaded on Linux only. Elsewhere the package imports, and says so when it is used."""

import sys

from torch_backend.errors import RestrideError

NEEDS_LINUX = "Its kernels need Linux"


def is_supported() -> bool:
    return sys.platform == "linux"


def require_supported(action: str) -> None:
    if not is_supported():
        raise RestrideError(f"restride cannot {action} on {sys.platform}. {NEEDS_LINUX}")
