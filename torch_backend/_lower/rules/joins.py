"""Ops that take each element from one of several places: cat, a view written over a base, a triangle."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from torch_backend._ir.expr import Expr, cases, const, inside
from torch_backend._ir.view import Assembled, Indices, Part, View, computed
from torch_backend._lower.formulas.elementwise import as_type
from torch_backend._lower.rules.creation import zeros
from torch_backend._lower.rules.views import from_front, reshaped, without
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import Extent, Ix
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import maximum

_MOST_CASES = 8  # Every consumer that a cat is fused into repeats its code for each operand.


@lowers(aten.cat)
def cat(out: Spec, operands: Sequence[View], dim: int = 0) -> View:
    dim = dim_of(dim, len(out.shape))
    # An operand of shape (0,) may have the wrong rank.
    operands = [x for x in operands if x.rank == len(out.shape) and x.shape[dim] != 0]
    if not operands:
        return zeros(out)
    starts = list(accumulate((x.shape[dim] for x in operands), initial=0))

    def part(x: View, start: Extent) -> Part:
        return Part(as_type(x, out.dtype), lambda i: with_item(i, dim, i[dim] + start))

    def among(first: int, stop: int, i: Indices) -> Expr:
        if stop - first == 1:
            return operands[first][with_item(i, dim, i[dim] - starts[first])].to(out.dtype)
        middle = (first + stop) // 2
        return cases(i[dim] - starts[middle], among(middle, stop, i), among(first, middle, i))

    if len(operands) > _MOST_CASES:
        return Assembled(out.shape, out.dtype, list(map(part, operands, starts)))
    return computed(out.shape, out.dtype, lambda i: among(0, len(operands), i))


@lowers(aten.stack)
def stack(out: Spec, operands: Sequence[View], dim: int = 0) -> View:
    shape = with_item(out.shape, dim_of(dim, len(out.shape)), 1)
    return cat(out, [reshaped(x, shape) for x in operands], dim)


@lowers(aten.slice_scatter)
def slice_scatter(
    out: Spec,
    base: View,
    x: View,
    dim: int = 0,
    start: Extent | None = None,
    end: Extent | None = None,
    step: Extent = 1,
) -> View:
    dim = dim_of(dim, base.rank)
    first = maximum(from_front(start or 0, base.shape[dim]), 0)

    def at(i: Indices) -> Expr:
        k = i[dim] - first
        written = cases(-(k % step), x[with_item(i, dim, k // step)].to(out.dtype), base[i])
        return inside(k, 0, x.shape[dim] * step, written, base[i])

    return base if x.shape[dim] == 0 else computed(out.shape, out.dtype, at)


@lowers(aten.select_scatter)
def select_scatter(out: Spec, base: View, x: View, dim: int, position: Extent) -> View:
    dim = dim_of(dim, base.rank)
    return slice_scatter(out, base, reshaped(x, with_item(base.shape, dim, 1)), dim, position)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(out: Spec, base: View, x: View, offset: Extent = 0, rows: int = 0, columns: int = 1) -> View:
    rows, columns = dim_of(rows, base.rank), dim_of(columns, base.rank)

    def at(i: Indices) -> Expr:
        written = x[(*without(i, rows, columns), i[rows] - maximum(-offset, 0))].to(out.dtype)
        return inside(i[columns] - i[rows], offset, offset + 1, written, base[i])

    return computed(out.shape, out.dtype, at)


@lowers(aten.diag_embed)
def diag_embed(out: Spec, x: View, offset: Extent = 0, rows: int = -2, columns: int = -1) -> View:
    return diagonal_scatter(out, zeros(out), x, offset, rows, columns)


@lowers(aten.slice_backward)
def slice_backward(out: Spec, grad: View, shape: Shape, dim: int, start: Extent, end: Extent, step: Extent) -> View:
    return slice_scatter(out, zeros(out), grad, dim, start, end, step)


@lowers(aten.select_backward)
def select_backward(out: Spec, grad: View, shape: Shape, dim: int, position: Extent) -> View:
    return select_scatter(out, zeros(out), grad, dim, position)


@lowers(aten.diagonal_backward)
def diagonal_backward(out: Spec, grad: View, shape: Shape, offset: Extent, rows: int, columns: int) -> View:
    return diagonal_scatter(out, zeros(out), grad, offset, rows, columns)


@lowers(aten.tril)
def tril(out: Spec, x: View, diagonal: Extent = 0) -> View:
    return computed(out.shape, out.dtype, lambda i: cases(diagonal - _diagonal_of(i), x[i], const(0, x.dtype)))


@lowers(aten.triu)
def triu(out: Spec, x: View, diagonal: Extent = 0) -> View:
    return computed(out.shape, out.dtype, lambda i: cases(_diagonal_of(i) - diagonal, x[i], const(0, x.dtype)))


def _diagonal_of(i: Indices) -> Ix:
    return i[-1] - i[-2]
