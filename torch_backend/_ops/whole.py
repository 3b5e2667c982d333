"""Ops that stand for torch's own, which AOTAutograd would otherwise break into dozens of small ones.

Each runs as eager's single op when it is not fused, and reports eager's strides in tracing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

_library = torch.library.Library("restride", "FRAGMENT")
# The last two change nothing here. They tell a compiler what decides eager's rounding: whether the operand suits
# its channels-last kernel, and whether an extent reaches HUGE, near where float32 stops counting single pixels.
_RESIZE = "SymInt[] size, float[]? scales, str mode, bool align_corners, bool antialias, bool channels_last, bool huge"
HUGE = 2**22
MODES = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    "linear": "upsample_linear",
    "bilinear": "upsample_bilinear",
    "trilinear": "upsample_trilinear",
    "bicubic": "upsample_bicubic",
}


def _define(name: str, arguments: str, eager: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, eager, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    return getattr(torch.ops.restride, name).default


def _upsample(
    suffix: str, rank: int, scales: Sequence[float] | None, mode: str, align_corners: bool, antialias: bool, *_: bool
) -> Callable[..., Tensor]:
    """ATen's op for a mode, given the arguments that follow the sizes."""
    name = f"_{MODES[mode]}{rank}d_aa" if antialias else f"{MODES[mode]}{rank}d"
    rest = [*([] if mode.startswith("nearest") else [align_corners]), *(scales or ())]
    return lambda *first: getattr(torch.ops.aten, name + suffix).default(*first, *rest)


def _adjoint(forward: Any, backward: Any, settings: Callable[..., Sequence[Any]]) -> None:
    """Make two linear ops each other's derivative. `settings` finds the arguments of one from those of the other."""

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.settings = settings(*inputs)

    def derivative(op: Any, ctx: Any, grad: Tensor) -> Any:
        return op(grad, *ctx.settings), *[None] * len(ctx.settings)

    for op, other in ((forward, backward), (backward, forward)):
        torch.library.register_autograd(op, functools.partial(derivative, other), setup_context=remember, lib=_library)


def _interpolate(x: Tensor, size: Sequence[int], *how: Any) -> Tensor:
    return _upsample("", len(size), *how)(x, size)


def _interpolate_backward(grad: Tensor, size: Sequence[int], *how: Any) -> Tensor:
    return _upsample("_backward", len(size), *how)(grad, grad.shape[2:], [*grad.shape[:2], *size])


@functools.cache
def cpu_copies_unchanged(mode: str, rank: int, backward: bool) -> bool:
    """Whether a resize to the same size is a copy. If not, its weights of 0 make NaN of an infinity."""
    x = torch.full((1, 1, *[2] * rank), math.inf, dtype=torch.float32, device="cpu")
    op = _interpolate_backward if backward else _interpolate
    return bool(op(x, x.shape[2:], None, mode, False, False).isinf().all())


def _resized(x: Tensor, size: Sequence[int], *how: Any) -> Tensor:
    shape = *x.shape[:2], *size
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _resized_back(
    grad: Tensor, size: Sequence[int], scales: Any, mode: str, _: bool, antialias: bool, *how: Any
) -> Tensor:
    keeps_format = mode in ("bilinear", "trilinear") or (mode.startswith("nearest") and len(size) == 2)
    return _resized(grad, size) if keeps_format and not antialias else grad.new_empty((*grad.shape[:2], *size))


interpolate = _define("interpolate", f"Tensor x, {_RESIZE}", _interpolate, _resized)
interpolate_backward = _define("interpolate_backward", f"Tensor grad, {_RESIZE}", _interpolate_backward, _resized_back)
_adjoint(interpolate, interpolate_backward, lambda x, size, *rest: (x.shape[2:], *rest))


def _grown(x: Tensor, widths: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    for n, width in enumerate(widths):
        shape[-1 - n // 2] += width
    return x.new_empty(shape)


def _circular_pad_backward(grad: Tensor, widths: Sequence[int]) -> Tensor:
    for n, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim, head, tail = -1 - n, max(before, 0), max(after, 0)
        period = grad.shape[dim] - head - tail
        first, middle, last = grad.split([head, period, tail], dim)
        grad = middle.clone()
        grad.narrow(dim, period - head, head).add_(first)
        grad.narrow(dim, 0, tail).add_(last)
        grad = torch.constant_pad_nd(grad, [0, 0] * n + [head - before, tail - after])
    return grad.contiguous()


circular_pad = _define(
    "circular_pad",
    "Tensor x, SymInt[] widths",
    lambda x, widths: torch.nn.functional.pad(x, widths, mode="circular"),
    _grown,
)
circular_pad_backward = _define(
    "circular_pad_backward",
    "Tensor grad, SymInt[] widths",
    _circular_pad_backward,
    lambda grad, widths: _grown(grad, [-width for width in widths]),
)
_adjoint(circular_pad, circular_pad_backward, lambda x, widths: (widths,))
