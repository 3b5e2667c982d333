"""Losses and their backward ops."""

from collections.abc import Callable
from typing import Any

import torch

from torch_backend._ir.expr import Check, Expr, Failure, const, iota, where
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.elementwise import (
    Formula,
    clamped,
    common_type,
    element,
    elementwise,
    exp,
    log,
    log1p,
    opmath,
    require_floats,
)
from torch_backend._lower.formulas.positions import position_type
from torch_backend._lower.formulas.rowwise import RowWise, same
from torch_backend._lower.rules.activations import log_sigmoid
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend._symbolic.index import Ix, Lookup
from torch_backend.errors import Rejected

NONE, MEAN, SUM = range(3)
BAD_TARGET = Failure(IndexError, "Target {} is out of bounds.")
BAD_PROBABILITY = Failure(RuntimeError, "all elements of input and target should be between 0 and 1")


def _loss(out: Spec, reduction: int, formula: Formula, x: View, target: View, *weights: View | None) -> View:
    require_floats(out)
    if x.shape != target.shape:
        raise Rejected("the input and the target have different shapes", "broadcast them first")
    common = torch.promote_types(out.dtype, target.dtype)  # Some losses round a wider result to the input's type.
    # Eager stores each loss before it reduces them, so one that overflows a half type makes the mean infinite.
    losses = elementwise(Spec(x.shape, out.dtype, out.device, out.target), formula, x, target, *weights, dtype=common)
    if reduction == NONE:
        return losses
    rows = RowWise(losses, None)
    return rows.result(out, (rows.mean if reduction == MEAN else rows.sum)(same, losses))


def _gradient(out: Spec, reduction: int, slope: Formula, grad: View, x: View, *others: View | None) -> View:
    def formula(grad: Expr, *operands: Expr) -> Expr:
        return slope(*operands) * (grad / iota(x.numel).to(grad.dtype) if reduction == MEAN else grad)

    return elementwise(out, formula, grad, x, *others)


def _register(forward: Any, backward: Any, loss: Formula, slope: Formula, *defaults: float) -> None:
    """A loss of an input, a target and maybe a parameter."""

    @lowers(forward.default)
    def forward_rule(out: Spec, x: View, target: View, reduction: int = MEAN, *given: float) -> View:
        return _loss(out, reduction, lambda x, target: loss(x, target, *(given or defaults)), x, target)

    @lowers(backward.default)
    def backward_rule(out: Spec, grad: View, x: View, target: View, reduction: int, *given: float) -> View:
        return _gradient(out, reduction, lambda x, target: slope(x, target, *given), grad, x, target)


def _huber(x: Expr, target: Expr, delta: float) -> Expr:
    distance = abs(x - target)
    return where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))


def _smooth_l1(x: Expr, target: Expr, beta: float) -> Expr:
    distance = abs(x - target)
    return where(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta)


def _smooth_l1_slope(x: Expr, target: Expr, beta: float) -> Expr:
    return where(x - target <= -beta, -1, where(x - target >= beta, 1, (x - target) / beta))


_register(aten.mse_loss, aten.mse_loss_backward, lambda x, t: (x - t) * (x - t), lambda x, t: 2 * (x - t))
_register(aten.huber_loss, aten.huber_loss_backward, _huber, lambda x, t, delta: clamped(x - t, -delta, delta), 1.0)
_register(aten.smooth_l1_loss, aten.smooth_l1_loss_backward, _smooth_l1, _smooth_l1_slope, 1.0)


@lowers(aten.soft_margin_loss.default)
def soft_margin_loss(out: Spec, x: View, target: View, reduction: int = MEAN) -> View:
    """Eager makes it and its gradient from whole ops, so a step overflows where the tensor's type does."""
    return _loss(out, reduction, lambda x, t: log1p(_rounded(exp(_rounded(-x * t, out.dtype)), out.dtype)), x, target)


@lowers(aten.soft_margin_loss_backward.default)
def soft_margin_loss_backward(out: Spec, grad: View, x: View, target: View, reduction: int) -> View:
    common = common_type(x, target)

    def slope(x: Expr, t: Expr) -> Expr:
        odds = _rounded(exp(_rounded(-x * t, common)), common)
        return _rounded(-t * odds, out.dtype) / (1 + odds)

    return _gradient(out, reduction, slope, grad, x, target)


