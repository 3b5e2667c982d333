"""A recurrent layer as an expression: a product whose left factor is what the step before made of its sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.expr import Expr, apply, where
from torch_backend._ir.products import Dot
from torch_backend._symbolic.index import Axis, Extent, Ix


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Dot):
    """An element of `restride.recurrence`, whose plain form is its meaning. `place` is (step, row, direction, element).

    `left` is the initial state at `over`, and `right` the weight between that and the `gate`. The `given` input and
    the `bias` move with the gate too. A `projection` has the gate for its output, and `over` for its input.
    Both kinds of weights are padded, and lie in panels of `panel_width` gates.
    """

    cell: str
    units: int
    width: int  # Of the hidden vector, which a projection makes less than `units`.
    steps: Extent
    panel_width: int
    gate: Axis
    given: Expr
    bias: Expr
    projection: Expr | None
    place: tuple[Ix, ...]

    not_children = ("steps",)

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        return summary | {"axes": summary["axes"] - {self.gate}}

    @property
    def has_memory(self) -> bool:
        """Whether it has an LSTM's cell state, whose last value comes before the first step's output."""
        return self.cell == "lstm"

    @property
    def meaning(self) -> Expr:
        raise NotImplementedError("only its nest can be interpreted, since each step reads the one before")

    def advanced(self, given: Sequence[Expr], sums: Sequence[Expr], old: Expr) -> tuple[Expr, Expr]:
        """From each gate's two terms: a unit's output, and the value that replaces the `old` one that it keeps."""
        gates = [a + b for a, b in zip(given, sums, strict=True)]
        if self.cell == "lstm":
            admit, forget, candidate, show = gates
            memory = _sigmoid(forget) * old + _sigmoid(admit) * apply("tanh", candidate)
            return _sigmoid(show) * apply("tanh", memory), memory
        if self.cell == "gru":
            candidate = apply("tanh", given[2] + _sigmoid(gates[0]) * sums[2])
            hidden = (old - candidate) * _sigmoid(gates[1]) + candidate
        else:
            hidden = apply("tanh", gates[0]) if self.cell == "rnn_tanh" else where(gates[0] < 0, 0, gates[0])
        return hidden, hidden


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))
