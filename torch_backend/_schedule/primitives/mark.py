"""Primitives that change only how a loop runs."""

from collections.abc import Sequence

from torch_backend._ir.expr import Load
from torch_backend._ir.loops import For, Kind, Prefetch, Statement, block, each_loop
from torch_backend._symbolic.index import Axis


def bind(nest: Statement, axis: Axis, kind: Kind, lanes: int = 1) -> Statement:
    """Run the loop on threads, on blocks, or unrolled by the compiler."""
    return each_loop(nest, axis, lambda loop: For(axis, loop.start, loop.stop, loop.longest, kind, lanes, loop.body))


def vectorize(nest: Statement, axis: Axis, lanes: int) -> Statement:
    """Its iterations must be independent, but for their updates of an accumulator."""
    return bind(nest, axis, Kind.VECTOR, lanes)


def prefetch(nest: Statement, axis: Axis, places: Sequence[Load], level: int) -> Statement:
    """Start each iteration by fetching `places` into the cache of that `level`."""
    fetches = [Prefetch(place.buffer, place.index, level) for place in places]
    return each_loop(nest, axis, lambda loop: loop.around(block(*fetches, loop.body)))
