"""Variants of a kernel for what its traced sizes suggest, chosen at launch with no Dynamo guard.

Under `dynamic=True` even an image's 3 channels are a symbol, which hides a short axis from the tactics.
Only such sizes are fixed in a variant, or else those of short rows; long extents stay symbolic in every one.

for p in 0..s0: for c in 0..s1: ...    =>    if s1 == 3: { for p in 0..s0: for c in 0..3: ... } else: as before

A kernel with guesses, such as that a resize's ratio is whole, gets one more variant in which they all hold.
"""

import functools

from torch_backend._ir.expr import Expr, Reduce, apply
from torch_backend._ir.kernel import Kernel
from torch_backend._ir.view import is_unrolled, reduction, unrolled
from torch_backend._schedule.accesses import SHORT, accesses, large, pace, sharing_places
from torch_backend._schedule.prepare import prepare
from torch_backend._symbolic.guesses import Guess, as_guessed, assuming, without_guesses
from torch_backend._symbolic.index import Extent, Size, grouped, hint
from torch_backend._symbolic.node import Node, axes_of, find, replace, rewrite, substitute

_RAGGED_VECTORS = 4


def variants(kernel: Kernel, lanes: int = 1) -> list[tuple[dict[Size, int], Kernel]]:
    """Each kernel with the values that sizes must have for it. The last is the general one."""
    general = _for_short_sizes(without_guesses(kernel), lanes)
    if not (guesses := find(Guess, kernel)):
        return general
    sizes, guessed = _for_short_sizes(assuming(rewrite(kernel, _unrolled_window, again=True), guesses), lanes)[0]
    return [(dict.fromkeys(guesses, 0) | sizes, guessed), *general]


def _for_short_sizes(kernel: Kernel, lanes: int) -> list[tuple[dict[Size, int], Kernel]]:
    short: dict[Size, int] = {}
    if any(size.hint <= max(2 * SHORT, _RAGGED_VECTORS * lanes) for size in kernel.sizes):
        prepared = prepare(kernel)
        short = _short_sizes(prepared) or _ragged_sizes(prepared, lanes)
    return [(short, rewrite(replace(kernel, short), _unrolled, again=True)), ({}, kernel)] if short else [({}, kernel)]


def _unrolled(node: Node) -> Expr | None:
    """A reduction that has turned out to be short, as it would have been lowered."""
    if not isinstance(node, Reduce) or node.upto is not None or not is_unrolled([a.extent for a in node.over]):
        return None
    extents = [axis.extent for axis in node.over]
    return reduction(node.op, extents, lambda index: substitute(node.value, dict(zip(node.over, index, strict=True))))


def _unrolled_window(node: Node) -> Expr | None:
    """A reduction over a window that is guessed to be short, as a static one would have been lowered."""
    if not isinstance(node, Reduce) or node.upto is not None or not find(Guess, *node.over):
        return None
    taps = unrolled([as_guessed(axis.extent) for axis in node.over]) or ()
    terms = [substitute(node.value, dict(zip(node.over, tap, strict=True))) for tap in taps]
    return functools.reduce(functools.partial(apply, node.op), terms).to(node.dtype) if terms else None


def _short_sizes(kernel: Kernel) -> dict[Size, int]:
    extents: list[Extent] = []
    everything = accesses(kernel.stores)
    for access in large(everything):
        extents += [axis.extent for axis in axes_of(access.index) if pace(access.index, axis) <= SHORT]
    for access in everything:
        extents += [stride for atoms, stride in grouped(access.index).items() if atoms]
    extents += [axis.extent for axis in sharing_places(kernel.outer, kernel.stores)]
    sizes = find(Size, *(extent for extent in extents if 0 < abs(hint(extent)) <= SHORT))
    return {size: size.hint for size in kernel.sizes if size in sizes and size.hint <= 2 * SHORT}


def _ragged_sizes(kernel: Kernel, lanes: int) -> dict[Size, int]:
    """Those of rows that end within a few vectors of `lanes`, part of the way through one, such as 7 x 7 maps."""
    rows = [
        axis.extent
        for x in large(accesses(kernel.stores))
        for axis in axes_of(x.index)
        if 0 < pace(x.index, axis) <= SHORT
    ]
    sizes = find(Size, *(row for row in rows if hint(row) % lanes and hint(row) < _RAGGED_VECTORS * lanes))
    return {size: size.hint for size in kernel.sizes if size in sizes and size.hint < _RAGGED_VECTORS * lanes}
