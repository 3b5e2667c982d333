"""Where a resize samples its operand along one dimension.

The arithmetic is eager's own, rounding for rounding: exact fractions would pick other pixels. Eager has several
kernels, which differ in their roundings and their shortcuts, and `samplings` follows its choice between them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, apply, cases, const, where
from torch_backend._lower.formulas import cubic
from torch_backend._lower.formulas.positions import as_int32, between, rising_lookup
from torch_backend._lower.formulas.taps import Condition, in_range, provided
from torch_backend._lower.table import Spec
from torch_backend._ops.whole import HUGE, cpu_copies_unchanged
from torch_backend._symbolic.guesses import Guess, assuming, guess_zero
from torch_backend._symbolic.index import Extent, Ix, divide_exactly, hint
from torch_backend._symbolic.layout import Shape
from torch_backend._symbolic.ranges import ceil_divide, decide, maximum, minimum, nonnegative, pick

_SHORT_ROW = 64
_SLACK = 2**20  # Rounding moves a position by less than one part in this many of the extent.


def _floor(x: Expr) -> Expr:
    return apply("floor", x.to(torch.float32)).to(torch.int32)  # Eager calls floorf even on doubles.


def when(conditions: Sequence[Ix], then: Expr, otherwise: Expr) -> Expr:
    """A choice by extents, as a value: unlike `cases`, it does not make a copy of the loops for each outcome."""
    for condition in conditions:
        holds = decide(condition)
        then = where(as_int32(condition) >= 0 if holds is None else const(holds, torch.bool), then, otherwise)
    return then


def all_zero(*differences: Extent) -> list[Ix]:
    return [condition for difference in differences for condition in (difference, -difference)]


@dataclass(frozen=True)
class Sampling:
    inputs: Extent
    outputs: Extent
    scale: float | None  # The user's, where eager uses it and not the ratio of the extents.
    mode: str
    align_corners: bool
    dtype: torch.dtype  # Of the weights.
    on_cpu: bool
    contracted: bool  # Whether eager's compiler made an FMA of the coordinate.
    # Each is a list of conditions, which holds if none is negative.
    direct: Sequence[Ix]  # A nearest resize takes eager's kernel that has no tables, which works in float32.
    copies: Sequence[Ix]  # Eager skips the arithmetic, as the extent is unchanged.
    doubles: Sequence[Ix]  # Eager halves the index, as the extent is doubled.

    @property
    def _is_nearest(self) -> bool:
        return self.mode.startswith("nearest")

    @property
    def is_identity(self) -> bool:
        """Whether a linear resize is known to take each element twice, with the weights 1 and 0."""
        return self.mode.endswith("linear") and all(map(nonnegative, self.copies))

    def spoiled(self, x: Expr) -> Expr:
        """What the weight of 0 does to the gradient `x`, if this turns out to be an identity."""
        return when(self.copies, x + x * 0, x) if self.on_cpu and self.mode.endswith("linear") else x

    @property
    def _centre(self) -> Fraction:
        """Where in its pixel a sample lies."""
        return Fraction(0 if self.align_corners or self.mode == "nearest" else 1, 2)

    @property
    def spans(self) -> tuple[Extent, Extent]:
        return (self.inputs - 1, self.outputs - 1) if self.align_corners else (self.inputs, self.outputs)

    def step(self, dtype: torch.dtype) -> Expr:
        """How far the input moves for each output."""
        if self.scale is None:
            inputs, outputs = self.spans
            return when([outputs - 1], as_int32(inputs).to(dtype) / as_int32(outputs).to(dtype), const(0, dtype))
        step = when(self.doubles, const(0.5, dtype), const(1 / self.scale, dtype))
        return when(self.copies, const(1, dtype), step)

    @functools.cached_property
    def exact_step(self) -> Fraction | None:
        """The step, if nothing rounds: a whole number, or one over a power of two."""
        inputs, outputs = self.spans
        if self.scale is not None:
            step = Fraction(1 if all(map(nonnegative, self.copies)) else 1 / self.scale)
        elif isinstance(down := divide_exactly(inputs, outputs), int) and down:
            step = Fraction(down)
        elif isinstance(up := divide_exactly(outputs, inputs), int) and up:
            step = Fraction(1, up)
        else:
            return None
        return step if 1 in step.as_integer_ratio() and step.denominator.bit_count() == 1 else None

    @functools.cached_property
    def _guessed(self) -> tuple[Guess, Sampling] | None:
        """That symbolic extents keep the exact step which they had in tracing, and the sampling if they do."""
        inputs, outputs = self.spans
        if self.scale is not None or not self.on_cpu or hint(inputs) == hint(outputs) or hint(outputs) < 1:
            return None
        step = Fraction(hint(inputs), hint(outputs))
        if not (guess := guess_zero(inputs * step.denominator - outputs * step.numerator)):
            return None
        exact = replace(self, inputs=assuming(self.inputs, [guess]), outputs=assuming(self.outputs, [guess]))
        return (guess, exact) if exact.exact_step else None

    def _coordinate(self, position: Expr) -> Expr:
        step, o = self.step(self.dtype), position.to(self.dtype)
        if not self._centre:
            return step * o
        x = apply("fma", step, o + 0.5, -0.5) if self.contracted else step * (o + 0.5) - 0.5
        return x if self.mode == "bicubic" else apply("max", x, 0)

    def _nearest(self, position: Expr) -> Expr:
        direct = (position.to(torch.float32) + float(self._centre)) * self.step(torch.float32)
        tabulated = self._coordinate(position) + float(self._centre)
        return self._inside(when(self.direct, _floor(direct), _floor(tabulated)))

    def _inside(self, index: Expr) -> Expr:
        return between(index, 0, as_int32(self.inputs - 1))

    def taps(self, position: Expr) -> list[tuple[Expr, Expr]]:
        x = self._coordinate(position)
        first = apply("min", _floor(x), as_int32(self.inputs - 1))
        t = between(x - first.to(self.dtype), 0, 1)
        if self.mode != "bicubic":
            second = when(self.copies, first, first + 1)
            return [(self._inside(first), 1 - t), (self._inside(second), t)]
        weights = cubic.far(t + 1), cubic.near(t), cubic.near(1 - t), cubic.far((1 - t) + 1)
        return [(self._inside(first + n), weight) for n, weight in enumerate(weights, -1)]

    def nearest(self, o: Ix) -> Ix:
        """The element that output `o` of a nearest resize copies."""
        if (step := self.exact_step) is not None:
            return (o * step.numerator + int(self._centre * step.numerator)) // step.denominator
        looked_up = rising_lookup(self._nearest(as_int32(o)), self.inputs, o)
        if not self._guessed:
            return looked_up
        guess, exact = self._guessed
        return pick(guess, exact.nearest(o), looked_up, self.inputs)

    def reads(self, o: Ix) -> list[tuple[Ix, Expr]]:
        """The elements that output `o` of a linear or cubic resize blends, with their weights."""
        if self.is_identity:
            return [(o, const(1, self.dtype)), (o, const(0, self.dtype))]  # Eager makes NaN of inf here too.
        if step := self._untabulated_step:
            return self._exact_reads(o, step)
        looked_up = [(rising_lookup(index, self.inputs, o), weight) for index, weight in self.taps(as_int32(o))]
        if not self._guessed or not self._guessed[1]._untabulated_step:
            return looked_up
        guess, exact = self._guessed
        return [
            (pick(guess, exact_index, index, self.inputs), cases(guess, exact_weight, weight))
            for (exact_index, exact_weight), (index, weight) in zip(exact.reads(o), looked_up, strict=True)
        ]

    @property
    def _untabulated_step(self) -> Fraction | None:
        """Many phases, or short rows with cuts at both ends, cost the CPU more than tables do."""
        if self.mode == "bicubic" or (step := self.exact_step) is None:
            return None
        return step if not self.on_cpu or (step.denominator <= 2 and hint(self.outputs) > _SHORT_ROW) else None

    def _exact_coordinate(self, o: Ix, step: Fraction) -> tuple[Ix, int]:
        """A numerator and a denominator. Splitting the loop turns these into plain loads with constant weights."""
        unit = 2 * step.denominator
        return o * int(step * unit) + int(self._centre * (step - 1) * unit), unit

    def _exact_reads(self, o: Ix, step: Fraction) -> list[tuple[Ix, Expr]]:
        x, unit = self._exact_coordinate(o, step)
        k, n = x // unit, self.inputs
        t = cases(k, as_int32(x - k * unit).to(self.dtype) * (1 / unit), const(0, self.dtype))
        return [(pick(k, k, 0, n), 1 - t), (pick(k, pick(n - 2 - k, k + 1, n - 1, n), minimum(1, n - 1), n), t)]

    def share(self, o: Ix, position: Expr, k: Ix) -> tuple[list[Condition], Expr | None]:
        """When output `o`, whose value is `position`, gives its gradient to element `k`, and with what weight."""
        element, step = as_int32(k), self.exact_step
        if self._is_nearest and step is not None:
            return [k - self.nearest(o)], None
        if self._is_nearest:
            return [self._copies_from(position, element)], None
        if self.mode != "bicubic" and step is not None:
            x, unit = self._exact_coordinate(o, step)
            distance, one = x - k * unit, const(1, self.dtype)
            if isinstance(distance, int):
                weight: Expr = const(1 - abs(distance) / unit, self.dtype)
            else:
                weight = 1 - abs(as_int32(distance).to(self.dtype)) * (1 / unit)
            for beyond_an_end in ([-1 - distance, -k], [distance - 1, k + 1 - self.inputs]):
                weight = provided(beyond_an_end, one, weight)
            return [unit - 1 - distance], weight
        taps = [(index.eq(element), weight) for index, weight in self.taps(position)]
        weights = (where(hit, weight, 0) for hit, weight in taps)
        return [functools.reduce(operator.or_, (hit for hit, _ in taps))], functools.reduce(operator.add, weights)

    def _copies_from(self, position: Expr, element: Expr) -> Expr:
        if self.on_cpu:
            return self._nearest(position).eq(element)
        # CUDA's kernel inverts the formula, and so rounds differently from its own forward.
        ratio = as_int32(self.outputs).to(torch.float32) / as_int32(self.inputs).to(torch.float32)
        ratio = when(self.copies, const(1, torch.float32), const(self.scale, ratio.dtype)) if self.scale else ratio
        start, stop = (apply("fma", k.to(torch.float32), ratio, -float(self._centre)) for k in (element, element + 1))
        return (start <= position.to(torch.float32)) & (position.to(torch.float32) < stop)

    def readers(self, k: Ix) -> tuple[Extent, Callable[[Ix], tuple[Ix, Expr, Sequence[Ix]]]]:
        """A run of outputs that includes all that read element `k`: its length, and a function for its n-th.

        That gives the output as an index, as a value, and the conditions under which it exists.
        """
        # An output reads k if (o + centre) * step lies in [k + low, k + low + width).
        width = 1 if self._is_nearest else 4 if self.mode == "bicubic" else 2
        low = Fraction(0) if self._is_nearest else self._centre - width // 2
        if (step := self.exact_step) is not None:
            offset, scale = low - self._centre * step, 2 * step.denominator
            first = ceil_divide(k * scale + int(offset * scale), int(step * scale))
            return math.ceil(width / step), lambda n: (o := first + n, as_int32(o), in_range([o], [self.outputs]))
        count = minimum(self._most_readers(width), self.outputs)
        rounded = apply("max", self.step(torch.float32), 1 / HUGE)
        lowest = (as_int32(k).to(torch.float32) + float(low)) / rounded - float(self._centre)
        lowest -= as_int32(self.outputs).to(torch.float32) * (1 / _SLACK)
        start = between(apply("ceil", lowest), 0, as_int32(self.outputs - count).to(torch.float32)).to(torch.int32)
        first = rising_lookup(start, self.outputs - count + 1, k)
        return count, lambda n: (first + n, start + as_int32(n), [])

    def _most_readers(self, width: int) -> Extent:
        inputs, outputs = self.spans
        if self.scale is not None:
            most = self.outputs if isinstance(self.outputs, int) else HUGE
            return math.ceil(width * self.scale + 2 * most / _SLACK)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return math.ceil(Fraction(width * outputs, max(inputs, 1)) + Fraction(2 * (outputs + 1), _SLACK))
        return ceil_divide(width * outputs, maximum(inputs, 1)) + 2 * self.outputs // _SLACK + 1


def shortcut(out: Spec, x: Shape, mode: str, backward: bool) -> list[Ix]:
    """The conditions under which eager copies its operand, of shape `x`, rather than blending it."""
    if mode.startswith("nearest") or (
        out.device.type == "cpu" and not cpu_copies_unchanged(mode, len(x) - 2, backward)
    ):
        return [-1]
    return all_zero(*(n - m for n, m in zip(x[2:], out.shape[2:], strict=True)))


def samplings(
    out: Spec,
    inputs: Shape,
    outputs: Shape,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    channels_last: bool,
    backward: bool,
) -> list[Sampling]:
    """One for each resized dimension, as the kernel that eager would run has it."""
    always: list[Ix] = []
    never: list[Ix] = [-1]
    on_cpu, rank = out.device.type == "cpu", len(inputs) - 2
    unchanged = all_zero(*(n - m for n, m in zip(inputs[2:], outputs[2:], strict=True)))
    if backward or channels_last or not on_cpu:
        direct = always
    else:
        direct = [128 - outputs[2] - outputs[3]] if rank == 2 else never
    result = []
    for dim, (n, m) in enumerate(zip(inputs[2:], outputs[2:], strict=True)):
        same = all_zero(n - m)
        if mode == "bicubic":
            copies = unchanged if backward or not on_cpu else never
        elif mode.endswith("linear"):
            copies = same if on_cpu else unchanged
        elif on_cpu:
            copies = direct + same if mode == "nearest" else never
        else:
            copies = never if rank != 2 else unchanged if backward else same
        doubles = direct + all_zero(2 * n - m) if on_cpu and mode == "nearest" else never
        copies, doubles = (never if False in map(decide, each) else each for each in (copies, doubles))
        scale = scales[dim] if scales and not align_corners else None
        dtype = torch.float64 if wide(out.dtype) == torch.float64 else torch.float32
        contracted = not (on_cpu and backward and mode == "bicubic")
        result.append(Sampling(n, m, scale, mode, align_corners, dtype, on_cpu, contracted, direct, copies, doubles))
    return result
