"""Loops that tracing unrolls into long chains. Each makes a function and its arguments from a number of steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Workload = tuple[Callable[..., Any], tuple[Tensor, ...]]
Step = Callable[[Tensor, Tensor, int], Any]
STEPS: dict[str, Step] = {}
CHAINS: dict[str, Callable[[int], Workload]] = {}
WIDTH = 20


def chain(step: Step) -> Step:
    """`step(table, x, n)` changes the table in place, or returns the next one. Both have a few rows to spare."""
    STEPS[step.__name__] = step
    CHAINS[step.__name__] = lambda count: in_sequence([step] * count)
    return step


def in_sequence(steps: Sequence[Step]) -> Workload:
    def fn(x: Tensor) -> Tensor:
        table = x * 0.5
        for n, step in enumerate(steps):
            result = step(table, x, n)
            table = table if result is None else result
        return table * x

    return fn, (torch.rand(len(steps) + 9, WIDTH),)


def _some_rows(x: Tensor) -> Tensor:
    return (x[:, 0] * 8).long()


@chain
def rows(table: Tensor, x: Tensor, n: int) -> None:
    table[n] = x[0]


@chain
def rows_from_the_end(table: Tensor, x: Tensor, n: int) -> None:
    table[-1 - n] = x[n]


@chain
def columns(table: Tensor, x: Tensor, n: int) -> None:
    table.view(WIDTH, -1)[:, n] = x[n]


@chain
def cells(table: Tensor, x: Tensor, n: int) -> None:
    table[n // 7, n % 7] = x[n, 1]


@chain
def strided_slices(table: Tensor, x: Tensor, n: int) -> None:
    table[n : n + 6 : 2, n % 3 :: 3] = x[1, 2] + n


@chain
def diagonals(table: Tensor, x: Tensor, n: int) -> None:
    table.diagonal(-n).add_(x[n, 0])


@chain
def added_rows(table: Tensor, x: Tensor, n: int) -> None:
    table[n] += x[n + 1]


@chain
def added_windows(table: Tensor, x: Tensor, n: int) -> None:
    table.view(-1)[3 * n : 3 * n + WIDTH] += x[n]


@chain
def added_blocks(table: Tensor, x: Tensor, n: int) -> None:
    table[n : n + 4, n % 9 : n % 9 + 8] += x[:4, :8]


@chain
def recurrence(table: Tensor, x: Tensor, n: int) -> None:
    table[n + 2] = (table[n + 1] - table[n]) * 0.5 + x[n]


@chain
def cell_recurrence(table: Tensor, x: Tensor, n: int) -> None:
    i, j = n // 8 + 1, n % 8 + 1
    table[i, j] = (table[i - 1, j] + table[i, j - 1] + table[i - 1, j - 1]) * 0.3 + x[i, j]


@chain
def earlier_rows(table: Tensor, x: Tensor, n: int) -> None:
    table[n + 1] = table[: n + 1].mean(0) + x[n]


@chain
def shifted_rows(table: Tensor, x: Tensor, n: int) -> None:
    table[1:-1] = (table[2:] + table[:-2]) * 0.5


@chain
def masked_writes(table: Tensor, x: Tensor, n: int) -> None:
    table[x > 1 - 1 / (n + 2)] = n


@chain
def index_writes(table: Tensor, x: Tensor, n: int) -> None:
    table[_some_rows(x)[n : n + 1] + n] = x[n]


@chain
def looked_up_rows(table: Tensor, x: Tensor, n: int) -> Tensor | None:
    table[n % 8] = x[n]
    return table[_some_rows(x)] if n % 10 == 9 else None


@chain
def cats(table: Tensor, x: Tensor, n: int) -> Tensor:
    return torch.cat([table[1:], x[n : n + 1]])


@chain
def split_cats(table: Tensor, x: Tensor, n: int) -> Tensor:
    return torch.cat([table[: n + 1], x[:1], table[n + 2 :]])


@chain
def pads(table: Tensor, x: Tensor, n: int) -> Tensor:
    return F.pad(table, (1, -1, -1, 1), value=n)


@chain
def reflections(table: Tensor, x: Tensor, n: int) -> Tensor:
    return F.pad(table[:, 1:-2], (2, 1), "reflect")


@chain
def rolls(table: Tensor, x: Tensor, n: int) -> Tensor:
    return table.roll(1 + n % 3, n % 2).flip(n % 2)


@chain
def wheres(table: Tensor, x: Tensor, n: int) -> Tensor:
    return torch.where(x > 1 / (n + 2), table, table * 0.5 + x)


@chain
def triangles(table: Tensor, x: Tensor, n: int) -> Tensor:
    return table.tril(n % 5) + table.triu(n % 7) * 0.5


@chain
def shuffles(table: Tensor, x: Tensor, n: int) -> Tensor:
    return table.t().reshape(x.shape)


@chain
def views(table: Tensor, x: Tensor, n: int) -> Tensor:
    return table.t()[None][0].t()


@chain
def shuffles_of_rank_4(table: Tensor, x: Tensor, n: int) -> Tensor:
    return table.view(-1, 2, 5, 2).permute(2, 0, 3, 1).flip(2).reshape(x.shape)


@chain
def slices(table: Tensor, x: Tensor, n: int) -> Tensor:
    return torch.cat([table, x[:2]])[1:-1]


@chain
def squares(table: Tensor, x: Tensor, n: int) -> Tensor:
    return table * table * 0.5 + table.flip(1) * 0.25


@chain
def nested_lookups(table: Tensor, x: Tensor, n: int) -> Tensor:
    return F.pad(table[_some_rows(table)][1:], (0, 0, 0, 1))
