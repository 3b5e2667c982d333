"""Unroll a short axis, and take vectors along the next; neighbours in memory are zipped or unzipped.

for w in 0..128: for j in 0..2: out[2 * w + j] = x[j, w]
    =>  for w in 0..128 by vectors: out[2 * w :] = zip(x[0, w:], x[1, w:])

A short axis is also unrolled if gathers share their places along it, so that those are computed once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import For, Statement, band, stores_in
from torch_backend._schedule.accesses import SHORT, accesses, large, node_count, pace, scattered_by, sharing_places
from torch_backend._schedule.cpu.contiguous import contiguous
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.transpose import transpose
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.restructure import reorder, unroll
from torch_backend._symbolic.index import Axis, hint
from torch_backend._target import CpuTarget


class Interleaving(NamedTuple):
    unrolled: list[Axis]
    rest: object  # The numbers of the tactic for the other axes.


def interleave(nest: Statement, target: CpuTarget, threaded: bool) -> Plan | None:
    loops, stores = band(nest)[0], stores_in(nest)
    if len(loops) < 2 or scattered_by(stores):
        return None
    short = [loop.axis for loop in _output_axes(loops, stores) or _input_axes(loops, stores)]
    sharing = [] if short else sharing_places([loop.axis for loop in loops[:-1] if _is_short(loop)], stores)[-1:]
    short += sharing
    copies = math.prod(hint(axis.extent) for axis in short)
    if not short or copies * node_count(*stores) > TUNING.most_interleaved_nodes:
        return None

    rest = [loop.axis for loop in loops if loop.axis not in short]
    nest = reorder(nest, [*rest, *short])
    for axis in reversed(short):
        nest = unroll(nest, axis)
    if not (plan := transpose(nest, target, threaded)):
        gathers = any(pace(access.index, rest[-1]) > SHORT for access in large(accesses(stores_in(nest))))
        if copies > 2 and gathers and not sharing:
            return None  # Gathers would cost more than short rows do.
        plan = contiguous(nest, target, threaded)
    reason = f"{copies} " + (
        "gathers share their places" if sharing else "neighbouring elements are too few for a vector"
    )
    return Plan("interleave", reason, Interleaving(short, plan.numbers), plan.nest, plan.outer)


def _is_short(loop: For) -> bool:
    return isinstance(loop.longest, int) and loop.longest <= SHORT and loop.is_whole


def _output_axes(loops: Sequence[For], stores: Sequence[Store]) -> list[For]:
    """The innermost axes, while together they are short and leave a longer one."""
    count, elements = 0, 1
    while (
        count < len(loops) - 1 and _is_short(loops[-1 - count]) and elements * hint(loops[-1 - count].longest) <= SHORT
    ):
        elements *= hint(loops[-1 - count].longest)
        count += 1
    following = loops[-1 - count]
    fills = all(pace(store.index, following.axis) == elements for store in stores if store.buffer.length is None)
    return list(loops[-count:]) if count and fills and hint(following.longest) > elements else []


def _input_axes(loops: Sequence[For], stores: Sequence[Store]) -> list[For]:
    """Short axes that lie between the elements that an input's vector takes."""
    strides = [(access, pace(access.index, loops[-1].axis)) for access in large(accesses(stores))]
    return [
        loop
        for loop in loops[:-1]
        if _is_short(loop) and any(0 < pace(access.index, loop.axis) < stride <= SHORT for access, stride in strides)
    ]
