"""Transpose in registers an input whose unit stride is not the output's.

for i: for j: out[i, j] = x[j, i]
    =>  for each cache block: for each square of vectors in it: { tile = x[j:, i:] transposed;  out[i:, j:] = tile }
"""

from collections.abc import Sequence

from torch_backend._ir.expr import Load
from torch_backend._ir.kernel import Store
from torch_backend._ir.nest import Body, Loop, Span, Tiles
from torch_backend._schedule.accesses import SHORT, accesses, large, pace, scattered_by, unconditional
from torch_backend._schedule.cpu.rows import Plan, blocked, row, vectors
from torch_backend._schedule.cut import cut
from torch_backend._symbolic.index import Lookup, hint, stride_along
from torch_backend._symbolic.node import find
from torch_backend._target import CpuTarget

_HEIGHT = 256  # Long runs suit the input's side; the output's needs only a few cache lines.
_WIDTH_BYTES = 256


def transpose(spans: Sequence[Span], stores: Sequence[Store], target: CpuTarget, threaded: bool) -> Plan | None:
    if len(spans) < 2 or scattered_by(stores):
        return None
    big = large(accesses(stores))
    across = spans[-1]
    crossed = [a for a in big if isinstance(a, Load) and pace(a.index, across.axis) > SHORT]
    down = next(
        (s for load in crossed for s in spans[:-1] if pace(load.index, s.axis) == 1 and hint(s.longest) > 2), None
    )
    if down is None:
        return None
    height, width = _HEIGHT, _WIDTH_BYTES // min(stores[0].buffer.dtype.itemsize, 4)
    (down_blocks, rows), (across_blocks, columns) = blocked(down, height), blocked(across, width)

    def nearness(span: Span) -> float:
        return min((step for access in big if (step := pace(access.index, span.axis))), default=0)

    loops = [(nearness(span), span) for span in spans[:-1] if span is not down]
    loops += [(height, block) for block in down_blocks] + [(width * 1.001, block) for block in across_blocks]
    order = tuple(span for _, span in sorted(loops, key=lambda pair: -pair[0]))
    body = cut([rows, columns], stores, lambda spans, stores: _through_tiles(spans[0], spans[1], stores))
    return Plan("transpose", "an input is contiguous along another axis than the output", (), order, body, True)


def _through_tiles(rows: Span, columns: Span, stores: Sequence[Store]) -> Body:
    loads = [node for node in unconditional(stores) if isinstance(node, Load) and not find(Lookup, node.index)]
    crossed, straight = {}, []
    for load in loads:
        down, across = stride_along(load.index, rows.axis), stride_along(load.index, columns.axis)
        if down == 1 and across is not None and across not in (0, 1):
            crossed[load] = across
        elif down != 0 and across == 1:
            straight.append(Load(load.buffer, load.index + _WIDTH_BYTES // load.dtype.itemsize))
    if not crossed or 1 in (rows.stop - rows.start, columns.stop - columns.start):
        return (Loop(rows, row(columns, stores)),)
    return (Tiles(rows, crossed, vectors(columns, stores, straight, rows.axis)),)
