"""Activations and their backward ops.

Eager's kernels compare in different ways, so a NaN does not take the same branch in all. These rules follow the
loop that eager uses for each element.
"""

import math

import torch

from torch_backend._ir.expr import Expr, Operand, cases, const, where
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.formulas.eager_loops import in_vector_loop
from torch_backend._lower.formulas.elementwise import (
    Scalar,
    clamped,
    elementwise,
    erf,
    exp,
    expm1,
    fma,
    log1p,
    number,
    pointwise,
    promoting,
    require_floats,
    scaled,
)
from torch_backend._lower.rules.logic import clamp
from torch_backend._lower.table import Spec, aten, dim_of, lowers, with_item
from torch_backend._symbolic.index import product
from torch_backend._symbolic.ranges import pick
from torch_backend.errors import Rejected

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@promoting(aten.relu.default)
def relu(x: Expr) -> Expr:
    return clamped(x, 0, None)


@pointwise(aten.threshold.default)
def threshold(x: Expr, limit: Operand, value: Operand) -> Expr:
    return where(x <= limit, value, x)


@pointwise(aten.threshold_backward.default)
def threshold_backward(grad: Expr, x: Expr, limit: Operand) -> Expr:
    return where(x <= limit, 0, grad)


@lowers(aten.hardtanh.default)
def hardtanh(out: Spec, x: View, low: Scalar = -1, high: Scalar = 1) -> View:
    if x.dtype == torch.bool or (x.dtype == torch.uint8 and number(low, "the lower bound") < 0):
        raise Rejected(f"the bounds do not fit in {x.dtype}")
    return clamp(out, x, low, high)


@pointwise(aten.hardtanh_backward.default, floats=True, with_place=True)
def hardtanh_backward(out: Spec, i: Indices, grad: Expr, x: Expr, low: Operand, high: Operand) -> Expr:
    return where(
        in_vector_loop(out, i), where((x > low) & (x < high), grad, 0), where((x <= low) | (x >= high), 0, grad)
    )


@pointwise(aten.leaky_relu.default, aten._prelu_kernel.default, floats=True)
def leaky_relu(x: Expr, slope: Operand = 0.01) -> Expr:
    return where(x > 0, x, x * slope)


@pointwise(aten.leaky_relu_backward.default, floats=True)
def leaky_relu_backward(grad: Expr, x: Expr, slope: Operand, is_result: bool = False) -> Expr:
    return where(x > 0, grad, grad * slope)


@lowers(aten._prelu_kernel_backward.default)
def prelu_backward(outs: tuple[Spec, Spec], grad: View, x: View, slope: View) -> tuple[View, View]:
    of_slope = elementwise(outs[1], lambda grad, x: where(x > 0, 0, x * grad), grad, x)
    return elementwise(outs[0], leaky_relu_backward, grad, x, slope), of_slope


def _unless_positive(x: Expr, value: Expr) -> Expr:
    """`expm1` of a vector of zeros costs nothing."""
    return where(x > 0, 0, value)


@pointwise(aten.elu.default, floats=True)
def elu(x: Expr, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Expr:
    return where(x > 0, scaled(x, scale), scaled(expm1(_unless_positive(x, scaled(x, input_scale))), alpha * scale))


@pointwise(aten.celu.default, floats=True)
def celu(x: Expr, alpha: Operand = 1) -> Expr:
    return where(x > 0, x, scaled(expm1(_unless_positive(x, x / alpha)), alpha))


@pointwise(aten.elu_backward.default, floats=True, with_place=True)
def elu_backward(
    out: Spec, i: Indices, grad: Expr, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Expr
) -> Expr:
    below = x + alpha * scale if is_result else scaled(exp(scaled(x, input_scale)), alpha * scale)
    negative, positive = scaled(grad, input_scale) * below, scaled(grad, scale)
    is_vector = in_vector_loop(out, i, has_avx512_form=True)
    return where(is_vector, where(x > 0, positive, negative), where(x <= 0, negative, positive))


@promoting(aten.sigmoid.default)
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


promoting(aten.sigmoid_backward.default)(lambda grad, y: grad * (1 - y) * y)
promoting(aten.tanh_backward.default)(lambda grad, y: grad * (1 - y * y))


@pointwise(aten.silu.default, floats=True)
def silu(x: Expr) -> Expr:
    return x / (1 + exp(-x))


@pointwise(aten.silu_backward.default, floats=True)
def silu_backward(grad: Expr, x: Expr) -> Expr:
    return grad * sigmoid(x) * fma(x, 1 - sigmoid(x), 1)


def _gelu_decay(x: Expr) -> Expr:
    """exp(-2u), for the tanh form's (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which is cheaper and does not cancel."""
    return exp(x * fma(x * x, -2 * _GELU_SLOPE * _GELU_CUBIC, -2 * _GELU_SLOPE))


def _normal_cdf(x: Expr) -> Expr:
    return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)


def _is_gelu_of_onednn_with_avx512(out: Spec) -> bool:
    if out.device.type != "cpu" or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if out.operand_format != torch.contiguous_format or product(out.shape) == 1 or out.dtype == torch.float64:
        return False
    has_type = out.dtype != torch.float16 or torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return has_type and torch.backends.cpu.get_cpu_capability() == "AVX512"


