"""`torch.cond`, `while_loop`, `scan` and `map` over compiled bodies, each of which takes a list and gives a tuple."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Body = Callable[[list[Any]], Sequence[Any]]
Values = Sequence[Any]


def cond(condition: Any, then: Body, otherwise: Body, operands: Values) -> Values:
    return (then if condition else otherwise)([*operands])


def _passes(test: Body, body: Body, carried: Values, fixed: Values) -> Iterator[Values]:
    """What each pass leaves. With none, that is a copy of the start, since no result may be an operand."""
    if not test([*carried, *fixed])[0]:
        yield [x.clone() if isinstance(x, torch.Tensor) else x for x in carried]
        return
    while True:
        yield (carried := body([*carried, *fixed]))
        if not test([*carried, *fixed])[0]:
            return


def while_loop(test: Body, body: Body, carried: Values, fixed: Values) -> Values:
    return deque(_passes(test, body, carried, fixed), maxlen=1)[0]


def while_loop_stack_output(test: Body, body: Body, carried: Values, fixed: Values) -> Values:
    return _stacked(list(_passes(test, body, carried, fixed)))


def scan(body: Body, carried: Values, sequences: Values, fixed: Values) -> Values:
    rows, count = [], len(carried)
    for items in zip(*(x.unbind() for x in sequences), strict=True):
        results = body([*carried, *items, *fixed])
        carried = results[:count]
        rows.append(results[count:])
    return *carried, *_stacked(rows)


def map_impl(body: Body, sequences: Values, fixed: Values) -> Values:
    return scan(body, (), sequences, fixed)


def _stacked(rows: Sequence[Values]) -> Values:
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


CONTROL_FLOW = {each.__name__: each for each in (cond, while_loop, while_loop_stack_output, scan, map_impl)}
