"""`embedding_bag`: on a CPU a reduction over each bag's rows, and on a GPU a scatter of the rows into their bags."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_backend._ir.expr import Check, Expr, Failure, Iota, cases, identity, iota, where
from torch_backend._ir.view import Computed, Indices, Inlined, View, computed, in_memory, reduction, scan
from torch_backend._lower.formulas.elementwise import as_type, greatest, is_nan, least, opmath, require_floats
from torch_backend._lower.formulas.places import Datum, accumulated, filled, loaded
from torch_backend._lower.formulas.positions import position_type
from torch_backend._lower.table import Spec, aten, lowers
from torch_backend._symbolic.index import Axis, Extent, Ix, Lookup, stride_along
from torch_backend._symbolic.ranges import maximum, minimum, nonnegative
from torch_backend._target import CpuTarget
from torch_backend.errors import Rejected

_SUM, _MEAN, _MAX = range(3)
_BAD_INDEX = Failure(RuntimeError, "embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be {}")
_BAD_OFFSET = Failure(
    RuntimeError, "embedding_bag: offsets must start at 0 and rise to at most the input's length, but one is {}"
)


def _equal_length(offsets: View, count: Extent) -> Extent | None:
    """Of all bags, if the offsets are a range that says so, as they are for a matrix of indices."""
    (bag,) = offsets.own_indices
    if not (isinstance(offsets, Computed) and isinstance(offsets.element, Iota) and isinstance(bag, Axis)):
        return None
    step = stride_along(offsets.element.index, bag)
    return step if step is not None and (offsets.element.index, count) == (step * bag, step * offsets.numel) else None


def _checked_offset(offsets: View, k: Ix, count: Extent) -> Expr:
    value, before = (offsets[(n,)].to(torch.int64) for n in (k, maximum(k - 1, 0)))
    is_rising = cases(-k, value.eq(0), before <= value)
    return Check(is_rising & (value >= 0) & (value <= iota(count)), value, _BAD_OFFSET, (value,))


def _over_bag(op: str, bag: Ix, term: Callable[[Ix], Expr], offsets: View, count: Extent, ends: Extent) -> Expr:
    """`term` combined over the positions of a bag's indices. Bags from `ends` on reach to the last index."""
    if (length := _equal_length(offsets, count)) is not None and ends == offsets.numel - 1:
        return reduction(op, [length], lambda k: term(bag * length + k[0]))
    checked = computed(offsets.shape, torch.int64, lambda i: _checked_offset(offsets, i[0], count))
    starts = offsets.derived.setdefault(("starts", count), in_memory(checked))
    start = starts[(bag,)]
    stop = cases(ends - 1 - bag, starts[(minimum(bag + 1, offsets.numel - 1),)], iota(count))

    def within(k: Indices) -> Expr:
        value = term(Lookup(start, count + 1, False) + k[0])
        return cases(Lookup(stop - start, count + 1, False) - 1 - k[0], value, identity(op, value.dtype))

    return reduction(op, [count], within)


