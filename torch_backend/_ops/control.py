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
    """What each pass leaves. With none, that is the start."""
    if not test([*carried, *fixed])[0]:
        yield _copied(carried)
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
    if not len(sequences[0]):  # As in eager, one step on zeros shows the shapes of the empty stacks.
        results = body([*carried, *(x.new_zeros(x.shape[1:]) for x in sequences), *fixed])
        return *_copied(carried), *(None if x is None else x.new_empty((0, *x.shape)) for x in results[count:])
    for items in zip(*(x.unbind() for x in sequences), strict=True):
        results = body([*carried, *items, *fixed])
        carried = results[:count]
        rows.append(results[count:])
    return *carried, *_stacked(rows)


def map_impl(body: Body, sequences: Values, fixed: Values) -> Values:
    return scan(body, (), sequences, fixed)


def _copied(start: Values) -> Values:
    """No result may be an operand."""
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in start]


def _stacked(rows: Sequence[Values]) -> Values:
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


CONTROL_FLOW = {each.__name__: each for each in (cond, while_loop, while_loop_stack_output, scan, map_impl)}
