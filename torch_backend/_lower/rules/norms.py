"""Layer, RMS, group and batch norm, forward and backward.

Each is `(x - mean) * rstd * weight + bias`, where rstd is 1 / sqrt(variance + eps). They differ in
the rows that the statistics are taken over, and in the dimensions that the weight varies along.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from torch_backend._ir.expr import Expr, const, iota, where
from torch_backend._ir.view import Assembled, Indices, Part, View, computed, in_memory
from torch_backend._lower.formulas.eager_loops import vector_bytes
from torch_backend._lower.formulas.elementwise import fma, is_inf, require_floats, sqrt
from torch_backend._lower.formulas.positions import as_int32
from torch_backend._lower.formulas.rowwise import RowWise, same
from torch_backend._lower.table import Spec, aten, lowers, with_item
from torch_backend._symbolic.index import Extent, hint, product
from torch_backend._symbolic.layout import flatten, unflatten
from torch_backend._symbolic.ranges import ceil_divide
from torch_backend.errors import Rejected

Maybe: TypeAlias = "View | None"
Results: TypeAlias = "tuple[View | None, ...]"
_LEAST_SAMPLED_MAP = 1024  # Elements.
_SAMPLED_PARTS = 8  # A variance's rounding error grows by at most this factor.


def _times(x: Expr, weight: Expr | None) -> Expr:
    return x if weight is None else x * weight


def _affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    return _times(x, weight) if bias is None else x + bias if weight is None else fma(x, weight, bias)


def _centered(x: Expr, mean: Expr | None) -> Expr:
    return x if mean is None else x - mean


def _standard(x: Expr, mean: Expr | None, rstd: Expr) -> Expr:
    return _centered(x, mean) * rstd


def _rstd(rows: RowWise, squares: View, eps: float) -> View:
    return rows.per_row(lambda squares: 1 / sqrt(squares / rows.count + eps), squares)


def _merged_rstd(rows: RowWise, first: View, squares: View, eps: float) -> View:
    """Eager merges the moments of parts of a row into empty ones, which multiplies the square of the `first` mean by 0.

    So a row is NaN if that square overflows. If only the variance does, the row is normalized to 0.
    """
    spoiled = rows.per_row(lambda first, total: where(is_inf(first * first), math.nan, total), first, squares)
    return _rstd(rows, spoiled, eps)


def _first_merged_mean(out: Spec, rows: RowWise, x: View, mean: View, dims: Sequence[int], rough: Maybe = None) -> View:
    """In eager's CPU kernel, that of the first vector lane, unless the moments of a remainder are there before it.

    An element's position within `dims` tells its lane. Measured from a `rough` mean, it shares the variance's pass.
    """
    if out.device.type != "cpu" or x.dtype == torch.float16:  # No square of a float16 overflows in float32.
        return mean
    step, lanes = vector_bytes() // x.dtype.itemsize, vector_bytes() // rows.dtype.itemsize
    if isinstance(rows.length, int) and rows.length % step != 0:
        return mean if rows.length < step else rows.per_row(lambda: const(0, rows.dtype))

    def in_first_lane(i: Indices) -> Expr:
        position = flatten([i[dim] for dim in dims], [x.shape[dim] for dim in dims])
        value = _centered(x[i].to(rows.dtype), rough[i] if rough else None)
        return where((as_int32(position) & (lanes - 1)).eq(0), value, 0)

    def first(total: Expr, mean: Expr, rough: Expr | None) -> Expr:
        length, of_lane = iota(rows.length), _affine(total * (lanes / rows.count), None, rough)
        if isinstance(rows.length, int):
            return of_lane
        return where(length < step, mean, where((length & (step - 1)).eq(0), of_lane, 0))

    return rows.per_row(first, rows.sum(same, computed(x.shape, rows.dtype, in_first_lane)), mean, rough)


def _normalized(out: Spec, rows: RowWise, x: View, mean: Maybe, rstd: View, weight: Maybe, bias: Maybe) -> View:
    def formula(x: Expr, mean: Expr | None, rstd: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
        return _affine(_standard(x, mean, rstd), weight, bias)

    return rows.each(formula, x, mean, rstd, weight, bias, dtype=out.dtype)


def _input_gradient(out: Spec, rows: RowWise, grad: View, x: View, mean: Maybe, rstd: View, weight: Maybe) -> View:
    """The gradient of the standardized value, less its parts along the two directions that standardizing removes."""
    standard, pull = rows.each(_standard, x, mean, rstd), rows.each(_times, grad, weight)
    level = mean and rows.mean(same, pull)
    # Eager scales the sum and not its terms, so one that overflows gives NaN rather than 0.
    moment = rows.mean(lambda pull, x, mean: pull * _centered(x, mean), pull, x, mean)
    slope = rows.per_row(_times, moment, rstd)

    def formula(pull: Expr, standard: Expr, level: Expr | None, slope: Expr, rstd: Expr) -> Expr:
        return _standard(pull - standard * slope, level, rstd)

    return rows.each(formula, pull, standard, level, slope, rstd, dtype=out.dtype)


def _affine_gradients(across: RowWise, grad: View, x: View, mean: Maybe, rstd: View) -> tuple[View, View]:
    of_weight = across.sum(lambda grad, *rest: grad * _standard(*rest), grad, x, mean, rstd)
    return of_weight, across.sum(same, grad)


def _reshaped(out: Spec | None, x: View) -> Maybe:
    """A small result, such as a statistic, in the shape and type that eager gives it."""
    if out is None:
        return None
    return computed(out.shape, out.dtype, lambda i: x[unflatten(flatten(i, out.shape), x.shape)])


def _last_rows(x: View, shape: Sequence[Extent], *parameters: Maybe) -> RowWise:
    _check_types(x, *parameters)
    rows = RowWise(x, range(x.rank - len(shape), x.rank))
    if rows.length == 0:
        raise Rejected("the rows to normalize are empty")
    return rows


def _check_types(x: View, *parameters: Maybe) -> None:
    require_floats(x)
    types = {parameter.dtype for parameter in parameters if parameter}
    if not (types <= {x.dtype} or (types == {torch.float32} and x.dtype.itemsize == 2)):
        raise Rejected("the input and the parameters have different types", "convert them to one type")


@lowers(aten.native_layer_norm.default)
def layer_norm(outs: Any, x: View, shape: Sequence[Extent], weight: Maybe, bias: Maybe, eps: float) -> Results:
    rows = _last_rows(x, shape, weight, bias)
    mean, squares = rows.moments(x)
    rstd = _merged_rstd(rows, _first_merged_mean(outs[0], rows, x, mean, rows.dims), squares, eps)
    result = _normalized(outs[0], rows, x, mean, rstd, weight, bias)
    return result, rows.result(outs[1], mean), rows.result(outs[2], rstd)


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    outs: Any, grad: View, x: View, shape: Sequence[Extent], mean: Maybe, rstd: View, weight: Maybe, *_: Any
) -> Results:
    rows, across = _last_rows(x, shape), RowWise(x, range(x.rank - len(shape)))
    of_input = outs[0] and _input_gradient(outs[0], rows, grad, x, mean, rstd, weight)
    sums = _affine_gradients(across, grad, x, mean, rstd)
    return of_input, *(out and across.result(out, total) for out, total in zip(outs[1:], sums, strict=False))


@lowers(aten._fused_rms_norm.default)
def rms_norm(outs: Any, x: View, shape: Sequence[Extent], weight: Maybe, eps: float | None) -> Results:
    rows = _last_rows(x, shape, weight)
    rstd = _rstd(rows, rows.sum(lambda x: x * x, x), torch.finfo(rows.dtype).eps if eps is None else eps)
    return _normalized(outs[0], rows, x, None, rstd, weight, None), rows.result(outs[1], rstd)


@lowers(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    outs: Any, grad: View, x: View, shape: Sequence[Extent], rstd: View, weight: Maybe, wanted: Any
) -> Results:
    return layer_norm_backward(outs, grad, x, shape, None, rstd, weight)


class _Groups:
    """[N, C, ...] seen as [N, groups, C / groups, ...]."""

    def __init__(self, x: View, groups: Extent) -> None:
        if x.numel == 0:
            raise Rejected("the tensor to normalize is empty")
        self.size, self.channels = x.shape[1] // groups, x.shape[1]
        self.shape = (x.shape[0], groups, self.size, *x.shape[2:])
        self.rows = RowWise(self.split(x), range(2, x.rank + 1))

    def split(self, x: View) -> View:
        return x.reindexed(self.shape, lambda i: (i[0], i[1] * self.size + i[2], *i[3:]))

    def parameter(self, x: Maybe) -> Maybe:
        shape = (*self.shape[1:3], *(1 for _ in self.shape[3:]))
        return x and x.reindexed(shape, lambda i: (i[0] * self.size + i[1],))

    def of_channels(self, x: View) -> View:
        """A value for each sample and group, repeated for the group's channels."""
        shape = (self.shape[0], self.channels, *(1 for _ in self.shape[3:]))
        return x.reindexed(shape, lambda i: (i[0], i[1] // self.size, *(0 for _ in x.shape[2:])))

    def joined(self, out: Spec, x: View) -> View:
        return computed(out.shape, out.dtype, lambda i: x[(i[0], i[1] // self.size, i[1] % self.size, *i[2:])])


def _sampled_mean(rows: RowWise, x: View, dim: int) -> Maybe:
    """Over the start of each map, whose dimensions begin at `dim`, if that saves a pass over a large one.

    It is 0 where its square would overflow: distances from such an outlier's mean would drown the other elements.
    """
    if x.rank <= dim or hint(product(x.shape[dim:])) < _LEAST_SAMPLED_MAP:
        return None
    sample = x.reindexed(with_item(x.shape, dim, ceil_divide(x.shape[dim], _SAMPLED_PARTS)), lambda i: i)
    mean = RowWise(sample, rows.dims).mean(same, sample)
    return rows.per_row(lambda mean: where(is_inf(mean * mean), 0, mean), mean)


def _nan_if_infinite(mean: Expr, value: Expr) -> Expr:
    return where(is_inf(mean), math.nan, value)


@lowers(aten.native_group_norm.default)
def group_norm(
    outs: Any, x: View, weight: Maybe, bias: Maybe, n: Extent, c: Extent, area: Extent, count: int, eps: float
) -> Results:
    _check_types(x, weight, bias)
    groups = _Groups(x, count)
    rows, x = groups.rows, groups.split(x)
    rough = _sampled_mean(rows, x, 3)
    mean, squares = rows.moments(x, rough)
    if rough:  # Eager subtracts an infinite mean from the element that made it so.
        squares = rows.per_row(_nan_if_infinite, mean, squares)
    if outs[0].operand_format in (torch.channels_last, torch.channels_last_3d):
        first = mean  # That kernel subtracts the mean's square from the mean square, to the same effect.
    else:
        # Lanes matter only in groups of whole vectors. So a position may count from the map or from the sample, and
        # either lets one loop run over the channels of all groups.
        is_aligned = isinstance(area, int) and area % vector_bytes() == 0
        first = _first_merged_mean(outs[0], rows, x, mean, range(3 if is_aligned else 1, x.rank), rough)
        mean = rows.per_row(_nan_if_infinite, mean, mean) if rough else mean
    rstd = _merged_rstd(rows, first, squares, eps)
    result = _normalized(outs[0], rows, x, mean, rstd, groups.parameter(weight), groups.parameter(bias))
    return groups.joined(outs[0], result), rows.result(outs[1], mean), rows.result(outs[2], rstd)


def _together(first: View, second: View) -> tuple[View, View]:
    """Both in one table. Nothing can then read one before the other is done, so they share a pass."""
    table = Assembled((2, *first.shape), first.dtype, [Part(first, lambda i: (0, *i)), Part(second, lambda i: (1, *i))])
    return table.reindexed(first.shape, lambda i: (0, *i)), table.reindexed(first.shape, lambda i: (1, *i))


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(outs: Any, grad: View, x: View, mean: View, rstd: View, weight: Maybe, *_: Any) -> Results:
    """One pass sums each channel's map. What is done with groups is done on those few sums."""
    groups, maps = _Groups(x, mean.shape[1]), RowWise(x, range(2, x.rank))
    # What the passes need of a group is put in memory for each channel, so that their loops know nothing of groups.
    mean, rstd = in_memory(groups.of_channels(mean)), groups.of_channels(rstd)
    weight = weight and weight.reindexed(maps.kept, lambda i: i[1:2])
    moment, total = _together(maps.sum(lambda grad, x, mean: grad * (x - mean), grad, x, mean), maps.sum(same, grad))

    def group_mean(sums: View) -> View:
        weighted = groups.split(maps.per_row(_times, sums, weight))
        totals = groups.of_channels(RowWise(weighted, 2).sum(same, weighted))
        return maps.per_row(lambda total, rstd: total * rstd / groups.rows.count, totals, rstd)

    def formula(grad: Expr, x: Expr, mean: Expr, scale: Expr, slope: Expr, level: Expr) -> Expr:
        return grad * scale - (x - mean) * slope - level

    slope = maps.per_row(lambda moment, rstd: moment * rstd * rstd, group_mean(moment), rstd)
    operands = grad, x, mean, maps.per_row(_times, rstd, weight), in_memory(slope), in_memory(group_mean(total))
    of_input, samples = outs[0] and maps.each(formula, *operands, dtype=outs[0].dtype), RowWise(total, 0)
    return of_input, *map(_reshaped, outs[1:], (samples.sum(_times, moment, rstd), samples.sum(same, total)))


def _channel_rows(x: View, *parameters: Maybe) -> RowWise:
    _check_types(x, *parameters)
    return RowWise(x, (0, *range(2, x.rank)))


def _scale_and_shift(out: Spec, rows: RowWise, x: View, mean: Any, rstd: View, weight: Maybe, bias: Maybe) -> View:
    """Like eager, do all that depends on the channel alone first."""
    scale = rows.per_row(_times, rstd, rows.spread(weight))
    shift = rows.per_row(lambda mean, scale, bias: _affine(-mean, scale, bias), mean, scale, rows.spread(bias))
    return rows.each(fma, x, scale, shift, dtype=out.dtype)


def _running_rstd(rows: RowWise, variance: Maybe, eps: float) -> View:
    return rows.per_row(lambda variance: 1 / sqrt(variance + eps), rows.spread(variance))


def _saved(out: Spec, rows: RowWise, x: Any) -> View:
    """In inference, the CPU saves no statistics."""
    return computed(out.shape, out.dtype, lambda i: const(0, out.dtype)) if out.shape == (0,) else rows.result(out, x)


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_inference(
    outs: Any, x: View, weight: Maybe, bias: Maybe, mean: View, variance: View, momentum: float, eps: float
) -> Results:
    rows = _channel_rows(x, weight, bias, mean, variance)
    center, rstd = rows.spread(mean), _running_rstd(rows, variance, eps)
    result = _scale_and_shift(outs[0], rows, x, center, rstd, weight, bias)
    return result, _saved(outs[1], rows, center), _saved(outs[2], rows, rstd)


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    outs: Any,
    x: View,
    weight: Maybe,
    bias: Maybe,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if not training:
        results = batch_norm_in_inference(outs, x, weight, bias, running_mean, running_variance, momentum, eps)
        return *results, *map(_reshaped, outs[3:], (running_mean, running_variance))
    if x.numel == 0:
        raise Rejected("the tensor to normalize is empty")
    rows = _channel_rows(x, weight, bias, running_mean, running_variance)
    mean, squares = rows.moments(x)
    rstd = _rstd(rows, squares, eps)
    unbiased = rows.per_row(lambda squares: squares / (rows.count - 1), squares)
    updated = (
        rows.result(out, rows.per_row(lambda old, new: old * (1 - momentum) + new * momentum, rows.spread(old), new))
        for out, old, new in zip(outs[3:], (running_mean, running_variance), (mean, unbiased), strict=False)
    )
    result = _scale_and_shift(outs[0], rows, x, mean, rstd, weight, bias)
    return result, rows.result(outs[1], mean), rows.result(outs[2], rstd), *updated


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    outs: Any, x: View, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> Results:
    if not training:
        raise Rejected("batch norm in inference needs running statistics")
    return batch_norm(outs, x, weight, bias, None, None, training, momentum, eps)


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    outs: Any,
    grad: View,
    x: View,
    weight: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    saved_mean: Maybe,
    saved_rstd: Maybe,
    training: bool,
    eps: float,
    wanted: Any,
) -> Results:
    rows = _channel_rows(x)
    mean = rows.spread(saved_mean if training else running_mean)
    rstd = rows.per_row(same, rows.spread(saved_rstd)) if training else _running_rstd(rows, running_variance, eps)
    moment = rows.sum(lambda grad, x, mean: grad * (x - mean), grad, x, mean)  # Scaled afterwards, as in eager.
    sums = rows.per_row(_times, moment, rstd), rows.sum(same, grad)
    scale = rows.per_row(_times, rstd, rows.spread(weight))
    if training:  # The weight is the same along a row, so the two sums serve the input's gradient too.
        slope = rows.per_row(lambda total, rstd: total * rstd / rows.count, sums[0], rstd)
        level = rows.per_row(lambda total: total / rows.count, sums[1])
        grad = rows.each(lambda g, x, mean, slope, level: g - level - (x - mean) * slope, grad, x, mean, slope, level)
    of_input = outs[0] and rows.each(_times, grad, scale, dtype=outs[0].dtype)
    return of_input, *(out and rows.result(out, total) for out, total in zip(outs[1:], sums, strict=True))
