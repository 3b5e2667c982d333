"""Cut loops where a piecewise index changes its case.

for w in 0..134: out[w] = x[w - 3] if 3 <= w < 131 else 0
    =>  for w in 0..3: out[w] = 0;  for w in 3..131: out[w] = x[w - 3];  for w in 131..134: out[w] = 0

Cut points may depend on sizes and outer indices; they are clamped at run time, so a region may be empty.
A case that depends on outer indices alone becomes a branch, and a division becomes a loop over its quotients.
What is left when the regions run out stays correct through masks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_backend._ir.expr import Buffer, Cases
from torch_backend._ir.kernel import Stage, Store
from torch_backend._ir.nest import Body, Branch, Loop, Span
from torch_backend._schedule.accesses import SHORT, node_count, unconditional
from torch_backend._symbolic.index import Axis, Div, Ix, Pick, hint, stride_along
from torch_backend._symbolic.node import axes_of, find, replace, rewrite, substitute, walk
from torch_backend._symbolic.ranges import bounds, ceil_divide, maximum, minimum, nonnegative

Leaf = Callable[[Sequence[Span], Sequence[Store]], Body]
_MOST_REGIONS = 24
_MOST_NODES = 1200  # Over all regions: compile time follows it.


def cut(spans: Sequence[Span], stores: Sequence[Store], leaf: Leaf) -> Body:
    """`leaf` makes the loops of each region."""
    facts = tuple(fact for span in spans for fact in (span.axis - span.start, span.stop - 1 - span.axis))
    cuts = min(_MOST_REGIONS, max(_MOST_NODES // node_count(*stores), 4))
    return _Cutter(leaf, cuts).regions(tuple(spans), Stage((), tuple(stores)), facts)


@dataclass
class _Cutter:
    leaf: Leaf
    cuts_left: int

    def regions(self, spans: tuple[Span, ...], stage: Stage, facts: tuple[Ix, ...]) -> Body:
        """`facts` are indices known to be nonnegative here."""
        stage = _assuming(stage, facts, spans)
        axes = {span.axis for span in spans}
        for node in reversed(list(walk([stage]))) if self.cuts_left else ():
            subject = (
                node.dividend if isinstance(node, Div) else node.condition if isinstance(node, Cases | Pick) else 0
            )
            if isinstance(subject, int) or subject.reads or _only_valid_in_its_case(subject, node, stage):
                continue
            moving = [n for n, span in enumerate(spans) if span.axis in subject.axes]
            if isinstance(node, Cases) and not subject.axes & axes:
                self.cuts_left -= 1
                sides = sorted((subject, -1 - subject), key=lambda fact: -_in_the_middle(fact))  # The usual one first.
                bodies = {fact: self.regions(spans, stage, (*facts, fact)) for fact in sides}
                return (Branch(subject, bodies[subject], bodies[-1 - subject]),)
            if len(moving) == 1:
                make = self._quotients if isinstance(node, Div) else self._halves
                body = make(spans, moving[0], stage, facts, node)
                if body is not None:
                    return body
        return self.leaf(spans, stage.stores)

    def _halves(self, spans: tuple[Span, ...], n: int, stage: Stage, facts: tuple[Ix, ...], node: Any) -> Body | None:
        span = spans[n]
        found = _cut_point(node.condition, span.axis)
        if found is None:
            return None
        self.cuts_left -= 1
        point = found[0]
        halves = [
            (span.between(span.start, minimum(span.stop, point)), point - 1 - span.axis),
            (span.between(maximum(span.start, point), span.stop), span.axis - point),
        ]
        bodies: list[Body] = [(), ()]
        for side in sorted((0, 1), key=lambda k: hint(halves[k][0].start - halves[k][0].stop)):  # The longer first.
            half, fact = halves[side]
            bodies[side] = self.regions((*spans[:n], half, *spans[n + 1 :]), stage, (*facts, fact))
        return bodies[0] + bodies[1]

    def _quotients(self, spans: tuple[Span, ...], n: int, stage: Stage, facts: tuple[Ix, ...], div: Div) -> Body | None:
        span, (low, high) = spans[n], bounds(div)
        if stride_along(div.dividend, span.axis) != 1 or hint(div.divisor) < SHORT or low is None or high is None:
            return None
        self.cuts_left -= 1
        rest = div.dividend - span.axis
        quotient = Axis(f"q{self.cuts_left}{span.axis.name}", low, high + 1)
        start = quotient * div.divisor - rest
        run = span.between(maximum(span.start, start), minimum(span.stop, start + div.divisor))
        facts = (*facts, span.axis - start, start + div.divisor - 1 - span.axis)
        body = self.regions((*spans[:n], run, *spans[n + 1 :]), replace(stage, {div: quotient}), facts)
        first, last = (span.start + rest) // div.divisor, ceil_divide(span.stop + rest, div.divisor)
        return (Loop(Span(quotient, first, last, quotient.extent), body),)


def _in_the_middle(index: Ix) -> int:
    return hint(substitute(index, {axis: hint(axis.start + axis.stop) // 2 for axis in axes_of(index)}))


def _only_valid_in_its_case(subject: Ix, node: Any, stage: Stage) -> bool:
    """A reflected index promises its range only where it is used, but a loop's bounds are found for every row."""
    return any(pick.within is not None for pick in find(Pick, subject)) and node not in unconditional([stage])


def _cut_point(condition: Ix, axis: Axis) -> tuple[Ix, bool] | None:
    """The first index at which the condition has changed, and whether it holds from there on."""
    stride = stride_along(condition, axis)
    if stride is None or stride == 0:
        return None
    rest = condition - stride * axis
    if nonnegative(stride - 1):
        return ceil_divide(-rest, stride), True
    return (rest // -stride + 1, False) if nonnegative(-stride - 1) else None


def _assuming(stage: Stage, facts: Sequence[Ix], spans: Sequence[Span]) -> Stage:
    """Take the case that the facts decide, wherever they decide one."""

    def holds(condition: Ix) -> bool | None:
        forms = [condition]
        for span in spans:
            if found := _cut_point(condition, span.axis):
                forms.append(span.axis - found[0] if found[1] else found[0] - 1 - span.axis)
        for form in dict.fromkeys(forms):
            for fact in facts:
                if axes_of(form) & axes_of(fact) or not axes_of(form):
                    if nonnegative(form - fact):
                        return True
                    if nonnegative(-1 - form - fact):
                        return False
        return None

    def decided(node: Any) -> Any:
        if isinstance(node, Axis | Buffer):  # With a simpler extent, it would be another one.
            return node
        truth = holds(node.condition) if isinstance(node, Cases | Pick) else None
        return None if truth is None else node.then if truth else node.otherwise

    while (simpler := rewrite(stage, decided, again=True)) is not stage:
        stage = simpler
    return stage
