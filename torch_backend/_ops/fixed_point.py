"""TOSA's fixed-point scaling: a multiplication by `multiplier / 2**shift` in integers, rounded to nearest."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_backend._ops.failures import require

LEAST_SHIFT, GREATEST_SHIFT = 2, 62
BAD_SHIFT = "the shift must be between 2 and 62, but is {}"
_RESULT_TYPES = (torch.int8, torch.uint8, torch.int16, torch.int32)


def apply_scale(value: Tensor | int, multiplier: Tensor | int, shift: Tensor | int, rounding: str = "single") -> Tensor:
    """`(value * multiplier + 2**(shift - 1)) >> shift`, computed in 64 bits and kept as int32.

    The operands are integer tensors, which broadcast, or ints. A 48-bit value comes as int64. With
    `rounding="double"` and a shift above 31, 2**30 with the value's sign is added before shifting.
    """
    _check_options(rounding)
    return torch.ops.restride.apply_scale(*_as_tensors(value, multiplier, shift), rounding)


def rescale(
    x: Tensor | int,
    multiplier: Tensor | int,
    shift: Tensor | int,
    *,
    input_zero_point: Tensor | int = 0,
    output_zero_point: Tensor | int = 0,
    dtype: torch.dtype = torch.int8,
    rounding: str = "single",
) -> Tensor:
    """`apply_scale(x - input_zero_point, multiplier, shift) + output_zero_point`, clamped to `dtype`.

    For a scale per channel, give the multiplier and the shift a shape that broadcasts, such as [C, 1, 1].
    """
    _check_options(rounding, dtype)
    operands = _as_tensors(x, multiplier, shift, input_zero_point, output_zero_point)
    return torch.ops.restride.rescale(*operands, dtype, rounding)


def multiplier_and_shift(scale: Tensor | float, bits: int = 32) -> tuple[Any, Any]:
    """The signed `bits`-bit multiplier and the shift for which `multiplier / 2**shift` is nearest to `scale`.

    A float gives two ints. A tensor gives an int32 and an int8 tensor of its shape. Use 16 bits for 48-bit values.
    """
    if bits not in (16, 32):
        raise ValueError(f"bits must be 16 or 32, but is {bits}")
    if isinstance(scale, Tensor):
        pairs = [multiplier_and_shift(one, bits) for one in scale.flatten().tolist()]
        both = torch.tensor(pairs, dtype=torch.int32, device=scale.device).reshape(*scale.shape, 2)
        return both[..., 0].contiguous(), both[..., 1].to(torch.int8)
    limit = 2 ** (bits - 1)
    if not abs(scale) * 2**LEAST_SHIFT < limit - 0.5:
        raise ValueError(f"the magnitude of a {bits}-bit scale must be below {limit >> LEAST_SHIFT}, but it is {scale}")
    shift = min(bits - 1 - math.frexp(scale)[1], GREATEST_SHIFT)
    if abs(round(scale * 2**shift)) == limit:
        shift -= 1
    return round(scale * 2**shift), shift


def _check_options(rounding: str, dtype: torch.dtype = torch.int32) -> None:
    if rounding not in ("single", "double"):
        raise ValueError(f'rounding must be "single" or "double", but is {rounding!r}')
    if dtype not in _RESULT_TYPES:
        raise ValueError(f"dtype must be int8, uint8, int16 or int32, but is {dtype}")


def _check_integers(*operands: Any) -> None:
    for x in operands:
        if isinstance(x, Tensor):
            if x.dtype not in (*_RESULT_TYPES, torch.int64):
                raise TypeError(f"fixed-point scaling takes integers, but got a tensor of {x.dtype}")
        elif isinstance(x, bool) or not isinstance(x, (int, torch.SymInt)):
            raise TypeError(f"fixed-point scaling takes integer tensors and ints, but got {x!r}")


def _as_tensors(*operands: Any) -> list[Tensor]:
    """As in torch's own ops, ints and rank-0 CPU tensors follow the other operands to their device."""
    _check_integers(*operands)
    shift = operands[2]
    if not isinstance(shift, Tensor) and not LEAST_SHIFT <= shift <= GREATEST_SHIFT:
        raise ValueError(BAD_SHIFT.format(shift))
    devices = [x.device for x in operands if isinstance(x, Tensor)]
    device = ([device for device in devices if device.type != "cpu"] + devices + [None])[0]

    def placed(x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            return torch.full((), x, dtype=torch.int64, device=device)
        return x.to(device) if x.dim() == 0 else x

    return [placed(x) for x in operands]


def _apply_scale(value: Tensor, multiplier: Tensor, shift: Tensor, rounding: str, check: bool = True) -> Tensor:
    _check_options(rounding)
    _check_integers(value, multiplier, shift)
    value, shift = value.long(), shift.long()
    total = value * multiplier.long() + (1 << (shift - 1))
    if check and total.numel():
        require((shift >= LEAST_SHIFT) & (shift <= GREATEST_SHIFT), ValueError, BAD_SHIFT, shift)
    if rounding == "double":
        total = total + torch.where(value >= 0, 2**30, -(2**30)) * (shift > 31)
    return (total >> shift).int()


def _rescale(
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    input_zero_point: Tensor,
    output_zero_point: Tensor,
    dtype: torch.dtype,
    rounding: str,
    check: bool = True,
) -> Tensor:
    _check_options(rounding, dtype)
    _check_integers(x, input_zero_point, output_zero_point)
    scaled = _apply_scale(x.long() - input_zero_point.long(), multiplier, shift, rounding, check)
    return (scaled.long() + output_zero_point.long()).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


_library = torch.library.Library("restride", "FRAGMENT")
_library.define("apply_scale(Tensor value, Tensor multiplier, Tensor shift, str rounding) -> Tensor")
_library.define(
    "rescale(Tensor x, Tensor multiplier, Tensor shift, Tensor input_zero_point, Tensor output_zero_point, "
    "ScalarType dtype, str rounding) -> Tensor"
)
_KERNELS: dict[str, Any] = {"apply_scale": _apply_scale, "rescale": _rescale}
for _name, _kernel in _KERNELS.items():
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"restride::{_name}", functools.partial(_kernel, check=False), lib=_library)
