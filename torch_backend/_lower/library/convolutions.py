"""The forms of a convolution."""

import math
from typing import Any

import torch

from torch_backend._ir.dtypes import wide
from torch_backend._ir.expr import Expr, const
from torch_backend._ir.view import Indices, View, computed
from torch_backend._lower.builder import copy_of
from torch_backend._lower.formulas.taps import combined, provided
from torch_backend._lower.formulas.windows import slidings, tap_of
from torch_backend._lower.library.site import Site, plus
from torch_backend._symbolic.index import hint, product
from torch_backend._symbolic.layout import Shape, dense_strides
from torch_backend._target import CudaTarget

_TENSOR_CORE_CHANNELS = 8
_MOST_TAPS = 9  # Of float32. Past that oneDNN, which keeps operands in registers, is faster.


def _channels_last(shape: Shape) -> Shape:
    return dense_strides(shape, (0, 2, 3, 1))


def convolution(site: Site, x: View, weight: View, bias: View | None, *settings: Any) -> Any:
    builder = site.builder
    shape = builder.sizes.shape(site.example.shape)
    if _suits_channels_last(site, x, weight, shape) and site.node not in site.escaping:
        operands = [builder.with_strides(view, _channels_last(view.shape)) for view in (x, weight)]
        strides = _channels_last(shape)
    else:
        operands, strides = [builder.as_traced(x), builder.as_traced(weight)], None
    later = bias is not None and x.dtype == wide(x.dtype) and site.feeds_a_kernel
    result = site.call(
        torch.convolution,
        *operands,
        None if bias is None or later else builder.as_traced(bias),
        *settings,
        strides=strides,
    )
    if bias is None or not later:
        return result
    return plus(result, bias.reindexed(shape, lambda i: [i[1]]))


def convolution_backward(site: Site, grad: View, x: View, weight: View, *settings: Any) -> Any:
    if not _suits_channels_last(site, x, weight, grad.shape):
        return None
    operands = [site.builder.with_strides(view, _channels_last(view.shape)) for view in (grad, x, weight)]
    strides = [_channels_last(x.shape), _channels_last(weight.shape), None]
    return site.call(site.node.target, *operands, *settings, strides=strides)


def _suits_channels_last(site: Site, x: View, weight: View, result: Shape) -> bool:
    """It spares oneDNN two reorders of the activations, and makes its reorder of the weights dearer."""
    if site.device.type == "cuda":
        return x.rank == 4 and _takes_tensor_cores(site, x, weight, result)
    if not (site.has_onednn and x.rank == 4 and x.dtype in (torch.float32, torch.bfloat16)):
        return False
    if x.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False  # Torch's own kernels then run, which are up to ten times as slow on channels-last pixels.
    return weight.shape[2:] == (1, 1) or hint(weight.numel) <= 2 * hint(x.numel + product(result))


def _takes_tensor_cores(site: Site, x: View, weight: View, result: Shape) -> bool:
    """cuDNN's kernels for those are channels last, so it would transpose any other operands itself."""
    cudnn: Any = torch.backends.cudnn
    target, channels = site.target, (x.shape[1], result[1])
    since = {torch.float16: 70, torch.bfloat16: 80} | (
        {torch.float32: 80} if cudnn.conv.fp32_precision == "tf32" else {}
    )
    if not (cudnn.enabled and isinstance(target, CudaTarget) and target.architecture >= since.get(x.dtype, math.inf)):
        return False
    return weight.shape[1] in channels and all(hint(count) % _TENSOR_CORE_CHANNELS == 0 for count in channels)


def _is_depthwise(weight: View, groups: int) -> bool:
    return groups != 1 and weight.shape[1] == 1


def is_stencil(x: View, weight: View, groups: int) -> bool:
    taps = product(weight.shape[2:])
    few = isinstance(taps, int) and taps * (1 + (x.dtype != wide(x.dtype))) <= _MOST_TAPS
    return few and _is_depthwise(weight, groups) and weight.shape[0] == x.shape[1] and x.dtype == weight.dtype


def stencil(site: Site, x: View, weight: View, bias: View | None, shape: Shape, *settings: Any) -> View:
    """A small depthwise convolution is bound by memory, so it does best fused with what follows."""
    windows, dtype = slidings(x.rank - 2, weight.shape[2:], *settings), wide(x.dtype)
    site.builder.items.append(by_tap := copy_of(weight))
    site.builder.assign_buffer(by_tap, dense_strides(weight.shape, (*range(1, weight.rank), 0)), site.device)

    def at(i: Indices) -> Expr:
        def term(tap: Indices) -> Expr:
            index, conditions = tap_of(x, windows, i, tap)
            return provided(conditions, x[index] * by_tap[(i[1], 0, *tap)], const(0, dtype))

        total = combined("add", weight.shape[2:], term)
        return total if bias is None else total + bias[(i[1],)].to(dtype)

    return computed(shape, x.dtype, at)
