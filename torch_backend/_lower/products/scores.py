"""What attention and its gradients share: each query's score for each key, and which of them count."""

import math
from dataclasses import dataclass

import torch

from torch_backend._ir.expr import Expr, apply, const, iota, where
from torch_backend._ir.view import Indices, Inlined, View
from torch_backend._lower.formulas.draws import drawn_at
from torch_backend._lower.products.sums import summed
from torch_backend._symbolic.index import Extent, Ix
from torch_backend._symbolic.layout import Shape


@dataclass(frozen=True)
class Scores:
    """An index is of a batch, a head, a query and a key. `seed` decides what `dropout` takes."""

    q: View
    k: View
    mask: View | None
    causal: bool
    scale: float | None
    dropout: float = 0
    seed: View | None = None

    @property
    def shape(self) -> Shape:
        return *self.q.shape[:3], self.k.shape[2]

    @property
    def group(self) -> Extent:
        """How many heads share their keys and values."""
        return self.q.shape[1] // self.k.shape[1]

    def products(self, of_queries: View, of_keys: View, inline: bool = False) -> View:
        """Each row of one against each row of the other. With `inline`, every reader computes them for itself."""
        sums = summed(
            self.shape,
            of_queries.shape[3:],
            lambda i, e: (of_queries[(*i[:3], *e)], of_keys[(i[0], i[1] // self.group, i[3], *e)]),
        )
        return Inlined(sums.shape, sums.dtype, sums.at) if inline else sums  # type: ignore[attr-defined]

    def scaled(self, x: Expr) -> Expr:
        width = self.q.shape[3]
        if self.scale is not None:
            return x * self.scale
        return x * (1 / math.sqrt(width)) if isinstance(width, int) else x / apply("sqrt", iota(width).to(x.dtype))

    def score(self, products: View, i: Indices) -> Expr:
        scaled = self.scaled(products[i])
        return scaled if self.mask is None else scaled + self.mask[i[4 - self.mask.rank :]]

    def visible(self, i: Indices) -> Ix:
        return i[2] - i[3] if self.causal else 0

    def kept(self, i: Indices) -> Expr | None:
        """What dropout multiplies a weight by."""
        if self.seed is None:
            return None
        is_kept = drawn_at(self.seed, self.shape, i, 1 - self.dropout, in_pairs=False)
        return where(is_kept, const(1 / (1 - self.dropout), torch.float32), 0)

    def after_dropout(self, x: Expr, i: Indices) -> Expr:
        kept = self.kept(i)
        return x if kept is None else x * kept
