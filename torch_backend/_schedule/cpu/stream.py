"""In a kernel that outgrows the caches, let large outputs bypass them. Their old lines then need not be read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch_backend._choices import chosen
from torch_backend._ir.expr import Buffer
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Kind, Statement, loops_in, stores_in
from torch_backend._ir.products import products_in
from torch_backend._schedule.accesses import bytes_touched, large
from torch_backend._schedule.cpu.plan import CpuVariant
from torch_backend._symbolic.index import hint, stride_along
from torch_backend._target import CpuTarget


def outgrows_caches(stores: Sequence[Store], target: CpuTarget) -> bool:
    return hint(bytes_touched(stores)) >= _cached_bytes(target)


def _cached_bytes(target: CpuTarget) -> int:
    """Other programs and machines may hold any share of the last cache."""
    return chosen("last cache", target.last_cache_bytes, [target.last_cache_bytes // 2, 4 * target.last_cache_bytes])


def _in_part_lines(nest: Statement) -> set[Buffer]:
    """Narrow outputs that are zipped, or that a register tile writes: it leaves a line of each row half filled."""
    return {
        store.buffer
        for loop in loops_in(nest)
        for store in (stores_in(loop) if loop.kind is Kind.VECTOR else ())
        if store.buffer.dtype.itemsize < 4 and (loops_in(loop.body) or stride_along(store.index, loop.axis) != 1)
    }


def stream(variant: CpuVariant, target: CpuTarget) -> Iterator[CpuVariant]:
    """Only outputs whose lines the kernel does not read anyway.

    A product stores short runs, between which it has time to fetch their lines.
    """
    kernel = variant.kernel
    outputs = {store.buffer for store in large([store for store in kernel.stores if store.buffer.length is None])}
    read = {load.buffer for load in kernel.loads} | {store.buffer for store in kernel.stores if store.accumulates}
    streamed = frozenset(outputs - read - _in_part_lines(variant.nest))
    if not streamed or products_in(kernel) or not outgrows_caches(kernel.stores, target):
        yield variant
    elif isinstance(excess := bytes_touched(kernel.stores) - _cached_bytes(target), int):
        yield replace(variant, streamed=streamed)
    else:
        yield from (replace(variant, streamed=streamed, requires=(excess,)), variant)
