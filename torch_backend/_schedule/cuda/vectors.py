"""Find how wide vectors can be, and join a thread's adjacent accesses into them.

A thread with the points w = 4t, ..., 4t + 3:  x[4t], x[4t + 1], x[4t + 2], x[4t + 3]  =>  one 128-bit load.

That needs aligned pointers, and sizes that are multiples of 4. What held in tracing is assumed.
"""

from collections.abc import Sequence
from typing import Any

from torch_backend._ir.expr import Buffer, Expr
from torch_backend._ir.loops import Assign
from torch_backend._schedule.accesses import Access, large, node_count, pace
from torch_backend._schedule.cuda.thread_code import FALSE, Fetch, Holds, Lane, Put, holds, split_constant
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._schedule.cuda.variant import Assumptions
from torch_backend._symbolic.index import Axis, Ix, grouped, hint, product
from torch_backend._symbolic.layout import unflatten
from torch_backend._symbolic.node import Node, find, replace, substitute


def widest_lanes(
    assumed: Assumptions, axes: Sequence[Axis], items: Sequence[Access], most: int, ragged: bool = False
) -> int:
    """The widest run of `axes`, flattened, that each of `items` can move as a vector. `ragged` may cross rows."""
    if not (assumed.speculative and axes and items):
        return 1
    lanes = min(most, lanes_of(items), power_of_two_below(hint(product(axis.extent for axis in axes))))
    while lanes > 1 and not all(_is_vector(assumed, item.index, axes, lanes, ragged) for item in items):
        lanes //= 2
    return lanes


def _is_vector(assumed: Assumptions, index: Ix, axes: Sequence[Axis], lanes: int, ragged: bool) -> bool:
    if assumed.divides(lanes, axes[-1].extent):
        axes = axes[-1:]
    elif not ragged:
        return False
    extents = [axis.extent for axis in axes]
    start = Axis("probe", 0, product(extents) // lanes) * lanes
    first, last = (substitute(index, dict(zip(axes, unflatten(start + n, extents)))) for n in (0, lanes - 1))
    return last - first == lanes - 1 and assumed.divides(lanes, *grouped(first).values())


def join_loads(assumed: Assumptions, code: Assign) -> Assign:
    lanes: dict[Fetch, Lane] = {}
    for run in _runs(assumed, find(Fetch, code)):
        whole = Fetch(run[0].buffer, run[0].index, run[0].guard, len(run))
        lanes |= {fetch: Lane(whole, number) for number, fetch in enumerate(run) if len(run) > 1}
    return replace(code, lanes)


def join_stores(assumed: Assumptions, code: Assign) -> Assign:
    puts = [put for put in dict.fromkeys(code.stores) if isinstance(put, Put) and put.guard is not FALSE]
    order = {put: number for number, put in enumerate(puts)}  # Where a scatter hits one place twice, the last wins.
    runs = sorted(_runs(assumed, puts), key=lambda run: order[run[0]])
    joined = [Put(x.buffer, x.index, x.value, x.combine, x.guard, tuple(y.value for y in rest)) for x, *rest in runs]
    return Assign(tuple(joined))


def _runs(assumed: Assumptions, items: Sequence[Any]) -> list[list[Any]]:
    """Fetches or puts, grouped into aligned runs of adjacent elements."""
    families: dict[tuple[Buffer, Ix, Any], dict[int, Any]] = {}
    for item in items:
        base, offset = split_constant(item.index)
        families.setdefault((item.buffer, base, item.guard), {})[offset] = item
    runs = []
    for (buffer, _, _), family in families.items():
        for offset in sorted(family):
            if offset in family:
                width = _width(assumed, buffer, family, offset) if assumed.speculative and buffer.length is None else 1
                runs.append([family.pop(offset + lane) for lane in range(width)])
    return runs


def _width(assumed: Assumptions, buffer: Buffer, family: dict[int, Any], offset: int) -> int:
    width = TUNING.vector_bytes // buffer.dtype.itemsize
    while width > 1:
        complete = all(offset + lane in family for lane in range(width))
        if complete and assumed.assume_divides(width, *grouped(family[offset].index).values()):
            assumed.aligned[buffer] = max(assumed.aligned.get(buffer, 0), width * buffer.dtype.itemsize)
            break
        width //= 2
    return width


def join_guards(assumed: Assumptions, code: Assign) -> Assign:
    """4t - 64 >= 0, ..., 4t - 61 >= 0 are all t - 16 >= 0, so the accesses under them can be joined."""
    families: dict[Ix, list[Holds]] = {}
    for test in find(Holds, code):
        families.setdefault(split_constant(test.condition)[0], []).append(test)
    common: dict[Holds, Expr] = {}
    for base, tests in families.items():
        groups = grouped(base)
        sizes = [n for n in (16, 8, 4, 2) if n <= len(tests) and assumed.divides(n, *groups.values())]
        if sizes and assumed.assume_divides(n := sizes[0], *groups.values()):
            scaled = sum(factor // n * product(atoms) for atoms, factor in groups.items())
            common |= {test: holds(scaled + split_constant(test.condition)[1] // n) for test in tests}
    return replace(code, common)


def lanes_of(items: Sequence[Access]) -> int:
    """How many elements of the widest of them fill a vector."""
    return TUNING.vector_bytes // max((item.buffer.dtype.itemsize for item in items), default=1)


def most_points(root: Node) -> int:
    """How many copies of `root` one thread should hold: a power of two."""
    return power_of_two_below(TUNING.unrolled_nodes // node_count(root))


def streams(items: Sequence[Access], axis: Axis) -> list[Access]:
    """The large accesses that move one element with each step of `axis`."""
    return [item for item in large(items) if item.buffer.length is None and pace(item.index, axis) == 1]


def power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
