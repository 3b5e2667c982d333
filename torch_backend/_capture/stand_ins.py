"""Correct the Python kernels that stand in for some of eager's while torch traces.

These are reached however the op is spelled, and from within other ops and tensor subclasses too.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx.experimental.symbolic_shapes import guard_or_false

from torch_backend._capture.attention_dropout import scaled_dot_product_attention
from torch_backend._lower.table import aten


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """An inactive dropout returns its input, so a later write reaches that. Torch's stand-in returns a copy."""
    if not train or p == 0 or guard_or_false(input.numel() == 0):
        return input
    return aten.native_dropout.default(input, p, train)[0]


# None keeps the op whole. The ops that torch breaks the shrinks into have other gradients at a NaN.
_KERNELS: dict[torch._ops.OpOverload, Callable[..., Any] | None] = {
    aten.dropout.default: _dropout,
    aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
    aten.hardshrink.default: None,
    aten.softshrink.default: None,
}


@contextlib.contextmanager
def corrected_stand_ins() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, kernel in _KERNELS.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(patch.dict(op.py_kernels))
            for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
                if op.py_kernels.pop(key, None) and kernel:
                    op.py_kernels[key] = kernel
            if kernel:
                op.py_kernels.setdefault(DispatchKey.CompositeImplicitAutograd, kernel)  # Torch may have no stand-in.
            op._dispatch_cache.clear()
        yield
