"""Attention: two products, around a running softmax if there is one, with a query in each lane.

No score outlives its block of keys.

for each block of queries: { stage them
    for each block of keys that any of them sees:
        scores = f(keys x queries);  scores become weights, and the results fade;  results += values x weights
    out = results / totals }
"""

import math
from typing import NamedTuple

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Apply, Buffer, Const, Expr, Load, apply, cases, const, where
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Allocate, For, Microkernel, Space, Statement, assign, block, loop_over, nested, when
from torch_backend._ir.products import Attention, products_in
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, even_size, whole, within
from torch_backend._schedule.cpu.products.register_tile import Slab, lies_in_place, tiles
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.terms import Products, Term
from torch_backend._schedule.cpu.products.tiling import fill_cycles
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._symbolic.index import Axis, Ix, hint, stride_along
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import replace, substitute
from torch_backend._symbolic.ranges import ceil_div
from torch_backend._target import CpuTarget

_ZERO = const(0, torch.float32)
_LEAST_SCALE = 2**-20  # So that a difference of scores that overflows has no weight anyway.


class AttentionBlock(NamedTuple):
    queries: int
    keys: int


def attention(products: Products, target: CpuTarget) -> Plan:
    dot, lanes = products.dots[0], target.lanes
    assert isinstance(dot, Attention)
    numbers, values = _numbers(products, dot, target), whole(products.sides[1])
    queries, keys = Blocks(products.sides[0], numbers.queries), Blocks(dot.over, numbers.keys)
    task = Task(target, [*products.batch, *queries.outer], products.batch)
    pitch, before, steps = task.pitch(queries.longest), [], []

    def of_keys(value: Expr, depth: Blocks) -> Load:
        """Keys or values. A copy that several blocks of queries read is dense, and is made once if it fits in L2."""
        placed, is_reused = within(value, keys), queries.number > 2
        if isinstance(placed, Load) and lies_in_place(placed, keys, depth):
            strides = (abs(hint(blocks.stride(placed.index) or 0)) for blocks in (keys, depth))
            if not is_reused or max(strides) <= 2 * depth.size:
                return placed
        if queries.number > 1 and WORD_BYTES * keys.total * depth.total <= target.l2_bytes:
            return within(task.hold("block", value, *_cheaper_layout(value, whole(dot.over), depth, lanes)), keys)
        place, fill = task.stage("block", placed, *_cheaper_layout(placed, keys, depth, lanes))
        steps.append(fill)
        return place

    def multiply(slab: Slab, accumulate: int) -> None:
        steps.append(tiles(slab, accumulate, slab.best_shape(target), target))

    sums: dict[Expr, Expr] = {}
    for inner in products_in(dot.left):
        side = dot.key_side(inner)
        term = Term.of(inner).in_order_of(side)
        depth, scores = whole(term.over), task.sums("scores", keys, queries)
        panel, fill = task.stage("panel", within(term.factors[1 - side], queries), depth, queries, pads=True)
        before.append(fill)
        multiply(Slab(scores, of_keys(term.factors[side], depth), panel, keys, queries, depth), accumulate=0)
        sums[within(inner, queries, keys)] = scores
    if not sums:
        scores = task.sums("scores", keys, queries)
        before.append(task.padding(scores.buffer, whole(keys.inner).loops, keys.position * pitch, queries))

    score = replace(within(dot.left, queries, keys), sums)
    score, scale = _unscaled(score) if dot.softmax else (score, 1)
    visible, loops = within(dot.visible, queries, keys), [*keys.loops, *queries.loops]
    if score is not scores:
        steps.append(task.compute(loops, scores, score))
    if (hidden := cases(visible, scores, dot.hidden)) is not scores:
        steps.append(when(-1 - _extreme(visible, loops, min), task.compute(loops, scores, hidden)))
    results, row = (
        task.sums("results", values, queries),
        Axis("row", 0, (values.longest + TUNING.most_tile_rows) * pitch),
    )
    before.append(task.compute([loop_over(row, block())], Load(results.buffer, row), _ZERO))
    result: Expr = results
    after = []
    if dot.softmax:
        tops, totals = (Load(task.new(name, pitch), queries.position) for name in ("tops", "totals"))
        lane = Axis("lane", 0, pitch)
        starts = [Store(tops.buffer, lane, dot.hidden, None), Store(totals.buffer, lane, _ZERO, None)]
        before.append(task.scheduled([loop_over(lane, block())], starts))
        steps.append(_running_softmax(scale, scores, tops, totals, results, (keys, queries, values), pitch))
        after.append(task.compute(queries.loops, totals, 1 / dot.divisor(totals)))
        result = results * totals
    multiply(Slab(results, of_keys(dot.right, values), scores, values, queries, keys), accumulate=1)

    running = nested(keys.outer, when(_extreme(visible, loops, max), block(*steps)))
    finish = task.epilogue(products.stores, {dot: result}, values, queries)
    reason = f"{queries.size} queries at a time go through the keys, and no score is stored"
    return task.plan("attention", reason, numbers, *before, running, *after, finish)


