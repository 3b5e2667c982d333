"""Frozen weights that the graph widens. They are kept in panels as narrow as they came, and widened in the kernel."""

from typing import Any

import torch

from torch_backend._ir.expr import Expr, Reduce
from torch_backend._ir.view import Computed, Read, View
from torch_backend._lower.dequantized import as_view, by_group, group_length, varies
from torch_backend._lower.library.site import Site
from torch_backend._lower.products.packing import by_column
from torch_backend._ops.codes import pack_table
from torch_backend._symbolic.index import dot, hint
from torch_backend._symbolic.layout import flatten, linear_form
from torch_backend._symbolic.node import find, replace, rewrite
from torch_backend._symbolic.ranges import ceil_div


def frozen_source(site: Site, x: View) -> Any:
    """`x` as a `Strided` with a node for its tensor, if it is a view of a frozen one."""
    read = x[x.own_indices]
    if not isinstance(read, Read) or (node := site.freezer.node_of(read.view)) is None:
        return None
    form = linear_form(flatten(read.indices, read.view.shape), x.own_indices)
    if form is None or not all(isinstance(n, int) and n >= 0 for n in (*x.shape, *form[0], form[1])):
        return None
    strides, offset = form
    # A read that a pad or a cat guards may reach past its tensor.
    is_inside = hint(offset + dot([n - 1 for n in x.shape], strides)) < hint(read.view.numel)
    return (node, x.shape, strides, offset) if is_inside else None


def empty_panels(source: Any, width: int, terms: int = 1) -> torch.Tensor:
    """What tracing would give for them."""
    node, (outputs, *taps, inputs), *_ = source
    return node.meta["val"].new_empty((ceil_div(outputs, width), *taps, ceil_div(inputs, terms), width, terms))


def table_in_panels(site: Site, table: View, width: int) -> View | None:
    """If it is frozen."""
    if (source := frozen_source(site, table)) is None:
        return None
    return by_column(site.freezer.once(pack_table, (source, width), {}, empty_panels(source, width)))


def widened_from_panels(site: Site, weight: View, width: int) -> View:
    """A `weight` of [output, *taps, input] that is computed from frozen tensors, with those in panels."""

    def opened(node: Any) -> Expr | None:
        is_elementwise = isinstance(node, Read) and type(node.view) is Computed and not find(Reduce, node.view.element)
        return node.view.at(node.indices) if is_elementwise else None

    own, packed = weight.own_indices, {}
    value = rewrite(weight[own], opened, again=True)
    for read in find(Read, value):
        table = as_view(weight.shape, read)
        length = group_length(table)
        is_matrix = varies(table, [0]) and varies(table, range(1, weight.rank))
        # A table that is repeated for each tap would grow.
        if is_matrix and hint(weight.numel) // length <= hint(read.view.numel):
            if panels := table_in_panels(site, by_group(table, length), width):
                packed[read] = panels[(*own[:-1], own[-1] // length)]
    return as_view(weight.shape, replace(value, packed))