@pointwise(aten.gelu.default, floats=True, with_place=True)
def gelu(out: Spec, i: Indices, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x / (1 + _gelu_decay(x))
    if _is_gelu_of_onednn_with_avx512(out):
        # That kernel overflows before it halves, and gives NaN at infinity, as this form of x / sqrt(2) does.
        return x * (1 + erf(fma(x, math.sqrt(0.5) - 1, x))) * 0.5
    return x * _normal_cdf(x)


@pointwise(aten.gelu_backward.default, floats=True)
def gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate != "tanh":
        return grad * fma(x, exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)), _normal_cdf(x))
    gate = 1 / (1 + _gelu_decay(x))
    return grad * fma(x * gate * (1 - gate), fma(x * x, 6 * _GELU_SLOPE * _GELU_CUBIC, 2 * _GELU_SLOPE), gate)


@pointwise(aten.softplus.default, floats=True)
def softplus(x: Expr, beta: Operand = 1, limit: Operand = 20) -> Expr:
    smooth = log1p(exp(scaled(x, beta)))
    return where(scaled(x, beta) > limit, x, smooth if beta == 1 else smooth / beta)


@pointwise(aten.softplus_backward.default, floats=True)
def softplus_backward(grad: Expr, x: Expr, beta: Operand, limit: Operand) -> Expr:
    odds = exp(scaled(x, beta))
    return where(scaled(x, beta) > limit, grad, grad * odds / (odds + 1))


def _mish_gate(x: Expr) -> Expr:
    """tanh(log1p(exp(x))), which is 1 to the last bit long before the exponential's square overflows."""
    grown = exp(clamped(x, None, 20))
    return (excess := grown * (grown + 2)) / (excess + 2)


@pointwise(aten.mish.default, floats=True)
def mish(x: Expr) -> Expr:
    return x * _mish_gate(x)


@pointwise(aten.mish_backward.default, floats=True)
def mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = _mish_gate(x)
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def log_sigmoid(x: Expr) -> Expr:
    return clamped(x, None, 0) - log1p(exp(-abs(x)))


@lowers(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(outs: tuple[Spec, Spec], x: View) -> tuple[View, View]:
    require_floats(x)
    result, scratch = outs  # The second is for eager's backward on the CPU, and is empty on CUDA.
    if scratch.shape != x.shape:
        return elementwise(result, log_sigmoid, x), elementwise(scratch, lambda: const(0, x.dtype))
    return elementwise(result, log_sigmoid, x), elementwise(scratch, lambda x: exp(-abs(x)), x)


@lowers(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(out: Spec, grad: View, x: View, scratch: View) -> View:
    def formula(grad: Expr, x: Expr) -> Expr:
        odds = exp(-abs(x))
        return grad * (where(x < 0, 1, odds) / (1 + odds))

    return elementwise(out, formula, grad, x)


@pointwise(aten.hardsigmoid.default, floats=True)
def hardsigmoid(x: Expr) -> Expr:
    return clamped(x + 3, 0, 6) * (1 / 6)


@pointwise(aten.hardsigmoid_backward.default, floats=True)
def hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    return where(abs(x) < 3, grad * (1 / 6), 0)


@pointwise(aten.hardswish.default, floats=True)
def hardswish(x: Expr) -> Expr:
    return x * clamped(x + 3, 0, 6) * (1 / 6)


@pointwise(aten.hardswish_backward.default, floats=True, with_place=True)
def hardswish_backward(out: Spec, i: Indices, grad: Expr, x: Expr) -> Expr:
    curved = grad * fma(x, 1 / 3, 0.5)
    is_vector = in_vector_loop(out, i, has_avx512_form=True)
    return where(x <= -3, 0, where(is_vector, where(x >= 3, grad, curved), where(x < 3, curved, grad)))


@pointwise(aten.hardshrink_backward.default, aten.softshrink_backward.default, floats=True, with_place=True)
def shrink_backward(out: Spec, i: Indices, grad: Expr, x: Expr, gap: Operand) -> Expr:
    return where(in_vector_loop(out, i), where(abs(x) > gap, grad, 0), where(abs(x) <= gap, 0, grad))


@lowers(aten.hardshrink.default)
def hardshrink(out: Spec, x: View, gap: Scalar = 0.5) -> View:
    require_floats(x)
    return elementwise(out, lambda x, gap: where(abs(x) <= gap, 0, x), x, gap)


@pointwise(aten.softshrink.default, floats=True)
def softshrink(x: Expr, gap: Operand = 0.5) -> Expr:
    return where(x > gap, x - gap, where(x < -gap, x + gap, x * 0))


@lowers(aten.glu.default)
def glu(out: Spec, x: View, dim: int = -1) -> View:
    require_floats(x)
    dim = dim_of(dim, x.rank)
    gate = x.reindexed(out.shape, lambda i: with_item(i, dim, i[dim] + out.shape[dim]))
    return elementwise(out, lambda x, gate: x / (1 + exp(-gate)), x.reindexed(out.shape, lambda i: i), gate)


@lowers(aten.glu_backward.default)
def glu_backward(out: Spec, grad: View, x: View, dim: int) -> View:
    dim = dim_of(dim, x.rank)
    half = grad.shape[dim]
    require_floats(x)
    if grad.dtype != x.dtype:
        raise Rejected("the gradient and the input have different types")

    def at(i: Indices) -> Expr:
        j = with_item(i, dim, pick(i[dim] - half, i[dim] - half, i[dim], half))
        gate = sigmoid(x[with_item(j, dim, j[dim] + half)])
        return cases(i[dim] - half, grad[j] * gate * (1 - gate) * x[j], grad[j] * gate)

    return computed(out.shape, out.dtype, at)
