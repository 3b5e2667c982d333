"""Formulas over the rows of a tensor, for reductions and norms.

rows = RowWise(x, dims)
peak = rows.reduce("max", same, x)
rows.each(lambda x, peak: x - peak, x, peak)
"""

from collections.abc import Callable, Sequence

import torch

from torch_backend._ir.expr import Expr, iota, where
from torch_backend._ir.view import Indices, View, computed, reduction
from torch_backend._lower.formulas.elementwise import Formula, clamped, element, is_inf, opmath
from torch_backend._lower.table import Spec, dim_of
from torch_backend._symbolic.index import product

Dims = int | Sequence[int] | None


def same(x: Expr) -> Expr:
    return x


class RowWise:
    """A row is the elements that differ only along `dims` (all, for None). A value per row keeps them, with extent 1.

    Formulas get their operands broadcast and converted to `dtype`, and None for an absent one.
    """

    def __init__(self, x: View, dims: Dims, dtype: torch.dtype | None = None) -> None:
        listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
        self.dims = sorted({dim_of(dim, x.rank) for dim in listed}) if x.rank else []
        self.shape = x.shape
        self.kept = tuple(1 if dim in self.dims else extent for dim, extent in enumerate(x.shape))
        self.extents = [x.shape[dim] for dim in self.dims]
        self.length = product(self.extents)
        self.dtype = dtype or opmath(x.dtype)
        self.count = iota(self.length).to(self.dtype)

    def _formula_at(self, formula: Formula, operands: Sequence[View | None]) -> Callable[[Indices], Expr]:
        return lambda i: formula(*(None if x is None else element(x, i, self.dtype) for x in operands))

    def each(self, formula: Formula, *operands: View | None, dtype: torch.dtype | None = None) -> View:
        return computed(self.shape, dtype or self.dtype, self._formula_at(formula, operands))

    def per_row(self, formula: Formula, *operands: View | None) -> View:
        return computed(self.kept, self.dtype, self._formula_at(formula, operands))

    def reduce(self, op: str, formula: Formula, *operands: View | None) -> View:
        at = self._formula_at(formula, operands)

        def whole(row: Indices) -> Expr:
            return reduction(op, self.extents, lambda along: at(_placed(row, self.dims, along)).to(self.dtype))

        return computed(self.kept, self.dtype, whole)

    def sum(self, formula: Formula, *operands: View | None) -> View:
        return self.reduce("add", formula, *operands)

    def mean(self, formula: Formula, *operands: View | None) -> View:
        return self.per_row(lambda total: total / self.count, self.sum(formula, *operands))

    def moments(self, x: View, rough: View | None = None) -> tuple[View, View]:
        """The mean, and the sum of squared distances from it.

        The second pass also measures how far rounding moved the first one's mean. Left in, that error would
        normalize a row of one large value to 1 or -1 rather than to 0. A `rough` mean may stand in for the first pass.
        """
        rough = rough or self.mean(same, x)
        drift = self.sum(lambda x, rough: x - rough, x, rough)
        squares = self.sum(lambda x, rough: (x - rough) * (x - rough), x, rough)
        share = 1 / self.count
        mean = self.per_row(lambda rough, drift: rough + drift * share, rough, drift)

        def corrected(total: Expr, drift: Expr) -> Expr:  # The correction may have overflowed along with the total.
            return where(is_inf(total), total, clamped(total - drift * share * drift, 0, None))

        return mean, self.per_row(corrected, squares, drift)

    def _others(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if dim not in self.dims]

    def result(self, out: Spec, x: View) -> View:
        """A value per row as a result of the op, with or without the reduced dimensions."""
        if len(out.shape) == x.rank:
            return computed(out.shape, out.dtype, lambda i: x[i])
        return computed(out.shape, out.dtype, lambda i: x[_placed((0,) * x.rank, self._others(), i)])

    def spread(self, x: View | None) -> View | None:
        """An operand that lacks the reduced dimensions, as a value per row."""
        return x and x.reindexed(self.kept, lambda i: [i[dim] for dim in self._others()])


def _placed(index: Indices, dims: Sequence[int], items: Indices) -> Indices:
    replaced = dict(zip(dims, items, strict=True))
    return tuple(replaced.get(dim, item) for dim, item in enumerate(index))
