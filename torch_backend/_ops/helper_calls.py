"""Plain functions that a program calls by name, as it does torch's ops."""

import struct
from typing import Any

import torch
from torch import Tensor


def scalar_bits(scalar: Tensor | float) -> int:
    value = scalar.item() if isinstance(scalar, Tensor) else float(scalar)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


def visible_keys(mask: Tensor) -> int:
    """Up to the last that any query sees, and at least one."""
    seen = mask.flatten(0, -2).any(0) if mask.dim() > 1 else mask
    return int(seen.numpy().nonzero()[0].max(initial=0)) + 1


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
