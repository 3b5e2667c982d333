"""What passes and rules ask of ranges: the proofs of `index.py`, and the operations that are built on them."""

from torch_backend._symbolic.index import Extent, Ix, bounds, decide, floor_divide, negative, nonnegative, pick, reduced  # noqa: F401


def maximum(a: Ix, b: Ix) -> Ix:
    return b if nonnegative(b - a) else pick(a - b, a, b)


def minimum(a: Ix, b: Ix) -> Ix:
    return b if nonnegative(a - b) else pick(b - a, a, b)


def ceil_divide(x: Ix, divisor: Extent) -> Ix:
    return floor_divide(x + divisor - 1, divisor)


def ceil_div(x: int, divisor: int) -> int:
    """`ceil_divide` for sizes as traced."""
    return -(-x // divisor)
