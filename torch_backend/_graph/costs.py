"""The cost model of fusion: what it takes to compute a view again, against keeping it in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch_backend._graph.thresholds import FUSION, FusionTuning
from torch_backend._ir.expr import Expr, Reduce
from torch_backend._ir.graph import Memory
from torch_backend._ir.view import Computed, Multiplied, Read, View
from torch_backend._schedule.accesses import SHORT, cost, pace
from torch_backend._symbolic.guesses import as_guessed
from torch_backend._symbolic.index import Axis, Lookup, dot, hint, stride_along, total
from torch_backend._symbolic.layout import Shape, dense_strides, points
from torch_backend._symbolic.node import axes_of, find, replace


@dataclass(frozen=True)
class Summary:
    """A view with all that it may inline: operations and bytes read for one element, and its large inputs.

    `taps` counts its own repeated and looked-up reads. `chain` counts the nodes of its longest run of views.
    """

    strides: Shape
    ops: float
    traffic: float
    sources: frozenset[View]
    reduces: bool = False
    after_reduction: bool = False
    taps: int = 0
    chain: int = 0


def summarize(view: View, reads: Sequence[Read], memory: Memory | None, known: Mapping[View, Summary]) -> Summary:
    if isinstance(view, Multiplied):
        return Summary(memory.strides if memory else view.strides, 0, view.dtype.itemsize, frozenset())
    strides = memory.strides if memory else inherited_strides(view, reads, lambda source: known[source].strides)
    if not isinstance(view, Computed):
        return Summary(strides, 0, view.dtype.itemsize, frozenset())
    size, element = max(hint(view.numel), 1), as_guessed(view.element)
    inputs = dict.fromkeys(read.view for read in reads)
    row = [k for k, n, step in zip(view.own_indices, view.shape, strides) if step == 1 and hint(n) >= FUSION.long_row]
    ops, traffic = float(_own_ops(element, axes_of(*row)) + FUSION.tap * (len(reads) - len(inputs))), 0.0
    sources: set[View] = set()
    for source in inputs:
        share, summary = min(hint(source.numel) / size, 1), known[source]
        ops += 0 if summary.reduces else share * summary.ops
        traffic += share * (source.dtype.itemsize if summary.reduces else summary.traffic)
        if share == 1 and len(sources) < FUSION.most_sources:
            sources |= {source} if len(summary.sources) > FUSION.most_sources else {source, *summary.sources}
    follows = any(known[read.view].reduces or known[read.view].after_reduction for read in reads)
    if any(isinstance(read.view, Multiplied) for read in reads):  # It belongs to that product, whatever scales it.
        follows = False
    reduces = bool(find(Reduce, view.element))
    taps = len(reads) - len(inputs) + sum(lookup.ordered for lookup in find(Lookup, *map(as_guessed, reads)))
    before = max((known[source].chain for source in inputs if not known[source].reduces), default=0)
    chain = before + len(find(Expr, view.element))
    ops, traffic = min(ops, FUSION.most_cost), min(traffic, FUSION.most_cost)
    return Summary(strides, ops, traffic, frozenset(sources), reduces, follows, taps, chain)


def _own_ops(element: Expr, row: frozenset[Axis]) -> int:
    """What depends on one index alone, such as a weight, is hoisted or tabulated.

    Coordinates still cost a permute, unless they stay the same along a long `row`, as of a pixel's channels.
    """
    tabulated = [x for x in find(Expr, element) if not x.reads and len(x.axes) <= 1 < len(element.axes)]
    coordinates = [x for x in find(Lookup, element) if x.ordered and row <= x.axes]
    return cost(element) - cost(*tabulated) + cost(*coordinates)


def as_stored(view: View, summary: Summary) -> Summary:
    """What a view that is certain to be in memory costs its readers."""
    return Summary(summary.strides, 0, view.dtype.itemsize, summary.sources, summary.reduces)


def inherited_strides(view: View, reads: Sequence[Read], strides_of: Callable[[View], Shape]) -> Shape:
    """Where the layout is ours to choose, it follows the largest input's."""
    if not reads or not isinstance(view, Computed):
        return dense_strides(view.shape)
    read = max(reads, key=lambda read: points(read.axes))
    offset = dot(read.indices, strides_of(read.view))
    offset = replace(offset, {lookup: total(lookup.axes) for lookup in find(Lookup, offset)})  # As if it were in order.
    paces = [pace(offset, index) if isinstance(index, Axis) else 0 for index in view.own_indices]
    moving = iter(sorted((dim for dim in range(view.rank) if paces[dim]), key=lambda dim: -paces[dim]))
    return dense_strides(view.shape, [next(moving) if paces[dim] else dim for dim in range(view.rank)])