def _rounded(x: Expr, dtype: torch.dtype) -> Expr:
    return x.to(dtype).to(x.dtype)


def _weighted(x: Expr, weight: Expr | None) -> Expr:
    return x if weight is None else x * weight


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(out: Spec, x: View, target: View, weight: View | None = None, reduction: int = MEAN) -> View:
    def formula(p: Expr, t: Expr, weight: Expr | None) -> Expr:
        loss = (t - 1) * clamped(log1p(-p), -100, None) - t * clamped(log(p), -100, None)
        return _weighted(Check((p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), loss, BAD_PROBABILITY, ()), weight)

    return _loss(out, reduction, formula, x, target, weight)


@lowers(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    out: Spec, grad: View, x: View, target: View, weight: View | None = None, reduction: int = MEAN
) -> View:
    def slope(p: Expr, t: Expr, weight: Expr | None) -> Expr:
        return _weighted((p - t) / clamped((1 - p) * p, 1e-12, None), weight)

    return _gradient(out, reduction, slope, grad, x, target, weight)


@lowers(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    out: Spec, x: View, target: View, weight: View | None = None, positive: View | None = None, reduction: int = MEAN
) -> View:
    def formula(x: Expr, t: Expr, weight: Expr | None, positive: Expr | None) -> Expr:
        boost = None if positive is None else (positive - 1) * t + 1
        return _weighted((1 - t) * x - _weighted(log_sigmoid(x), boost), weight)

    return _loss(out, reduction, formula, x, target, weight, positive)


def _per_target(x: View, target: View, ignored: Ix, dtype: torch.dtype, at: Callable[[Indices, Ix], Expr]) -> View:
    """`at(index, class)` for each target, and 0 for one that is ignored."""
    classes = x.shape[min(x.rank - 1, 1)]
    if classes == 0 or x.rank != target.rank + 1:
        raise Rejected("there are no classes" if classes == 0 else "the target's rank does not suit the input's")

    def value(i: Indices) -> Expr:
        label = target[i].to(torch.int64)
        skipped = label.eq(iota(ignored))
        safe = where(skipped, 0, label)
        checked = Check((safe >= 0) & (safe < iota(classes)), safe, BAD_TARGET, (label,))
        return where(skipped, 0, at(i, Lookup(checked, classes, False)).to(dtype))

    return computed(target.shape, dtype, value)


def _class_weight(weight: View | None, label: Ix, dtype: torch.dtype) -> Expr:
    return const(1, dtype) if weight is None else weight[(label,)].to(dtype)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    outs: tuple[Spec, Spec], x: View, target: View, weight: View | None, reduction: int, ignored: Ix
) -> tuple[View, View]:
    require_floats(x)
    dtype = opmath(x.dtype)
    rows = RowWise(target, None, dtype)
    losses = _per_target(
        x, target, ignored, dtype, lambda i, c: -x[(*i[:1], c, *i[1:])] * _class_weight(weight, c, dtype)
    )
    if reduction == NONE and x.rank > 1:
        return elementwise(outs[0], same, losses), elementwise(outs[1], same, 0)
    total = rows.sum(same, losses)
    weights = rows.sum(same, _per_target(x, target, ignored, dtype, lambda i, c: _class_weight(weight, c, dtype)))
    if reduction == MEAN:
        total = rows.per_row(lambda total, weights: total / weights, total, weights)
    return rows.result(outs[0], total), rows.result(outs[1], weights)


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    out: Spec, grad: View, x: View, target: View, weight: View | None, reduction: int, ignored: Ix, weights: View
) -> View:
    dtype, dim = opmath(x.dtype), min(x.rank - 1, 1)

    def slope(i: Indices, label: Ix) -> Expr:
        pull = -element(grad, i, dtype) * _class_weight(weight, label, dtype)
        return pull / weights[()] if reduction == MEAN else pull

    slopes = _per_target(x, target, ignored, dtype, slope)
    narrow = position_type(x.shape[dim])

    def at(i: Indices) -> Expr:
        row = (*i[:dim], *i[dim + 1 :])
        return where(iota(i[dim], narrow).eq(target[row].to(narrow)), slopes[row], 0)

    return computed(out.shape, out.dtype, at)
