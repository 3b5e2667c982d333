"""`explain`: what the compiler did with a function."""

from torch_backend._report.session import explain

__all__ = ["explain"]
