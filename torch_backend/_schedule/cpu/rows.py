"""What every CPU tactic ends in: branch-free runs of vectors along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_backend._ir.expr import Apply, Check, Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Body, Span, Vectors
from torch_backend._schedule.accesses import SHORT, bytes_moved, scattered_by, unconditional
from torch_backend._schedule.cpu.packed import packed
from torch_backend._schedule.cut import cut
from torch_backend._symbolic.index import Axis, Div, Index, Lookup, Pick, divide_exactly, hint, stride_along
from torch_backend._symbolic.node import Node, substitute
from torch_backend._symbolic.ranges import ceil_divide, minimum
from torch_backend._target import LINE_BYTES, CpuTarget

_LONG_ROW = 256  # Elements that repay a partial vector to align them.


@dataclass(frozen=True)
class Plan:
    """`setup`, then `body` inside `loops`, which are independent of each other's results."""

    tactic: str
    reason: str
    setup: Body
    loops: tuple[Span, ...]
    body: Body


def outgrows_caches(stores: Sequence[Store], target: CpuTarget) -> bool:
    return hint(bytes_moved(stores)) >= target.last_cache_bytes


def blocked(span: Span, size: int) -> tuple[list[Span], Span]:
    """A loop over blocks of `size`, unless one block is enough, and the span of a block."""
    if isinstance(span.longest, int) and span.longest <= size:
        return [], span
    block = Axis(f"{span.axis.name}b{size}", 0, ceil_divide(span.longest, size))
    start = span.start + block * size
    return [Span.whole(block)], Span(span.axis, start, minimum(start + size, span.stop), size)


def row(span: Span | None, stores: Sequence[Store], soon: Sequence[Load] = ()) -> Body:
    """The stores along `span`, or once if there is none. `soon` is prefetched along the way."""
    if not stores:
        return ()
    if span is None:
        return (Vectors(None, (), tuple((store,) for store in stores), {}),)
    return cut([span], stores, lambda spans, stores: _region(spans[0], stores, soon))


def _region(span: Span, stores: Sequence[Store], soon: Sequence[Load]) -> Body:
    if span.stop - span.start == 1:
        return row(None, [substitute(store, {span.axis: span.start}) for store in stores])
    if statements := packed(span, stores):
        return statements
    statement = vectors(span, stores, soon)
    return (replace(statement, aligns=_needs_aligning(span, statement.groups[0][0])),)


def _needs_aligning(span: Span, store: Store) -> bool:
    """A store that straddles cache lines takes twice as long, and cannot be streamed."""
    if store.buffer.length is not None or store.buffer.dtype.itemsize < 4 or scattered_by([store]):
        return False
    if stride_along(store.index, span.axis) != 1 or hint(span.stop - span.start) < _LONG_ROW:
        return False
    first = substitute(store.index, {span.axis: span.start}) * store.buffer.dtype.itemsize
    return divide_exactly(first, LINE_BYTES) is None


def vectors(span: Span, stores: Sequence[Store], soon: Sequence[Load], *also_moving: Axis) -> Vectors:
    nodes = unconditional(stores)
    movable = (node for node in nodes if isinstance(node, Apply | Load | Check | Lookup | Pick | Div))
    hoisted = tuple(node for node in movable if node.axes.isdisjoint((span.axis, *also_moving)) and not _is_size(node))
    groups = [group for run in neighbours(stores, span.axis) for group in _zipped(run, span.axis)]
    unzipped: dict[Load, tuple[int, int]] = {}
    for run in neighbours([node for node in nodes if isinstance(node, Load)], span.axis):
        count = run[-1].index - run[0].index + 1
        unzipped |= {load: (load.index - run[0].index, count) for load in run if len(run) > 1}
    return Vectors(span, hoisted, tuple(groups), unzipped, tuple(soon))


def _is_size(node: Node) -> bool:
    return isinstance(node, Index) and node.fixed


def neighbours(items: Sequence[Any], axis: Axis) -> list[list[Any]]:
    """Runs of accesses, in memory order, that lie within one short stride of each other."""
    runs: list[list[Any]] = []
    for item in items:
        stride = stride_along(item.index, axis)
        reach = abs(stride) if isinstance(stride, int) and abs(stride) <= SHORT else 0
        for run in runs if reach > 1 else ():
            gaps = [item.index - other.index for other in run]
            if run[0].buffer is item.buffer and all(isinstance(gap, int) and 0 < abs(gap) < reach for gap in gaps):
                run.insert(sum(gap > 0 for gap in gaps), item)
                break
        else:
            runs.append([item])
    return runs


def _zipped(run: list[Store], axis: Axis) -> list[tuple[Store, ...]]:
    return [tuple(run)] if len(run) == stride_along(run[0].index, axis) else [(store,) for store in run]