def _vector_axis(axes: Sequence[Axis]) -> Axis | None:
    return next((axis for axis in reversed(axes) if hint(axis.extent) > SHORT), axes[-1] if axes else None)


def crosses(axes: Sequence[Axis], read: Read, summary: Summary) -> bool:
    """Whether a kernel over `axes` would compute the view against the layout of its inputs, or gather them."""
    fast = _vector_axis(axes)
    if fast is None or not read.axes <= set(axes):
        return False
    resamples = any(lookup.ordered and fast in lookup.axes for lookup in find(Lookup, as_guessed(read)))
    return pace(dot(read.indices, summary.strides), fast) > SHORT or (
        resamples and summary.taps > FUSION.most_resampled_taps
    )


def scatters_rows(view: View, read: Read, summary: Summary, along: Axis) -> bool:
    """Whether `read` takes whole rows that indices choose, whose elements lie apart in the view's inputs."""
    chosen = [lookup for lookup in find(Lookup, *read.indices) if not lookup.ordered]
    if not chosen or along in axes_of(*chosen):
        return False
    own, inherited = (dot(read.indices, strides) for strides in (dense_strides(view.shape), summary.strides))
    return stride_along(own, along) == 1 and stride_along(inherited, along) != 1


def evaluations(axes: Sequence[Axis], rows: int, reads: Mapping[Read, bool], tuning: FusionTuning) -> float:
    """How often a kernel over `axes`, outermost first, computes these reads; the flag says that one is under a case."""
    total = {False: 0.0, True: 0.0}
    fast = _vector_axis(axes)
    for read, guarded in reads.items():
        in_reduction = not read.axes <= set(axes)
        if in_reduction or fast is None:
            count = rows * points(read.axes - set(axes))
        elif fast not in read.axes:
            outer = max((position + 1 for position, axis in enumerate(axes) if axis in read.axes), default=0)
            count = min(points(axes[:outer]) * tuning.lanes, points(axes))
        else:
            shared = [axis for axis in axes[axes.index(fast) + 1 :] if axis not in read.axes]  # Short, so unrolled.
            is_table = len(read.axes) == 1 and hint(fast.extent) <= tuning.table
            count = points(read.axes if is_table else [axis for axis in axes if axis not in shared])
        total[in_reduction] += min(count, hint(read.view.numel)) if guarded and read.axes >= set(axes) else count
    return max(total.values())  # Passes over one row share a cached copy, so only the busiest counts.


def cheaper_in_memory(
    view: View, summary: Summary, counts: Sequence[float], crossed: bool, is_side_output: bool, tuning: FusionTuning
) -> bool:
    """`counts` are the evaluations in each kernel that reads it, of which one may be `crossed`.

    If it `is_side_output`, the first of those kernels stores it, and no launch is added.
    """
    size = hint(view.numel)
    touched = sum(min(count, size) for count in counts)
    ops = summary.ops + tuning.after_reduction * (summary.after_reduction and len(counts) > 1)
    again = (sum(counts) - size) * ops + (touched - size) * summary.traffic * tuning.byte
    if len(counts) > 1 and summary.traffic > tuning.most_repeated_bytes:
        return True
    if is_side_output:
        return again >= touched * view.dtype.itemsize * tuning.byte and len(counts) > 1
    again += crossed * summary.taps * tuning.crossed_tap * max(counts)
    return again > (size + touched) * view.dtype.itemsize * tuning.byte + tuning.launch
