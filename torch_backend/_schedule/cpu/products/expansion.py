"""A depthwise convolution's pixels, where they come from a product. They then never leave the cache.

for each line of a block's pixels: { stage the product's few inputs;  tiles give sums;  pixels = f(sums) }
"""

from collections.abc import Collection, Iterable
from typing import Any

from torch_backend._ir.expr import Apply, Cases, Expr, Load, cases, const
from torch_backend._ir.loops import Statement, block, nested
from torch_backend._ir.products import Dot, products_in
from torch_backend._schedule.cpu.products.blocks import Blocks, through, whole
from torch_backend._schedule.cpu.products.pixels import Pixels
from torch_backend._schedule.cpu.products.register_tile import Slab, best_shape, tiles
from torch_backend._schedule.cpu.products.task import Task
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.node import replace, walk
from torch_backend._symbolic.ranges import ceil_div


def expanded(at: Pixels, task: Task) -> Statement:
    (dot,), channels, target = products_in(at.value), at.channels, task.target
    *lines, across = at.loops
    line, depth = through([across]), whole(dot.over)
    panel = task.hold("panel", dot.right.to(dot.dtype), depth, channels, pads=True)
    inputs, fill = task.stage("inputs", _where_needed(at.value, dot, channels.inner), line, depth)
    sums = task.sums("expanded", line, channels)
    shape = best_shape(hint(line.longest), ceil_div(channels.size, target.lanes), depth.total, target)
    step = tiles(Slab(sums, inputs, panel, line, channels, depth), 0, shape, target)
    place = Load(at.buffer, at.start + channels.position)
    tables = {x: task.hold("listed", x, whole([]), channels) for x in _by_channel(at.value, channels)}
    finish = task.compute([across, *channels.loops], place, replace(at.value, {dot: sums, **tables}))
    return block(task.padding(at.buffer, at.loops, at.start, channels), nested(lines, block(fill, step, finish)))


def _by_channel(value: Expr, channels: Blocks) -> list[Expr]:
    """The arithmetic that depends on the channel alone, such as a norm's. Under a pad no tactic would hoist it."""
    own = {*channels.outer, *channels.inner}

    def is_table(node: Any) -> bool:
        return isinstance(node, Apply) and bool(node.axes) and node.axes <= own

    def into(node: Any) -> Iterable[Any]:
        is_guarded = isinstance(node, Cases) and (node.condition.axes & own or not node.condition.axes)
        return () if is_guarded or is_table(node) or isinstance(node, Dot) else node.children

    return [*filter(is_table, walk([value], into))]


def _where_needed(value: Expr, dot: Dot, channels: Collection[Axis]) -> Expr:
    """The product's left factor, and 0 under a pad, where its indices may be out of range."""
    if value is dot:
        return dot.left.to(dot.dtype)
    holders = [child for child in value.children if isinstance(child, Expr) and dot in products_in(child)]
    if not holders:
        return const(0, dot.dtype)
    if isinstance(value, Cases) and value.condition.axes.isdisjoint(channels):
        return cases(value.condition, *(_where_needed(side, dot, channels) for side in (value.then, value.otherwise)))
    return _where_needed(holders[0], dot, channels)
