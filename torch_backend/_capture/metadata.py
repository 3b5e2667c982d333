"""Make tracing give eager's dtypes and strides.

Fake tensors find those of many ops from a decomposition, which orders and promotes the operands in its own way. So the
real op is run on miniatures with the same layouts, and the fake result takes its dtype and its order of dimensions.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_backend._lower.miniature import MOST_RANK, Miniature, named, run, stand_in, traced_value
from torch_backend._lower.table import aten

_CPU = torch.device("cpu")
_EXTENT = 3
# Besides the pointwise ops. Each must take any extents for which equal ones stay equal, and 1 stays 1.
_ON_ANY_DEVICE = """
    floor_divide heaviside ldexp special_xlog1py huber_loss soft_margin_loss smooth_l1_loss mse_loss
    binary_cross_entropy_with_logits native_dropout_backward huber_loss_backward soft_margin_loss_backward
    smooth_l1_loss_backward mse_loss_backward elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward leaky_relu_backward mish_backward softplus_backward softshrink_backward _prelu_kernel
    _prelu_kernel_backward index_fill
""".split()
_ON_THE_CPU = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    native_batch_norm_backward binary_cross_entropy nll_loss_forward nll_loss2d_forward _softmax_backward_data
    _log_softmax_backward_data binary_cross_entropy_backward log_sigmoid_forward log_sigmoid_backward
    native_layer_norm_backward
""".split()
# These cannot be traced with symbolic sizes, so an op with the same operands and result stands in.
_TRACED_LIKE = dict.fromkeys(
    (aten.hardshrink_backward.default, aten.softshrink_backward.default), aten.threshold_backward.default
)


def follow_eager(mode: FakeTensorMode) -> None:
    """Correct what `mode` returns from now on. Dynamo makes a mode for each graph that it hands to a backend."""
    if "dispatch" in vars(mode):
        return
    dispatch, busy = mode.dispatch, False

    def corrected(op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        nonlocal busy
        if busy:  # Within a decomposition, whose result goes to a cache that all modes share.
            return dispatch(op, types, args, kwargs or {})
        busy = True
        try:
            traced = dispatch(_TRACED_LIKE.get(op, op), types, args, kwargs or {})
            with mode:
                if op is aten.glu_backward.default and isinstance(traced, Tensor):
                    return traced.new_empty(traced.shape)  # Always contiguous. A miniature has no halves to show that.
                return _as_in_eager(op, named(op, args, kwargs or {}), traced) if _is_probed(op) else traced
        finally:
            busy = False

    vars(mode)["dispatch"] = corrected


@functools.cache
def _is_probed(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op._schema.is_mutable or op.is_view:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or op._opname in (*_ON_ANY_DEVICE, *_ON_THE_CPU)


def _as_in_eager(op: Any, arguments: dict[str, Any], traced: Any) -> Any:
    results = traced if isinstance(traced, tuple | list) else [traced]
    tensors = [x for x in (*results, *arguments.values()) if isinstance(x, Tensor)]
    devices = ("cpu",) if op._opname in _ON_THE_CPU else ("cpu", "cuda")
    if traced is NotImplemented or not all(_is_plain(x) and x.device.type in devices for x in tensors):
        return traced
    real = run(op, {n: _shape(x) if n == "normalized_shape" else _shrunk(x) for n, x in arguments.items()})
    if isinstance(real, str):
        return traced
    results = [_like(model, x) if model and x is not None else x for model, x in zip(real, results, strict=True)]
    return tuple(results) if isinstance(traced, tuple | list) else results[0]


def _is_plain(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and x.dim() <= MOST_RANK


def _shape(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(min(traced_value(size, _EXTENT), _EXTENT) for size in sizes)


def _sizes_and_strides(x: Tensor) -> tuple[list[int], list[int]]:
    """As in tracing. A stride that depends on data is taken to be dense, and the later dimension the inner one."""
    sizes = [traced_value(size, _EXTENT) for size in x.shape]
    strides = [traced_value(stride, -1) for stride in x.stride()]
    for dim in reversed(range(x.dim())):
        if strides[dim] < 0:
            strides[dim] = max(1, *(size * stride for size, stride in zip(sizes, strides, strict=True)))
    return sizes, strides


def _shrunk(x: Any) -> Any:
    """Keeps what eager goes by: the order of the strides, which are 0 or equal, and which leave a gap."""
    if not isinstance(x, Tensor):
        return tuple(map(_shrunk, x)) if isinstance(x, list | tuple) else stand_in(x)
    sizes, strides = _sizes_and_strides(x)
    small, span, small_span = {0: 0}, 1, 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        small.setdefault(stride, max(max(small.values()) + 1, 0 if stride < span else small_span + (stride > span)))
        if stride and size > 1:
            span, small_span = stride * size, small[stride] * min(size, _EXTENT)
    return Miniature(_shape(x.shape), x.dtype, _CPU, tuple(small[stride] for stride in strides))


def _order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, from the innermost."""
    return sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] > 1, -dim))


def _like(model: Miniature, x: Tensor) -> Tensor:
    if model.shape != _shape(x.shape) or model.strides is None:
        return x
    sizes, strides = _sizes_and_strides(x)
    order = _order(model.shape, model.strides)
    dense, span = [0] * x.dim(), 1
    for dim in order:
        dense[dim], span = span, span * sizes[dim]
    if model.dtype == x.dtype and (0 in sizes or all(n == 1 or a == b for n, a, b in zip(sizes, strides, dense))):
        return x
    step: Any = 1
    for dim in order:
        dense[dim], step = step, step * torch.sym_max(x.shape[dim], 1)
    return x.new_empty_strided(x.shape, dense, dtype=model.dtype)
