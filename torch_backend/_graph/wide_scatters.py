"""Share out a scatter whose batches and columns are too few for the cores. No two tasks touch one element.

for e: for d: out[row[e], d] += x[e, d]

A small result is copied for each part of the entries, and the copies are added up:

    for p: for e in part p: for d: copies[p, row[e], d] += x[e, d]

For a larger one, the entries are sorted into buckets by their rows. Each element's sum then keeps its order:

    for c: sort chunk c of the entries by bucket(row[e])
    for b: for c: for e in bucket b of chunk c: for d: out[row[e], d] += x[e, d]
"""

from collections.abc import Callable, Sequence

import torch

from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.expr import Bucketed, Buffer, Expr, Load, cases, const, identity, iota
from torch_backend._ir.graph import Memory
from torch_backend._ir.kernel import Kernel, Store, pointwise_kernel
from torch_backend._schedule.accesses import repeating, scattered_by
from torch_backend._symbolic.index import Axis, Extent, Ix, Lookup, grouped, hint, product
from torch_backend._symbolic.layout import points, unflatten
from torch_backend._symbolic.node import axes_of, substitute
from torch_backend._symbolic.ranges import bounds, ceil_div, ceil_divide, minimum
from torch_backend._target import LINE_BYTES, CpuTarget

Allocate = Callable[[Extent, torch.dtype], Buffer]
_GOLDEN_RATIO = 0x9E3779B1  # Its fraction, in 32 bits. Multiples of it spread evenly.


def share_scatter(kernel: Kernel, result: Memory, target: CpuTarget, allocate: Allocate) -> list[Kernel]:
    (store,) = kernel.stores
    serial = repeating(kernel.outer, [store])
    own = [axis for axis in kernel.outer if axis not in serial]
    line = LINE_BYTES // store.buffer.dtype.itemsize
    run = points([axis for axis in own if _stride(store, axis) < line])
    tasks = max(points(own) // max(min(run, line), 1), 1)
    parts = min(target.cores, points(kernel.outer) // FUSION.least_scattered_part)
    if not serial or parts <= max(tasks, FUSION.few_cores):
        return [kernel]
    size, copies = product(result.shape), ceil_div(parts, max(points([a for a in own if _is_batch(store, a)]), 1))
    is_bounded = all(isinstance(lookup.within, int) for lookup in scattered_by([store]))
    is_small = copies * hint(size) <= FUSION.most_copied_share * points(kernel.outer)
    if is_bounded and is_small and bounds(store.index) == (0, size - 1):
        return _with_copies(kernel, max(serial, key=lambda axis: hint(axis.extent)), size, copies, allocate)
    return _by_buckets(kernel, serial, parts, allocate) if scattered_by([store]) else [kernel]


def _stride(store: Store, axis: Axis) -> int:
    return hint(grouped(store.index)[axis,])


def _is_batch(store: Store, axis: Axis) -> bool:
    strides = grouped(store.index)
    return all(_stride(store, axis) > hint(strides.get((lookup,), 0)) for lookup in scattered_by([store]))


def _with_copies(kernel: Kernel, axis: Axis, size: Extent, count: int, allocate: Allocate) -> list[Kernel]:
    (store,) = kernel.stores
    op, dtype = str(store.combine), store.buffer.dtype
    part, element = Axis("part", 0, count), Axis("element", 0, size)
    copy = Load(allocate(count * size, dtype), part * size + element)
    nothing = const(-0.0, dtype) if op == "add" else identity(op, dtype)  # Adding +0.0 would change a -0.0.
    chunk = Axis(axis.name, 0, ceil_divide(axis.extent, count))
    at = part * chunk.stop + chunk
    moved = substitute(store, {axis: minimum(at, axis.stop - 1)})
    update = Store(copy.buffer, part * size + moved.index, cases(axis.stop - 1 - at, moved.value, nothing), op)
    return [
        pointwise_kernel([part, element], [Store(copy.buffer, copy.index, nothing, None)]),
        pointwise_kernel([part, *(chunk if other is axis else other for other in kernel.outer)], [update]),
        pointwise_kernel([part, element], [Store(store.buffer, element, copy, op)]),
    ]


def _by_buckets(kernel: Kernel, serial: Sequence[Axis], buckets: int, allocate: Allocate) -> list[Kernel]:
    (store,) = kernel.stores
    entries = [axis for axis in kernel.outer if axis in serial or axis in axes_of(*scattered_by([store]))]
    columns, extents = [axis for axis in kernel.outer if axis not in entries], [axis.extent for axis in entries]
    count, row = product(extents), substitute(store.index, dict.fromkeys(columns, 0))
    reach = bounds(row)[1]
    if reach is None:
        return [kernel]
    chunk = Axis("chunk", 0, min(ceil_div(hint(count), FUSION.least_sorted_chunk), buckets))
    length = ceil_divide(count, chunk.stop)
    width = buckets + 1 + length
    dtype = torch.int32 if isinstance(width, int) and width < 2**31 else torch.int64

    def entry(position: Ix) -> dict[Axis, Ix]:
        return dict(zip(entries, unflatten(position, extents), strict=True))

    entry_axis, place = Axis("entry", 0, length), Axis("place", 0, width)
    position = chunk * length + entry_axis
    key = substitute(_bucket_of(row, store.buffer.dtype, buckets), entry(position)).to(dtype)
    keys = cases(count - 1 - position, key, const(buckets, dtype))
    table = allocate(chunk.stop * width, dtype)
    sort = Store(table, chunk * width + place, Bucketed(str(buckets), (entry_axis,), keys, place, width), None)

    bucket = Axis("bucket", 0, buckets)
    start, stop = (Load(table, chunk * width + bucket + n) for n in (0, 1))
    found = Load(table, chunk * width + minimum(Lookup(start, width + 1, False) + entry_axis, width - 1))
    moved = substitute(store, entry(minimum(chunk * length + Lookup(found, length, False), count - 1)))
    nothing = identity(str(store.combine), store.buffer.dtype)
    value = cases(Lookup(stop - start, length + 1, False) - 1 - entry_axis, moved.value, nothing)
    update = Store(store.buffer, _owned_by(bucket, moved.index), value, store.combine)
    return [pointwise_kernel([chunk, place], [sort]), pointwise_kernel([bucket, chunk, entry_axis, *columns], [update])]


def _bucket_of(row: Ix, dtype: torch.dtype, buckets: int) -> Expr:
    """A hash, since frequent rows are often neighbours. Rows within one cache line stay together."""
    step = min((stride for atoms, stride in grouped(row).items() if atoms), key=hint)
    in_a_line = max(LINE_BYTES // dtype.itemsize // max(hint(step), 1), 1)
    line = iota(row // step) >> (in_a_line.bit_length() - 1)
    fraction = (line.to(torch.int32) * _GOLDEN_RATIO >> 16) & 0xFFFF
    return fraction * buckets >> 16


def _owned_by(bucket: Axis, index: Ix) -> Ix:
    """The same index, but with a stride along `bucket`, which tells the scheduler that buckets never meet."""
    strides = grouped(index)
    lookup = next(atoms[0] for atoms in strides if len(atoms) == 1 and isinstance(atoms[0], Lookup))
    shift = 2 * (bucket - bucket.stop)
    shifted = Lookup(lookup.value - iota(shift, lookup.value.dtype), lookup.within + 2 * bucket.stop, False)
    return index + (shifted + shift - lookup) * strides[lookup,]
