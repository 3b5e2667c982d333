"""Plain functions that a program calls by name, as it does torch's ops."""

import struct
from typing import Any

import torch
from torch import Tensor

from torch_backend._ops.narrow import UNSIGNED_ZERO, narrow_product


def scalar_bits(scalar: Tensor | float) -> int:
    value = scalar.item() if isinstance(scalar, Tensor) else float(scalar)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


def pack_for_onednn(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An int8 weight, its scales and its zero points. Without VNNI oneDNN's sums saturate, so it stays as it is."""
    is_exact = torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
    packed = torch.ops.onednn.qlinear_prepack(weight, None) if is_exact else weight
    return packed, scales, torch.zeros_like(scales, dtype=torch.int64)


def onednn_product(codes: Tensor, packed: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """`narrow_product` with no taps, but for the scales of the rows."""
    if not packed[0].is_mkldnn:
        return narrow_product(codes, None, *packed[:2], None, [], [], [])
    unscaled: Any = None, 1.0, 0, torch.float32, "none", [], ""
    return torch.ops.onednn.qlinear_pointwise.default(codes.squeeze(-2), 1.0, UNSIGNED_ZERO, *packed, *unscaled)


def as_pairs(z: Tensor, conjugated: bool) -> Tensor:
    """The real and imaginary parts of `z`, or if tracing took it for a conjugated view, of what it is a view of."""
    return torch.view_as_real((z.conj() if conjugated else z).resolve_conj())


def as_complex(base: Tensor, geometry: Any, conjugated: bool) -> Tensor:
    """It shares the version counter of `base`, but autograd must not take it for a view."""
    pairs = base.as_strided(geometry[0], geometry[1], base.storage_offset() + geometry[2]) if geometry else base
    z = torch.view_as_complex(pairs)
    return (z.conj() if conjugated else z).detach()


def unnegated(x: Tensor) -> Tensor:
    return torch._neg_view(x).resolve_neg()
