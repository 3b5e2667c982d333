"""`explain`: what the compiler did with a function."""

from torch_backend._report.explain import explain

__all__ = ["explain"]
