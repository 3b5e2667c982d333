"""Which outputs bypass the caches, in a kernel that outgrows them."""

from torch_backend._ir.expr import Buffer
from torch_backend._ir.kernel import Kernel, Store
from torch_backend._ir.nest import Body, Span, Vectors, statements
from torch_backend._schedule.accesses import large
from torch_backend._symbolic.index import divide_exactly, stride_along
from torch_backend._symbolic.node import substitute


def streamed(kernel: Kernel) -> frozenset[Buffer]:
    """The large outputs whose vectors fill registers, and whose lines the kernel does not read anyway."""
    outputs = {store.buffer for store in large([store for store in kernel.stores if store.buffer.length is None])}
    return frozenset(b for b in outputs - {load.buffer for load in kernel.loads} if b.dtype.itemsize >= 4)


def ragged(body: Body, lanes: int) -> frozenset[Buffer]:
    """The buffers in which a run of stores may start part of the way through a vector."""
    runs = (statement for statement in statements(body) if isinstance(statement, Vectors))
    stores = ((store, run.span) for run in runs for group in run.groups for store in group)
    return frozenset(store.buffer for store, span in stores if not _starts_a_vector(store, span, lanes))


def _starts_a_vector(store: Store, span: Span | None, lanes: int) -> bool:
    if span is None or stride_along(store.index, span.axis) != 1:
        return False
    return divide_exactly(substitute(store.index, {span.axis: span.start}), lanes) is not None
