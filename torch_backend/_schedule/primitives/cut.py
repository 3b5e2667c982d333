"""Cut loops where a piecewise index changes its case.

for w in 0..134: out[w] = x[w - 3] if 3 <= w < 131 else 0
    =>  for w in 0..3: out[w] = 0;  for w in 3..131: out[w] = x[w - 3];  for w in 131..134: out[w] = 0

Cut points may depend on sizes and outer indices; they are clamped at run time, so a region may be empty.
A case that depends on outer indices alone becomes a branch, and a division becomes a loop over its quotients.
What is left when the regions run out stays correct through masks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.expr import Buffer, Cases
from torch_backend._ir.loops import For, If, Statement, band, block, each_loop, loop_over, nested
from torch_backend._schedule.accesses import SHORT, unconditional
from torch_backend._symbolic.index import Axis, Div, Ix, Pick, hint, stride_along
from torch_backend._symbolic.node import axes_of, find, replace, rewrite, substitute, walk
from torch_backend._symbolic.ranges import bounds, ceil_divide, maximum, minimum, nonnegative


def cut(nest: Statement, axes: Sequence[Axis], most_cuts: int) -> Statement:
    """Cut perfectly nested loops over `axes`. Each region has its own loops over all of them."""

    def in_regions(outermost: For) -> Statement:
        loops = tuple(band(outermost)[0][: len(axes)])
        facts = tuple(fact for loop in loops for fact in (loop.axis - loop.start, loop.stop - 1 - loop.axis))
        return _Cutter(most_cuts).regions(loops, loops[-1].body, facts)

    return each_loop(nest, axes[0], in_regions)


@dataclass
class _Cutter:
    cuts_left: int

    def regions(self, loops: tuple[For, ...], body: Statement, facts: tuple[Ix, ...]) -> Statement:
        """`facts` are indices known to be nonnegative here."""
        body = _assuming(body, facts, loops)
        axes = {loop.axis for loop in loops}
        for node in reversed(list(walk([body]))) if self.cuts_left else ():
            subject = (
                node.dividend if isinstance(node, Div) else node.condition if isinstance(node, Cases | Pick) else 0
            )
            if isinstance(subject, int) or subject.reads or _only_valid_in_its_case(subject, node, body):
                continue
            if not subject.axes <= body.axes:  # It depends on a loop inside the body.
                continue
            moving = [n for n, loop in enumerate(loops) if loop.axis in subject.axes]
            if isinstance(node, Cases) and not subject.axes & axes:
                self.cuts_left -= 1
                sides = sorted((subject, -1 - subject), key=lambda fact: -_in_the_middle(fact))  # The usual one first.
                bodies = {fact: self.regions(loops, body, (*facts, fact)) for fact in sides}
                return If(subject, bodies[subject], bodies[-1 - subject])
            if len(moving) == 1:
                make = self._quotients if isinstance(node, Div) else self._halves
                if regions := make(loops, moving[0], body, facts, node):
                    return regions
        return nested(loops, body)

    def _halves(
        self, loops: tuple[For, ...], n: int, body: Statement, facts: tuple[Ix, ...], node: Any
    ) -> Statement | None:
        loop = loops[n]
        found = _cut_point(node.condition, loop.axis)
        if found is None:
            return None
        self.cuts_left -= 1
        point = found[0]
        halves = [
            (loop.between(loop.start, minimum(loop.stop, point)), point - 1 - loop.axis),
            (loop.between(maximum(loop.start, point), loop.stop), loop.axis - point),
        ]
        bodies: list[Statement] = [block(), block()]
        for side in sorted((0, 1), key=lambda k: hint(halves[k][0].start - halves[k][0].stop)):  # The longer first.
            half, fact = halves[side]
            bodies[side] = self.regions((*loops[:n], half, *loops[n + 1 :]), body, (*facts, fact))
        return block(*bodies)

    def _quotients(
        self, loops: tuple[For, ...], n: int, body: Statement, facts: tuple[Ix, ...], div: Div
    ) -> Statement | None:
        loop, (low, high) = loops[n], bounds(div)
        if stride_along(div.dividend, loop.axis) != 1 or hint(div.divisor) < SHORT or low is None or high is None:
            return None
        self.cuts_left -= 1
        rest = div.dividend - loop.axis
        quotient = Axis(f"q{self.cuts_left}{loop.axis.name}", low, high + 1)
        start = quotient * div.divisor - rest
        run = loop.between(maximum(loop.start, start), minimum(loop.stop, start + div.divisor))
        facts = (*facts, loop.axis - start, start + div.divisor - 1 - loop.axis)
        runs = self.regions((*loops[:n], run, *loops[n + 1 :]), replace(body, {div: quotient}), facts)
        first, last = (loop.start + rest) // div.divisor, ceil_divide(loop.stop + rest, div.divisor)
        return loop_over(quotient, runs).between(first, last)


def _in_the_middle(index: Ix) -> int:
    return hint(substitute(index, {axis: hint(axis.start + axis.stop) // 2 for axis in axes_of(index)}))


def _only_valid_in_its_case(subject: Ix, node: Any, body: Statement) -> bool:
    """A reflected index promises its range only where it is used, but a loop's bounds are found for every row."""
    return any(pick.within is not None for pick in find(Pick, subject)) and node not in unconditional([body])


def _cut_point(condition: Ix, axis: Axis) -> tuple[Ix, bool] | None:
    """The first index at which the condition has changed, and whether it holds from there on."""
    stride = stride_along(condition, axis)
    if stride is None or stride == 0:
        return None
    rest = condition - stride * axis
    if nonnegative(stride - 1):
        return ceil_divide(-rest, stride), True
    return (rest // -stride + 1, False) if nonnegative(-stride - 1) else None


def _assuming(body: Statement, facts: Sequence[Ix], loops: Sequence[For]) -> Statement:
    """Take the case that the facts decide, wherever they decide one."""

    @functools.cache
    def holds(condition: Ix) -> bool | None:
        forms = [condition]
        for loop in loops:
            if loop.axis in axes_of(condition) and (found := _cut_point(condition, loop.axis)):
                forms.append(loop.axis - found[0] if found[1] else found[0] - 1 - loop.axis)
        for form in dict.fromkeys(forms):
            for fact in facts:
                if axes_of(form) & axes_of(fact) or not axes_of(form):
                    samples = [(hint(form, n), hint(fact, n)) for n in range(3)]  # They spare most failing proofs.
                    if all(a >= b for a, b in samples) and nonnegative(form - fact):
                        return True
                    if all(-1 - a >= b for a, b in samples) and nonnegative(-1 - form - fact):
                        return False
        return None

    def decided(node: Any) -> Any:
        if isinstance(node, Axis | Buffer):  # With a simpler extent, it would be another one.
            return node
        truth = holds(node.condition) if isinstance(node, Cases | Pick) else None
        return None if truth is None else node.then if truth else node.otherwise

    while (simpler := rewrite(body, decided, again=True)) is not body:
        body = simpler
    return body
