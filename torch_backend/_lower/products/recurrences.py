"""The steps of a recurrent layer, in one direction or both, as one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_backend._ir.expr import Expr, cases, const
from torch_backend._ir.recurrence import Recurrence
from torch_backend._ir.view import Assembled, Indices, Inlined, Part, View
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.choice import cpu_of
from torch_backend._lower.products.packing import by_column, stored
from torch_backend._ops.weights import pack_weight
from torch_backend._symbolic.index import Axis, Ix
from torch_backend._symbolic.ranges import ceil_div
from torch_backend.errors import Rejected

_PANEL_VECTORS = 4  # So many sums hide the latency of a multiply-add, even in a single row.
_ZERO = const(0, torch.float32)


def recurrent_steps(
    site: Site,
    cell: str,
    inputs: Sequence[View],
    initial: View,
    weights: Sequence[View],
    biases: Sequence[View],
    projections: Sequence[View],
) -> View:
    panel_width = _PANEL_VECTORS * cpu_of(site, initial.dtype).lanes
    (steps, rows, _), (directions, _, elements), (gates, width) = inputs[0].shape, initial.shape, weights[0].shape
    if not (isinstance(gates, int) and isinstance(width, int) and isinstance(elements, int)):
        raise Rejected("the layer's width is symbolic")
    units, first = (elements - width, 1) if cell == "lstm" else (width, 0)
    nodes: Any = site.node.args
    weights, projections = ([_in_panels(site, node, panel_width) for node in nodes[n]] for n in (3, 5))
    term, gate = Axis("term", 0, elements), Axis("gate", 0, ceil_div(gates, panel_width) * panel_width)

    def at(i: Indices) -> Expr:
        step, row, direction, _ = i

        def either(views: Sequence[View], *index: Ix) -> Expr:
            return cases(-direction, views[0][index], views[-1][index])

        left, right = initial[direction, row, term], either(weights, gate, term)
        given, bias = either(inputs, step - first, row, gate), either(biases, gate) if biases else _ZERO
        projection = either(projections, gate, term) if projections else None
        layer = cell, units, width, steps, panel_width
        return Recurrence((term,), left, right, torch.float32, *layer, gate, given, bias, projection, tuple(i))

    shape = (first + steps, rows, directions, units)
    return Assembled(shape, torch.float32, [Part(Inlined(shape, torch.float32, at), lambda i: i)])


def _in_panels(site: Site, node: fx.Node, width: int) -> View:
    """Every step reads it, which repays packing a live one in each call. Zeros fill the last panel."""
    weight = site.values[node]
    outputs, inputs = weight.shape
    shape = (ceil_div(outputs, width), inputs, width, 1)
    if site.freezer.holds(node):
        example = node.meta["val"].new_empty(shape)
        return by_column(site.freezer.once(pack_weight, (node, (0, 1), width, 1), {}, example))

    def at(i: Indices) -> Expr:
        output = i[0] * width + i[2]
        return cases(outputs - 1 - output, weight[output, i[1]], _ZERO)

    return by_column(stored(site, shape, torch.float32, at))
