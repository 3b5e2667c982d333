"""Tensors as functions from an index to a value. Lowering builds these; fusion decides which reach memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_backend._ir.expr import Expr, Reduce, apply, identity
from torch_backend._symbolic.index import Extent, Ix, hint, product
from torch_backend._symbolic.layout import Shape, indices_over, only_axes
from torch_backend._symbolic.node import substitute

Indices = tuple[Ix, ...]
Reader = Callable[[Indices], Expr]
_UNROLLED = 4  # A reduction of this few terms is plain arithmetic, which fuses with anything.
_UNROLLED_WINDOW = 27  # 5 x 5, and 3 x 3 x 3.
_MOST_LINKS = 32  # Views of views that a read passes through, one call inside another.


@dataclass(eq=False)
class View:
    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Extent:
        return product(self.shape)

    @property
    def own_indices(self) -> Indices:
        return indices_over(self.shape, "i")

    def __getitem__(self, indices: Sequence[Ix]) -> Expr:
        """The element at `indices`, which must be in range wherever the result is used."""
        assert len(indices) == self.rank
        return Read(self, tuple(0 if extent == 1 else index for index, extent in zip(indices, self.shape, strict=True)))

    def reindexed(self, shape: Sequence[Extent], index: Callable[[Indices], Sequence[Ix]]) -> View:
        return Reindexed(tuple(shape), self.dtype, self, index)

    def broadcast(self, shape: Sequence[Extent]) -> View:
        return self if self.shape == tuple(shape) else self.reindexed(shape, lambda i: i[len(i) - self.rank :])

    @functools.cached_property
    def derived(self) -> dict[Any, Any]:
        """What rules have made of this one, and that another op may need again."""
        return {}

    def __str__(self) -> str:
        return f"{type(self).__name__}{list(self.shape)}"

    __repr__ = __str__


@dataclass(eq=False, repr=False)
class Stored(View):
    """Already in memory: an input of the graph, or the result of an eager call."""


@dataclass(eq=False, repr=False)
class Reindexed(View):
    """The elements of `source` at other indices. It costs nothing, and is never stored."""

    source: View
    index: Callable[[Indices], Sequence[Ix]]

    def __getitem__(self, indices: Sequence[Ix]) -> Expr:
        assert len(indices) == self.rank
        return self.source[self.index(tuple(0 if n == 1 else i for i, n in zip(indices, self.shape, strict=True)))]

    @functools.cached_property
    def links(self) -> int:
        return 1 + self.source.links if isinstance(self.source, Reindexed) else 1


@dataclass(eq=False, repr=False)
class Computed(View):
    """`at` gives one element. Fusion calls it, later and maybe many times, so it must be pure."""

    at: Callable[[Indices], Expr]

    @functools.cached_property
    def element(self) -> Expr:
        """The value at the view's own axes."""
        return self.at(self.own_indices)


@dataclass(eq=False, repr=False)
class Multiplied(Computed):
    """Each element is one of `products.py`. It has these `strides` if it is stored and nothing asks for others."""

    strides: Shape


@dataclass(eq=False, repr=False)
class Inlined(View):
    """A formula inside a rule. A read of it is the formula itself, so it is never stored."""

    at: Callable[[Indices], Expr]

    def __getitem__(self, indices: Sequence[Ix]) -> Expr:
        return self.at(tuple(0 if n == 1 else i for i, n in zip(indices, self.shape, strict=True)))


@dataclass(eq=False, repr=False)
class HostScalar(Inlined):
    """A float, or a CPU tensor of rank 0 beside CUDA tensors. Eager treats it as a number."""


@dataclass(frozen=True)
class Part:
    """For each index of `source`, its element goes to `place(index)`.

    With `combine`, it joins what is there by that op. Only lookups may send two elements to one place.
    """

    source: View
    place: Callable[[Indices], Sequence[Ix]]
    combine: str | None = None


@dataclass(eq=False, repr=False)
class Assembled(View):
    """Written to memory part by part, in order: a scatter over a copy, or a cat of many tensors."""

    parts: list[Part] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Read(Expr):
    """An element of a view, until fusion makes it a load or puts the view's own expression in its place."""

    view: View
    indices: Indices

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.view.dtype

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"reads": True}


def computed(shape: Sequence[Extent], dtype: torch.dtype, at: Callable[[Indices], Expr]) -> View:
    """A view whose elements are `at(index)`, rounded or wrapped to `dtype`."""
    return Computed(tuple(shape), dtype, lambda i: at(i).to(dtype))


def shortened(view: View) -> View:
    """A long chain of views of one tensor as a single link, with the indices of all the links composed."""
    if not isinstance(view, Reindexed) or view.links <= _MOST_LINKS:
        return view
    own = view.own_indices
    read = view[own]
    assert isinstance(read, Read)

    def index(i: Indices) -> list[Ix]:
        given = {axis: k for axis, k in zip(own, i, strict=True) if axis != 0}
        return [substitute(k, given) for k in read.indices]

    return read.view.reindexed(view.shape, index)


def in_memory(x: View) -> View:
    """A contiguous copy that fusion cannot inline."""
    return Assembled(x.shape, x.dtype, [Part(x, lambda i: i)])


def is_unrolled(extents: Sequence[Extent]) -> bool:
    return all(isinstance(n, int) for n in extents) and 0 < hint(product(extents)) <= _UNROLLED


def unrolled(extents: Sequence[Extent]) -> list[Indices] | None:
    """Every index of a window, in order, if it is static and short."""
    static = [extent for extent in extents if isinstance(extent, int)]
    if len(static) == len(extents) and 0 < math.prod(static) <= _UNROLLED_WINDOW:
        return list(itertools.product(*map(range, static)))
    return None


def reduction(op: str, extents: Sequence[Extent], at: Callable[[Indices], Expr]) -> Expr:
    """`at(index)` combined over `extents`. Give a view one of these at most, and read other views for more."""
    if is_unrolled(extents):
        terms = [at(index) for index in itertools.product(*(range(hint(n)) for n in extents))]
        start = [identity(op, terms[0].dtype)] if op == "add" else []  # A sum of -0.0 is +0.0.
        return functools.reduce(lambda a, b: apply(op, a, b), start + terms).to(terms[0].dtype)
    over = indices_over(extents, "r")
    value = at(over)
    if 0 in extents:
        return identity(op, value.dtype)
    return Reduce(op, only_axes(over), value, None) if only_axes(over) else value


def scan(op: str, extent: Extent, upto: Ix, at: Callable[[Ix], Expr]) -> Expr:
    """`at(0)` to `at(upto)` combined, in order."""
    over = indices_over([extent], "r")
    return Reduce(op, only_axes(over), at(over[0]), upto) if only_axes(over) else at(0)
