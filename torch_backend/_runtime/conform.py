"""Hold what eager ops return to what tracing promised, since kernels address memory by the promise.

The three checks take the value, its traced shape, strides, dtype and device, and words for where it came from.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_backend.errors import RestrideError

Ints = tuple[int, ...]
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def as_traced(x: Any, shape: Ints, strides: Ints, dtype: torch.dtype, device: torch.device, source: str) -> Tensor:
    """For a kernel or a view: the same values in plain memory, with the traced dtype and strides."""
    if type(x) not in PLAIN_TENSORS or x.layout is not torch.strided or x.shape != shape or x.device != device:
        of_traced_shape(x, shape, strides, dtype, device, source)
        if x.layout != torch.strided or torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python):
            misjudged(f"a {type(x).__name__} with layout {x.layout}", "a plain dense tensor", source)
    if x.dtype is dtype and not (x.is_neg() or x.is_conj() or x._is_zerotensor()):
        if x.stride() == strides or 0 in shape or all(a == b or n == 1 for n, a, b in zip(shape, x.stride(), strides)):
            return x
    result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    first = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    result[first].copy_(x[first])
    return result


def of_traced_shape(
    x: Any, shape: Ints, strides: Ints, dtype: torch.dtype, device: torch.device, source: str
) -> Tensor:
    """For a tensor that is only returned. It stays as eager made it, but other code has counted on its shape."""
    if not isinstance(x, Tensor):
        misjudged(f"a {type(x).__name__}", "a tensor", source)
    if x.shape != shape:
        misjudged(f"of shape {list(x.shape)}", list(shape), source)
    if x.device != device:
        misjudged(f"on {x.device}", device, source)
    return x


def with_traced_strides(
    x: Any, shape: Ints, strides: Ints, dtype: torch.dtype, device: torch.device, source: str
) -> Any:
    """For a value that is only handed whole to eager ops, which check it themselves."""
    if type(x) in PLAIN_TENSORS and x.layout is torch.strided and x.stride() != strides and x.shape == shape:
        return as_traced(x, shape, strides, x.dtype, x.device, source)
    return x


def size_of(x: Any, dim: int) -> int:
    """Sizes are read before the check, which is left to report a wrong rank."""
    return x.size(dim) if isinstance(x, Tensor) and dim < x.dim() else 0


def misjudged(found: object, traced: object, source: str) -> NoReturn:
    raise RestrideError(
        f"restride: {source} is {found}, where tracing expected {traced}. Either a condition on a data-dependent size "
        "does not hold (a torch._check, or sizes that must match), or the op's fake implementation is wrong."
    )
