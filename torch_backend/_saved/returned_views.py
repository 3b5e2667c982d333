"""Results that share memory with an argument, as they do in eager."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from torch_backend._saved.domain import evaluate

UNKNOWN = "?"  # A size that depends on data.


@dataclass(frozen=True)
class ReturnedView:
    """A view of the argument at `base`, in its saved layout. Numbers may be expressions of the graph's symbols."""

    base: int
    is_whole: bool
    shape: tuple[int | str, ...]
    strides: tuple[int | str, ...]
    offset: int | str
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool

    @property
    def is_known(self) -> bool:
        return UNKNOWN not in (*self.shape, *self.strides, self.offset)

    def maker(self, symbols: Mapping[str, int]) -> Callable[[torch.Tensor], torch.Tensor]:
        """From the argument to the view."""
        if self.is_whole:
            return lambda base: base
        shape, strides = ([evaluate(n, symbols) for n in numbers] for numbers in (self.shape, self.strides))
        offset = evaluate(self.offset, symbols)

        def make(base: torch.Tensor) -> torch.Tensor:
            start = base.storage_offset() * base.itemsize // self.dtype.itemsize + offset
            if base.dtype == self.dtype:
                view = base.as_strided(shape, strides, start)
            else:
                view = base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, shape, strides)
            view = view.conj() if self.is_conj else view
            return view._neg_view() if self.is_neg else view

        return make


def moved_view(view: torch.Tensor, copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """The elements of `original` that `view` has of its dense `copy`. If no strides lead to them, `view` itself."""
    if view is copy:
        return original
    if view.dtype != copy.dtype or view.is_conj() or view.is_neg() or not view.numel():
        return view
    axes = _shared_axes(copy, original)

    def steps(distance: int) -> list[int]:
        return [distance // stride % size for size, stride, _ in axes]

    def in_original(counts: Sequence[int]) -> int:
        return sum(count * stride for count, (_, _, stride) in zip(counts, axes, strict=True))

    first, moves = steps(int(view.storage_offset())), [steps(stride) for stride in view.stride()]
    for axis, (size, _, _) in enumerate(axes):
        if first[axis] + sum((n - 1) * move[axis] for n, move in zip(view.shape, moves, strict=True)) >= size:
            return view
    return original.as_strided(view.shape, [*map(in_original, moves)], original.storage_offset() + in_original(first))


def _shared_axes(copy: torch.Tensor, original: torch.Tensor) -> list[tuple[int, int, int]]:
    """Each is a size, with its stride in either tensor. Dimensions that are contiguous in both are one axis."""
    axes: list[tuple[int, int, int]] = []
    for inner, size, stride in sorted(zip(copy.stride(), copy.shape, original.stride(), strict=True)):
        if size == 1:
            continue
        if axes and axes[-1][0] * axes[-1][2] == stride:
            axes[-1] = axes[-1][0] * size, *axes[-1][1:]
        else:
            axes.append((size, inner, stride))
    return axes
