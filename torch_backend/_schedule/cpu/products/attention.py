"""Attention: two products, around a running softmax if there is one, with a query in each lane.

No score outlives its block of keys.

for each block of queries: { stage them
    for each block of keys that any of them sees:
        scores = f(keys x queries);  scores become weights, and the results fade;  results += values x weights
    out = results / totals }

Products of the same scores share the kernel: a softmax's normalizers, or the gradients of keys and of values. For those
two, the lanes hold keys and the sum is over queries.
"""

import math
from typing import NamedTuple

import torch

from torch_backend._choices import chosen
from torch_backend._ir.expr import Apply, Buffer, Const, Expr, Load, apply, cases, const, where
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import (
    Allocate,
    For,
    Microkernel,
    Space,
    Statement,
    assign,
    block,
    loop_over,
    nested,
    when,
)
from torch_backend._ir.products import Attention, Normalizer, Softmax, products_in, shift_for
from torch_backend._ir.tiles import WORD_BYTES
from torch_backend._schedule.cpu.plan import Plan
from torch_backend._schedule.cpu.products.blocks import Blocks, corner, even_size, whole, within
from torch_backend._schedule.cpu.products.register_tile import Slab, lies_in_place, tiles
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._schedule.cpu.products.terms import Products, Term, in_memory_order
from torch_backend._schedule.cpu.products.tiling import fill_cycles
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.primitives.mark import vectorize
from torch_backend._symbolic.index import Axis, Ix, Lookup, hint, stride_along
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
    every, lanes = [dot for dot in products.dots if isinstance(dot, Attention)], target.lanes
    weighing = [dot for dot in every if not isinstance(dot, Normalizer)]
    dot = (weighing or every)[0]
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
            return within(task.hold("operand", value, *_cheaper_layout(value, whole(dot.over), depth, lanes)), keys)
        place, fill = task.stage("operand", placed, *_cheaper_layout(placed, keys, depth, lanes))
        steps.append(fill)
        return place

    def multiply(slab: Slab, accumulate: int) -> None:
        steps.append(tiles(slab, accumulate, slab.best_shape(target), target))

    sums: dict[Expr, Load] = {}
    for inner in products_in(*(each.left for each in every)):
        side = dot.key_side(inner)
        term = Term.of(inner).in_order_of(side)
        depth, scores = whole(term.over), task.sums("scores", keys, queries)
        panel, fill = task.stage("panel", within(term.factors[1 - side], queries), depth, queries, pads=True)
        before.append(fill)
        multiply(Slab(scores, of_keys(term.factors[side], depth), panel, keys, queries, depth), accumulate=0)
        sums[within(inner, queries, keys)] = scores

    formulas, places = [*dict.fromkeys(each.left for each in every)], [*sums.values()]
    while len(places) < len(formulas):
        places.append(task.sums("scores", keys, queries))
        before.append(task.padding(places[-1].buffer, whole(keys.inner).loops, keys.position * pitch, queries))
    weights = dict(zip(formulas, places, strict=False))  # They take the place of the sums that they come from.
    found = {weights[formula]: replace(within(formula, queries, keys), sums) for formula in formulas}
    scores, scale = weights[dot.left], 1.0
    if dot.softmax:
        found[scores], scale = _unscaled(found[scores])
    visible, loops = within(dot.visible, queries, keys), [*keys.loops, *queries.loops]
    hidden = {place: cases(visible, place, dot.hidden) for place in found}
    steps += [_updated(task, loops, found), when(-1 - _extreme(visible, loops, min), _updated(task, loops, hidden))]

    results = {each: task.sums("results", values, queries) for each in weighing or [dot]}
    row = Axis("row", 0, (values.longest + TUNING.most_tile_rows) * pitch)
    before += [task.compute([loop_over(row, block())], Load(x.buffer, row), _ZERO) for x in results.values()]
    final: dict[Expr, Expr] = {each: results[each] for each in weighing}
    after = []
    if dot.softmax:
        tops, totals = (Load(task.new(name, pitch), queries.position) for name in ("tops", "totals"))
        lane = Axis("lane", 0, pitch)
        starts = [Store(tops.buffer, lane, dot.hidden, None), Store(totals.buffer, lane, _ZERO, None)]
        before.append(task.scheduled([loop_over(lane, block())], starts))
        steps.append(_running_softmax(scale, scores, tops, totals, results[dot], (keys, queries, values), pitch))
        if dot.kept is not None:
            steps.append(task.compute(loops, scores, scores * within(dot.kept, queries, keys)))
        for each in every:
            if isinstance(each, Normalizer):
                final[each] = dot.divisor(totals) if each.is_total else shift_for(tops) * scale
        after.append(task.compute(queries.loops, totals, 1 / dot.divisor(totals)))
        if weighing:
            final[dot] = results[dot] * totals
    for each in weighing:
        slab = Slab(results[each], of_keys(each.right, values), weights[each.left], values, queries, keys)
        multiply(slab, accumulate=1)

    step = _unless_all_masked(task, within(dot.left, queries, keys), dot, loops, block(*steps))
    running = nested(keys.outer, when(_extreme(visible, loops, max), step))
    of_rows = [store for store in products.stores if set(products_in(store)).isdisjoint(weighing)]
    if of_rows:
        after.insert(0, task.epilogue(of_rows, final, queries))
    if of_values := [store for store in products.stores if store not in of_rows]:
        after.append(task.epilogue(of_values, final, values, queries))
    reason = f"{queries.size} queries at a time go through the keys, and no score is stored"
    return task.plan("attention", reason, numbers, *before, running, *after)


def _updated(task: Task, loops: list[For], values: dict[Load, Expr]) -> Statement:
    """Each place takes its value, all of which are computed first."""
    stores = [Store(place.buffer, place.index, value, None) for place, value in values.items() if value is not place]
    if len(stores) == 1:
        return task.compute(loops, stores[0].place, stores[0].value)
    return task.scheduled(loops, stores) if stores else block()


def _unless_all_masked(task: Task, score: Expr, dot: Attention, loops: list[For], step: Statement) -> Statement:
    """Skip a block of keys if a mask that needs no product hides all its scores, as that of `flex_attention` may."""
    match score:
        case Apply("where", _, (shown, _, hidden)) if dot.softmax is Softmax.ZERO and not products_in(shown, hidden):
            counts = where(shown | hidden.ne(-math.inf), const(1, torch.float32), 0)
        case _:
            return step
    ordered = {loop.axis: loop for loop in loops if loop.axis in counts.axes}
    if not ordered:
        return step
    axes = in_memory_order(ordered, counts)
    count, found = Load(Buffer("count", torch.float32, 1), 0), Load(task.new("shown", 1, torch.int64), 0)
    counting = nested([ordered[axis] for axis in axes], assign([Store(count.buffer, 0, counts, "add")]))
    counted = block(
        assign([Store(count.buffer, 0, _ZERO, None)]),
        vectorize(counting, axes[-1], task.target.lanes),
        assign([Store(found.buffer, 0, count.ne(0).to(found.dtype), None)]),
    )
    return block(Allocate(count.buffer, Space.REGISTERS, counted), when(Lookup(found, 2, False) - 1, step))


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
    shift = shift_for(tops)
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
