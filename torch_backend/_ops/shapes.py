"""Broadcasting of shapes that are themselves data, as in MLIR's `shape.broadcast`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_backend._ops.failures import require

MISMATCH = "the shapes do not broadcast: axis {} has extents {} and {}"
NEGATIVE = "the shapes do not broadcast: axis {} has the negative extent {}"


def broadcast_shapes(*extents: Tensor) -> Tensor:
    """The shape to which these shapes broadcast. Each, like the result, is a 1-D int64 tensor of extents."""
    _check(extents)
    return torch.ops.restride.broadcast_shapes(list(extents))


def _check(shapes: Sequence[Tensor]) -> None:
    if not shapes:
        raise TypeError("broadcast_shapes needs at least one shape")
    for shape in shapes:
        if not isinstance(shape, Tensor):
            raise TypeError(f"a shape must be a 1-D int64 tensor, but got {shape!r}")
        if shape.dim() != 1 or shape.dtype != torch.int64:
            raise TypeError(f"a shape must be a 1-D int64 tensor, but got a {shape.dim()}-D tensor of {shape.dtype}")
        if shape.device != shapes[0].device:
            raise RuntimeError(f"the shapes are on different devices: {shapes[0].device} and {shape.device}")


def _empty_result(shapes: Sequence[Tensor]) -> Tensor:
    _check(shapes)
    return shapes[0].new_empty(functools.reduce(torch.sym_max, (shape.shape[0] for shape in shapes)))


def _broadcast_shapes(shapes: Sequence[Tensor]) -> Tensor:
    result = _empty_result(shapes).fill_(1)
    axes = torch.arange(len(result), device=result.device)
    for shape in shapes:
        extents = torch.constant_pad_nd(shape, (len(result) - len(shape), 0), 1)
        require(extents >= 0, RuntimeError, NEGATIVE, axes, extents)
        require((result == extents) | (result == 1) | (extents == 1), RuntimeError, MISMATCH, axes, result, extents)
        result = torch.where(result == 1, extents, result)
    return result


_library = torch.library.Library("restride", "FRAGMENT")
_library.define("broadcast_shapes(Tensor[] shapes) -> Tensor")
_library.impl("broadcast_shapes", _broadcast_shapes, "CompositeExplicitAutograd")
torch.library.register_fake("restride::broadcast_shapes", _empty_result, lib=_library)
