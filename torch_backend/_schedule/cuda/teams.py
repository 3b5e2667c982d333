"""Select the instructions for an accumulator that a team of threads updates.

A reduction combines each pass's terms as a tree, and then the team's totals, which keeps the error near eager's.
A scan combines each vector's terms, scans those totals over the team, and links the passes by a carry.
"""

from collections.abc import Sequence

import torch

from torch_backend._ir.expr import Buffer, Expr, Load, apply, identity
from torch_backend._ir.kernel import Store
from torch_backend._ir.loops import Assign, Statement
from torch_backend._schedule.cuda.thread_code import Exchange
from torch_backend._schedule.cuda.tuning import TUNING
from torch_backend._symbolic.index import Extent

Phases = tuple[list[Statement], list[Statement], list[Statement]]  # Before the passes, in each, and after them.


def team_reduction(op: str, total: Load, terms: Sequence[Expr], passes: Extent) -> Phases:
    part = _tree(op, terms)
    if passes == 1:  # A sum starts from 0, so that of -0.0 is 0.0.
        return [], [], [Exchange(op, total, part + 0 if op == "add" else part, None)]
    long = not isinstance(passes, int) or passes > TUNING.float32_passes
    dtype = torch.float64 if long and (op, total.dtype) == ("add", torch.float32) else total.dtype
    running = _beside(total, "so_far", dtype)
    start, step = _set(running, identity(op, dtype)), _set(running, part.to(dtype), op)
    return [start], [step], [Exchange(op, total, running.to(total.dtype), None)]


def team_scan(op: str, carry: Load, terms: Sequence[Expr], results: Sequence[Load], lanes: int) -> Phases:
    """Each of `results` gets the scan up to its term. A thread's terms are adjacent in runs of `lanes`."""
    steps: list[Statement] = []
    for first in range(0, len(terms), lanes):
        run, before = terms[first : first + lanes], _beside(results[first], "before", carry.dtype)
        steps.append(Exchange(op, before, _tree(op, run), carry))
        so_far: Expr = before
        for result, term in zip(results[first:], run):
            so_far = apply(op, so_far, term)
            steps.append(_set(result, so_far))
    return [_set(carry, identity(op, carry.dtype))], steps, []


def _beside(register: Load, suffix: str, dtype: torch.dtype) -> Load:
    return Load(Buffer(f"{register.buffer.name}_{suffix}", dtype, register.buffer.length), register.index)


def _set(register: Load, value: Expr, combine: str | None = None) -> Statement:
    return Assign((Store(register.buffer, register.index, value, combine),))


def _tree(op: str, values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return apply(op, _tree(op, values[:half]), _tree(op, values[half:])) if half else values[0]
