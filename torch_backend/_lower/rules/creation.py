"""Copies, casts, and tensors made from numbers."""

from typing import Any

import torch

from torch_backend._ir.expr import Expr, cases, const, inside, iota
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.elementwise import Scalar, Value, element, fitting, fma, opmath
from torch_backend._lower.formulas.positions import narrowest_iota
from torch_backend._lower.table import Spec, aten, lowers, prims
from torch_backend._symbolic.index import Extent
from torch_backend.errors import Rejected


@lowers(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default, prims.convert_element_type.default)
def converted(out: Spec, x: Value, *_: Any, **options: Any) -> View:
    return computed(out.shape, out.dtype, lambda i: element(x, i, out.dtype))


@lowers(aten.copy.default, aten.fill.Tensor)
def copy(out: Spec, target: View, source: Value, non_blocking: bool = False) -> View:
    return converted(out, source)


@lowers(aten.scalar_tensor.default)
def filled(out: Spec, value: Scalar, **options: Any) -> View:
    return converted(out, fitting(value, out.dtype))


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default, aten.fill.Scalar)
def full(out: Spec, *args: Any, **options: Any) -> View:
    return filled(out, args[-1])


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(out: Spec, *_: Any, **options: Any) -> View:
    return filled(out, 1)


@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@lowers(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten._efficientzerotensor.default)
@lowers(aten.empty_strided.default, aten.empty_permuted.default, aten.new_empty_strided.default)
def zeros(out: Spec, *_: Any, **options: Any) -> View:
    """An empty tensor may hold anything, and as a constant it fuses with what fills it."""
    return filled(out, 0)


@lowers(aten.eye.default, aten.eye.m)
def eye(out: Spec, *_: Any, **options: Any) -> View:
    return computed(out.shape, out.dtype, lambda i: inside(i[1] - i[0], 0, 1, const(1, out.dtype), const(0, out.dtype)))


@lowers(aten.arange.start, aten.arange.start_step)
def arange(out: Spec, start: Scalar, end: Scalar, step: Scalar = 1, **options: Any) -> View:
    first, stride = (int(x) if isinstance(x, float) and x.is_integer() and abs(x) < 2**53 else x for x in (start, step))
    if not (isinstance(first, float) or isinstance(stride, float)):
        as_value = iota if out.dtype == torch.int64 else narrowest_iota
        return computed(out.shape, out.dtype, lambda i: as_value(first + stride * i[0]))
    if not out.dtype.is_floating_point:
        raise Rejected("an integer range has a fractional start or step", "give it a floating-point dtype")
    exact = torch.float64 if (out.device.type, out.dtype) == ("cpu", torch.float32) else opmath(out.dtype)
    return computed(
        out.shape,
        out.dtype,
        lambda i: element(start, (), exact) + element(step, (), exact) * narrowest_iota(i[0]).to(exact),
    )


@lowers(aten.arange.default)
def arange_from_zero(out: Spec, end: Scalar, **options: Any) -> View:
    return arange(out, 0, end)


@lowers(aten.linspace.default)
def linspace(out: Spec, start: Scalar, end: Scalar, steps: Extent, **options: Any) -> View:
    if steps == 1:
        return filled(out, start)
    exact = opmath(out.dtype) if out.dtype.is_floating_point or out.device.type != "cpu" else torch.float64
    exact = exact if exact.is_floating_point else torch.float32
    first, last = (element(fitting(x, out.dtype), (), out.dtype).to(exact) for x in (start, end))
    step = (last - first) / iota(steps - 1).to(exact)

    def at(i: Indices) -> Expr:  # Each half is measured from its own end, so that both ends are exact.
        rising = fma(step, narrowest_iota(i[0]).to(exact), first)
        return cases(i[0] - steps // 2, fma(step, narrowest_iota(i[0] + 1 - steps).to(exact), last), rising)

    return computed(out.shape, out.dtype, at)
