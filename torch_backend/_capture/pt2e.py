"""PT2E's `quantized_decomposed` ops are traced through, by the Python functions that are their kernels in eager."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backend._ops.overrides import has_only_torchs_kernel

_MODULE = "torch.ao.quantization.fx._decomposed"  # The ops exist only once the program has imported it.
_PER_TENSOR = ("quantize_per_tensor", "dequantize_per_tensor")
# The others branch on their data.
_TRACEABLE = (
    *_PER_TENSOR,
    *("quantize_per_channel", "dequantize_per_channel", "dequantize_per_channel_group"),
    *("choose_qparams_per_token", "quantize_per_token", "dequantize_per_token"),
)


def pt2e_decompositions() -> dict[Any, Callable[..., Any]]:
    if (module := sys.modules.get(_MODULE)) is None:
        return {}
    ops, kernels = torch.ops.quantized_decomposed, vars(module)
    if not all(getattr(kernels.get(name), "__globals__", None) is kernels for name in _TRACEABLE):
        return {}  # The program has rebound a name, which does not change what eager runs.
    found = {getattr(ops, name).default: kernels[name] for name in _TRACEABLE}
    found |= {getattr(ops, name).tensor: functools.partial(_with_tensors, kernels[name]) for name in _PER_TENSOR}
    return {op: kernel for op, kernel in found.items() if is_torchs_pt2e_op(op)}


def is_torchs_pt2e_op(op: Any) -> bool:
    """Whether it is one of them, and no program has given it another kernel. A packet stands for all its overloads."""
    if not str(op).startswith("quantized_decomposed."):
        return False
    overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, torch._ops.OpOverloadPacket) else [op]
    return all(map(has_only_torchs_kernel, overloads))


def _with_tensors(
    kernel: Callable[..., Any], x: Tensor, scale: Tensor, zero: Tensor, *rest: Any, **options: Any
) -> Any:
    """Eager reads the scale and the zero point as numbers. Tensors of rank 0 promote as those do."""
    if not x.dim() or scale.numel() != 1 or zero.numel() != 1 or options.get("out_dtype") not in (None, torch.float32):
        return NotImplemented
    return kernel(x, scale.double().reshape(()), zero.reshape(()), *rest, **options)
