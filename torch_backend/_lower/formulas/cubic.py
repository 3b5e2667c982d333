"""The weights of cubic convolution at a distance `d`. `a` is their slope at a distance of 1."""

from torch_backend._ir.expr import Expr

USUAL, ANTIALIASED = -0.75, -0.5  # Eager's values of `a`.


def near(d: Expr, a: float = USUAL) -> Expr:
    """Up to a distance of 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def far(d: Expr, a: float = USUAL) -> Expr:
    """From 1 to 2."""
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a


def near_slope(d: Expr) -> Expr:
    return (3 * (USUAL + 2) * d - 2 * (USUAL + 3)) * d


def far_slope(d: Expr) -> Expr:
    return (3 * USUAL * d - 10 * USUAL) * d + 8 * USUAL
