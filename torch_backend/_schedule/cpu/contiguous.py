"""Vectors along the output's unit stride. It claims anything: awkward accesses become gathers.

Operands that stay the same along a row are hoisted out of it (broadcast), and coordinates that depend on one
axis go in a table (resample).
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._choices import chosen
from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Statement, band, stores_in
from torch_backend._schedule.accesses import SHORT, accesses, large, pace, repeating, scattered_by
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.precompute import precompute
from torch_backend._schedule.cpu.rows import vectorize_rows
from torch_backend._schedule.cpu.stream import outgrows_caches
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.restructure import reorder, split
from torch_backend._symbolic.index import Axis, Lookup, hint, product, stride_along
from torch_backend._symbolic.node import axes_of, find, substitute
from torch_backend._target import PAGE_BYTES, CpuTarget


class RowOrder(NamedTuple):
    piece: int  # Elements of a row that make one task for a thread, or 0 for whole rows.
    run: tuple[Axis, int] | None  # So many rows along this axis are adjacent in the input, and are read together.
    rows_ahead: int  # The prefetch distance, for input rows that lie far apart.


def contiguous(nest: Statement, target: CpuTarget, threaded: bool) -> Plan:
    loops, stores = band(nest)[0], stores_in(nest)
    if not loops:
        return Plan("contiguous", "there is one element", None, nest, ())
    *outer, across = axes = [loop.axis for loop in loops]
    scattered = _scattered_rows(loops, stores)
    numbers = _numbers(loops, stores, scattered, target, threaded)
    soon = [substitute(load, {outer[-1]: outer[-1] + numbers.rows_ahead}) for load in scattered]

    nest = precompute(nest, axes, target)
    if numbers.piece:
        nest, pieces = split(nest, across, numbers.piece)
        outer += pieces
    if numbers.run:
        following, count = numbers.run
        nest, runs = split(nest, following, count)
        outer = [*(new for axis in outer for new in (runs if axis is following else [axis])), following]
        nest = reorder(nest, outer)
    return Plan(*_name(axes, stores), numbers, vectorize_rows(nest, target, across, soon), outer)


def _numbers(
    loops: Sequence[For], stores: Sequence[Store], scattered: Sequence[Load], target: CpuTarget, threaded: bool
) -> RowOrder:
    *outer, row = loops
    length, scatters = max(hint(row.longest), 1), scattered_by(stores)
    few_rows = hint(product(loop.longest for loop in outer)) < TUNING.rows_per_core * target.cores
    piece = target.l1_bytes // 8 if threaded and few_rows and not repeating([row.axis], stores) else 0
    # Reading a page of the input at a time makes the stores jump, which only streamed ones can afford.
    if len(scattered) == 1 and scattered[0].dtype.itemsize >= 4 and outgrows_caches(stores, target) and not scatters:
        count = min(PAGE_BYTES // (length * scattered[0].dtype.itemsize), TUNING.most_rows_in_a_run)
        following = [loop.axis for loop in outer[:-1] if pace(scattered[0].index, loop.axis) == length]
        if following and count > 1:
            return RowOrder(piece, (following[0], count), 1)
    ahead = min(PAGE_BYTES // (4 * length) + 1, TUNING.most_rows_ahead)
    return RowOrder(piece, None, chosen("rows ahead", ahead, [1, 2 * ahead]) if scattered else 0)


def _scattered_rows(loops: Sequence[For], stores: Sequence[Store]) -> list[Load]:
    """The inputs whose rows are short and far apart, so that the hardware's prefetcher cannot follow them."""
    if len(loops) < 2 or hint(loops[-2].longest) <= SHORT:  # It follows a few rows as separate streams.
        return []
    down, across, length = loops[-2].axis, loops[-1].axis, hint(loops[-1].longest)
    loads = [access for access in large(accesses(stores)) if isinstance(access, Load) and not find(Lookup, access)]
    rows = [load for load in loads if stride_along(load.index, across) == 1]
    return [load for load in rows if length * load.dtype.itemsize < PAGE_BYTES and pace(load.index, down) > 2 * length]


def _name(axes: Sequence[Axis], stores: Sequence[Store]) -> tuple[str, str]:
    if any(lookup.ordered for lookup in find(Lookup, *stores)):
        return "resample", "source coordinates depend on one axis each"
    if any(axes_of(load.index) and not set(axes) <= axes_of(load.index) for load in find(Load, *stores)):
        return "broadcast", "an operand repeats along an axis of the output"
    return "contiguous", "inputs are read in the output's order"
