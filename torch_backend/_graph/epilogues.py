"""Find each product's epilogue: the elementwise ops after it, up to the last through which all its uses pass.

sums -> + bias -> { x, tanh(x) } -> x * tanh(x) -> { a reduction, a residual }    ends at    x * tanh(x)

Storing that last view lets the product's kernel do the work once, while its sums are in the cache.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from torch_backend._ir.expr import Reduce
from torch_backend._ir.view import Computed, Multiplied, Read, View
from torch_backend._schedule.accesses import unconditional
from torch_backend._symbolic.index import Div
from torch_backend._symbolic.node import find


def find_epilogues(
    reads: Mapping[View, Sequence[Read]], stored: Collection[View], write_backs: Collection[View]
) -> dict[Multiplied, list[View]]:
    """For each product, itself and its epilogue in order. `reads` has every view after those that it reads."""
    views, readers = list(reads), defaultdict(set)
    for position, view in reversed(list(enumerate(views))):
        for read in reads[view] if view in stored or view in readers else ():
            readers[read.view].add(position)

    def follows(view: View, chain: Collection[View], product: View) -> bool:
        if (
            type(view) is not Computed
            or view in write_backs
            or view.numel != product.numel
            or find(Reduce, view.element)
        ):
            return False
        own, always = [read for read in reads[view] if read.view in chain], set(unconditional([view.element]))
        is_plain = all(read in always and not any(getattr(i, "reads", False) for i in read.indices) for read in own)
        return is_plain and len(own) == len({read.view for read in own})

    def epilogue(product: Multiplied) -> list[View]:
        chain: dict[View, None] = {product: None}
        pending, length = sorted(readers[product]), 1
        while pending and follows(view := views[position := heapq.heappop(pending)], chain, product):
            chain[view] = None
            pending = sorted({*pending} - {position})
            length = length if pending else len(chain)
            pending = sorted({*pending, *readers[view]})
        found = list(chain)[:length]
        while found[-1] not in stored and _merges_dimensions(found[-1]):
            found.pop()
        return found

    return {view: epilogue(view) for view in views if isinstance(view, Multiplied)}


def _merges_dimensions(view: View) -> bool:
    """Whether it is a copy that no strides could lay out as its source is. Its readers had better take the source."""
    return isinstance(view, Computed) and isinstance(view.element, Read) and bool(find(Div, *view.element.indices))
