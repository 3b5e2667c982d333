"""Shapes and strides."""

from collections.abc import Sequence

from torch_backend._symbolic.index import Axis, Extent, Ix, dot, grouped, hint, product
from torch_backend._symbolic.ranges import floor_divide

Shape = tuple[Extent, ...]


def indices_over(shape: Sequence[Extent], prefix: str) -> tuple[Ix, ...]:
    """A loop axis for each extent, and 0 for a unit one: unit axes never reach the scheduler."""
    return tuple(0 if extent == 1 else Axis(f"{prefix}{n}", 0, extent) for n, extent in enumerate(shape))


def only_axes(indices: Sequence[Ix]) -> tuple[Axis, ...]:
    return tuple(index for index in indices if isinstance(index, Axis))


def points(axes: Sequence[Axis] | frozenset[Axis]) -> int:
    """How many iterations a nest over `axes` had in tracing."""
    return hint(product(hint(axis.extent) for axis in axes))


def dense_strides(shape: Sequence[Extent], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with dimensions in `order` from the outermost."""
    strides: list[Extent] = [1] * len(shape)
    step: Extent = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def stride_order(strides: Sequence[Extent]) -> tuple[int, ...]:
    """Dimensions from the largest stride to the smallest."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -hint(strides[dim])))


def same_strides(shape: Sequence[Extent], a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return all(x == y or extent == 1 for extent, x, y in zip(shape, a, b, strict=True))


def is_dense(shape: Sequence[Extent], strides: Sequence[Extent]) -> bool:
    return same_strides(shape, strides, dense_strides(shape, stride_order(strides)))


def flatten(indices: Sequence[Ix], shape: Sequence[Extent]) -> Ix:
    return dot(indices, dense_strides(shape))


def unflatten(position: Ix, shape: Sequence[Extent]) -> tuple[Ix, ...]:
    indices = []
    for extent in reversed(shape[1:]):
        above = floor_divide(position, extent)
        indices.append(position - above * extent)
        position = above
    return (0 if shape[0] == 1 else position, *reversed(indices)) if shape else ()


def linear_form(offset: Ix, indices: Sequence[Ix]) -> tuple[Shape, Extent] | None:
    """The strides and the start that give `offset` from `indices`, if there are any."""
    groups = grouped(offset)
    strides = tuple(groups.pop((index,), 0) if isinstance(index, Axis) else 0 for index in indices)
    start = groups.pop((), 0)
    return None if groups else (strides, start)
