"""The ops that keep `nn.LSTM`, `nn.GRU` and `nn.RNN` whole. A `cell` is named as torch's function for it is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

_library = torch.library.Library("restride", "FRAGMENT")


def _define(name: str, signature: str, eager: Any, fake: Any) -> Any:
    _library.define(name + signature)
    _library.impl(name, eager, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    return getattr(torch.ops.restride, name).default


def plain_recurrence(
    cell: str,
    inputs: Sequence[Tensor],
    initial: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    projections: Sequence[Tensor],
) -> Tensor:
    """One layer's outputs, as [step, row, direction, unit]. Zeros fill those that a projection shortens.

    An LSTM's last cell state comes before them, as one more step. Its first follows the hidden vector in `initial`.
    Each list has a member for each direction, or none.
    The `inputs` are [step, row, gate], already multiplied by their weights. The second direction runs backwards.
    """
    directions = []
    for n, (steps, weight) in enumerate(zip(inputs, weights, strict=True)):
        state, outputs, width = initial[n], [], weight.shape[1]
        for given in steps.flip(0) if n else steps:
            sums = linear(state[:, :width], weight, biases[n] if biases else None)
            state = _advance(cell, given, sums, state, projections[n] if projections else None)
            outputs.append(pad(state[:, :width], (0, len(weight) // GATES[cell] - width)))
        memory = [state[:, width:]] if cell == "lstm" else []
        directions.append(torch.stack(memory + (outputs[::-1] if n else outputs)))
    return torch.stack(directions, 2)


def _advance(cell: str, given: Tensor, sums: Tensor, state: Tensor, projection: Tensor | None) -> Tensor:
    if cell == "lstm":
        admit, forget, candidate, show = (given + sums).chunk(4, 1)
        memory = forget.sigmoid() * state[:, -forget.shape[1] :] + admit.sigmoid() * candidate.tanh()
        hidden = show.sigmoid() * memory.tanh()
        return torch.cat([hidden if projection is None else linear(hidden, projection), memory], 1)
    if cell == "gru":
        reset, update, _ = (given + sums).sigmoid().chunk(3, 1)
        candidate = (given.chunk(3, 1)[2] + reset * sums.chunk(3, 1)[2]).tanh()
        return (state - candidate) * update + candidate
    return (given + sums).tanh() if cell == "rnn_tanh" else (given + sums).relu()


def _outputs(cell: str, inputs: Sequence[Tensor], initial: Tensor, *_: Any) -> Tensor:
    steps, rows, gates = inputs[0].shape
    return initial.new_empty((steps + 1 if cell == "lstm" else steps, rows, len(inputs), gates // GATES[cell]))


def _eager_layers(
    cell: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], has_biases: bool, layers: int, both_ways: bool
) -> list[Tensor]:
    """Torch's own op in inference, for `x` of [step, row, element]."""
    initial = states if cell == "lstm" else states[0]
    results = getattr(torch, cell)(x, initial, parameters, has_biases, layers, 0.0, False, both_ways, False)
    return [result.contiguous() for result in results]


def _results(cell: str, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    directions = 2 if rest[-1] else 1
    return [x.new_empty((*x.shape[:2], directions * states[0].shape[2])), *(x.new_empty(s.shape) for s in states)]


recurrence = _define(
    "recurrence",
    "(str cell, Tensor[] inputs, Tensor initial, Tensor[] weights, Tensor[] biases, Tensor[] projections) -> Tensor",
    plain_recurrence,
    _outputs,
)
recurrent_layers = _define(
    "recurrent_layers",
    "(str cell, Tensor x, Tensor[] states, Tensor[] parameters, bool has_biases, int layers, bool both_ways)"
    " -> Tensor[]",
    _eager_layers,
    _results,
)