def _bag_of_each(out: Spec, offsets: View, count: Extent) -> View:
    """For each of `count` indices, the last offset that is not past it. Tables with the same offsets share this."""
    dtype = position_type(count + offsets.numel)
    if (length := _equal_length(offsets, count)) is not None:
        return Inlined((count,), dtype, lambda i: iota(i[0] // length, dtype))

    def start(i: Indices) -> list[Datum]:
        return [Datum(_checked_offset(offsets, i[0], count), count + 1, _BAD_OFFSET)]

    starts = accumulated(out, filled((count + 1,), dtype, 0), filled(offsets.shape, dtype, 1), start)
    bags = computed((count,), dtype, lambda i: scan("add", count, i[0], lambda k: starts[(k,)]) - 1)
    return offsets.derived.setdefault(("bags", count), bags)


def _require_plain(indices: View, bags: Extent, *table: Extent) -> None:
    if indices.rank != 1 or 0 in table or not all(nonnegative(extent - 1) for extent in (indices.numel, bags)):
        raise Rejected("the indices, the table or the bags may be empty")


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    outs: tuple[Spec, ...],
    weight: View,
    indices: View,
    offsets: View,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: View | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> list[View]:
    out, count, (bags, width), dtype = outs[0], indices.numel, outs[0].shape, opmath(outs[0].dtype)
    require_floats(out)
    _require_plain(indices, bags, *weight.shape)
    owners, end = _bag_of_each(out, offsets, count), iota(count)
    # Where the last offset is short of the end, eager's fast kernel drops the rest. Its other one does not.
    is_fast = out.device.type == "cpu" and out.dtype != torch.float64 and padding < 0 and mode != _MAX
    drops = include_last_offset and is_fast
    spec = Spec((count, width), dtype, out.device, out.target)
    looked_up = loaded(spec, weight, lambda i: (Datum(indices[i[:1]], weight.shape[0], _BAD_INDEX), i[1]))
    assert isinstance(looked_up, Computed)
    rows = Inlined(spec.shape, dtype, looked_up.at)  # Fusion would take each bag to read them all, and store them.

    def bag(k: Ix) -> Lookup:
        owner = owners[(k,)]
        return Lookup(least(owner, iota(bags - 1, owner.dtype)) if include_last_offset else owner, bags, False)

    def per_bag(op: str, start: float, term: Callable[[Indices], Expr], *columns: Extent) -> View:
        """Padding gives `start`, which is the op's identity."""
        kind = term((0,) * (1 + len(columns))).dtype

        def at(i: Indices) -> Expr:
            return term(i) if padding < 0 else where(indices[i[:1]].eq(padding), start, term(i))

        def reduced(i: Indices) -> Expr:
            return _over_bag(op, i[0], lambda k: at((k, *i[1:])), offsets, count, bags if drops else bags - 1)

        if isinstance(out.target, CpuTarget):
            return computed((bags, *columns), kind, reduced)
        terms = computed((count, *columns), kind, at)
        return accumulated(out, filled((bags, *columns), kind, start), terms, lambda i: (bag(i[0]), *i[1:]), op)

    def length(i: Indices) -> Expr:
        following = offsets[(minimum(i[0] + 1, bags - 1),)].to(torch.int64)
        return cases(bags - 2 - i[0], following, end) - offsets[i].to(torch.int64)

    def term(i: Indices) -> Expr:
        value = rows[i] * factors[i[:1]].to(dtype) if factors else rows[i]
        is_scattered = drops and not isinstance(out.target, CpuTarget)
        return where(owners[i[:1]].to(torch.int64) < iota(bags), value, 0) if is_scattered else value

    sizes = computed((bags,), torch.int64, length) if padding < 0 else per_bag("add", 0, lambda i: iota(1))
    if mode == _MAX:  # Only a bag's first row can make it NaN, and the first of equal rows gets the gradient.
        first = per_bag("min", 2**62, lambda i: iota(i[0]))
        peaks = per_bag(
            "max",
            -math.inf,
            lambda i: where(is_nan(rows[i]) & first[(bag(i[0]),)].ne(iota(i[0])), -math.inf, rows[i]),
            width,
        )

        def candidate(i: Indices) -> Expr:
            peak = peaks[bag(i[0]), i[1]]
            return where(rows[i].eq(peak) | is_nan(peak), iota(i[0]), 2**62)

        winners, nobody = per_bag("min", 2**62, candidate, width), 0 if out.device.type == "cpu" else -1
        result = computed(out.shape, out.dtype, lambda i: where(sizes[i[:1]].eq(0), 0, peaks[i]))
        chosen = computed(
            out.shape,
            outs[3].dtype,
            lambda i: where(sizes[i[:1]].eq(0), nobody, indices[(Lookup(least(winners[i], end - 1), count, False),)]),
        )
    else:
        sums = per_bag("add", 0, term, width)
        means = computed(out.shape, out.dtype, lambda i: sums[i] / greatest(sizes[i[:1]], 1).to(dtype))
        result = means if mode == _MEAN else as_type(sums, out.dtype)
        chosen = filled(outs[3].shape, outs[3].dtype, 0)
    return [
        result,
        computed(outs[1].shape, outs[1].dtype, lambda i: bag(i[0]).value),
        computed(outs[2].shape, outs[2].dtype, lambda i: cases(bags - 1 - i[0], sizes[i], iota(0))),
        chosen,
    ]


def _members(
    out: Spec, grad: View, indices: View, offsets: View, owners: View, padding: int
) -> tuple[Callable[[Ix], Ix], Callable[[Ix], Expr]]:
    """For each index, its bag, and whether it counts there. Eager's forward pass does not always give the `owners`.

    One that does not count gets a 0 by selection, since a product with 0 would keep a NaN.
    """
    _require_plain(indices, *grad.shape)
    owners, bags = _bag_of_each(out, offsets, indices.numel) if owners.numel == 0 else owners, grad.shape[0]

    def bag(k: Ix) -> Ix:
        return Lookup(greatest(least(owners[(k,)].to(torch.int64), iota(bags - 1)), 0), bags, False)

    def counts(k: Ix) -> Expr:
        return (owners[(k,)].to(torch.int64) < iota(bags)) & indices[(k,)].ne(padding)

    return bag, counts


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    out: Spec,
    grad: View,
    indices: View,
    offsets: View,
    owners: View,
    sizes: View,
    chosen: View,
    rows: Extent,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: View | None,
    padding: int = -1,
) -> View:
    if scale_by_frequency:
        raise Rejected("a bag's gradient is not scaled by frequency")
    zeros, dtype = filled(out.shape, out.dtype, 0), opmath(out.dtype)
    if mode == _MAX:
        terms = computed(grad.shape, dtype, lambda i: where(sizes[i[:1]].eq(0), 0, grad[i]))
        return accumulated(out, zeros, terms, lambda i: (Datum(greatest(chosen[i], 0), rows, _BAD_INDEX), i[1]))
    bag, counts = _members(out, grad, indices, offsets, owners, padding)

    def term(i: Indices) -> Expr:
        value = grad[bag(i[0]), i[1]].to(dtype)
        value = value * factors[i[:1]].to(dtype) if factors else value
        value = value * (1 / greatest(sizes[(bag(i[0]),)], 1).to(dtype)) if mode == _MEAN else value
        return where(counts(i[0]), value, 0)

    terms = computed((indices.numel, grad.shape[1]), dtype, term)
    return accumulated(out, zeros, terms, lambda i: (Datum(indices[i[:1]], rows, _BAD_INDEX), i[1]))


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def factors_backward(
    out: Spec, grad: View, weight: View, indices: View, offsets: View, owners: View, mode: Any, padding: int = -1
) -> View:
    bag, counts = _members(out, grad, indices, offsets, owners, padding)
    spec = Spec((indices.numel, grad.shape[1]), opmath(grad.dtype), out.device, out.target)
    rows = loaded(spec, weight, lambda i: (Datum(indices[i[:1]], weight.shape[0], _BAD_INDEX), i[1]))

    def at(i: Indices) -> Expr:
        dot = reduction("add", grad.shape[1:], lambda k: grad[bag(i[0]), k[0]].to(spec.dtype) * rows[i + k])
        return where(counts(i[0]), dot, 0)

    return computed(out.shape, out.dtype, at)