def _cheaper_layout(value: Expr, keys: Blocks, depth: Blocks, lanes: int) -> tuple[Blocks, Blocks]:
    return min((keys, depth), (depth, keys), key=lambda order: fill_cycles(value, order[0], order[1], lanes))


def _numbers(products: Products, dot: Attention, target: CpuTarget) -> AttentionBlock:
    axes, vectors = products.sides[0], 4
    while vectors > 1 and points(products.batch) * ceil_div(points(axes), vectors * target.lanes) < target.cores:
        vectors //= 2
    most = TUNING.most_keys // (1 if dot.visible == 0 else 2)  # Less of a small block is hidden.
    vectors, most = chosen("queries", vectors, [2, 3, 8]), chosen("keys", most, [most // 4, most // 2, 2 * most])
    return AttentionBlock(even_size(axes, vectors * target.lanes, target.lanes), even_size(dot.over, most, 6))


def _unscaled(score: Expr) -> tuple[Expr, float]:
    """The score without a last constant factor, which the softmax applies for nothing, and that factor.

    One above 1 stays, since it may overflow.
    """
    match score:
        case Apply("mul", _, (x, Const(value=factor))) if _LEAST_SCALE < factor <= 1:
            return x, factor
        case Apply("div", _, (x, Const(value=divisor))) if 1 <= divisor < 1 / _LEAST_SCALE:
            return x, 1 / divisor
    return score, 1


def _extreme(visible: Ix, loops: list[For], which: object) -> Ix:
    """The least or the greatest `visible` in a block. Where that is unknown, a value that skips no work."""
    ends = {}
    for loop in loops:
        if not isinstance(stride := stride_along(visible, loop.axis), int):
            return 0 if which is max else -1
        ends[loop.axis] = loop.stop - 1 if (stride > 0) == (which is max) else loop.start
    return substitute(visible, ends)


def _running_softmax(
    scale: float, scores: Load, tops: Load, totals: Load, results: Load, blocks: tuple[Blocks, ...], pitch: Ix
) -> Statement:
    keys, queries, values = blocks

    def put(loops: list[For], place: Load, value: Expr, combine: str | None = None) -> Statement:
        return nested([*loops, *queries.loops], assign([Store(place.buffer, place.index, value, combine)]))

    before = Load(Buffer("before", tops.dtype, pitch), tops.index)
    shift = where(tops.eq(-math.inf), 0, tops)
    fade = apply("exp", (before - shift) * scale)
    maxima = put([], before, tops), put(keys.loops, tops, scores, "max")
    weights = put(keys.loops, scores, apply("exp", (scores - shift) * scale))
    sums = (
        put([], totals, totals * fade),
        put(keys.loops, totals, scores, "add"),
        put(values.loops, results, results * fade),
    )
    meaning = Allocate(before.buffer, Space.SCRATCH, block(*maxima, weights, *sums))
    places = (corner(x, *blocks) for x in (scores, tops, totals, results))
    operands = float(scale), *places, pitch, keys.count, queries.count, values.count
    return Microkernel("running_softmax", (), operands, meaning)
