"""The element types, and the types in which they are computed."""

import torch

NAMES = {
    torch.bool: "boolean",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic happens in 32 or 64 bits. A narrow value is held exactly in this type."""
    if dtype == torch.bool or dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def holds(outer: torch.dtype, inner: torch.dtype) -> bool:
    """Whether every value of `inner` is also one of `outer`."""
    if outer == inner or inner == torch.bool:
        return True
    if inner.is_floating_point != outer.is_floating_point:
        return outer.is_floating_point and outer.itemsize > inner.itemsize
    return outer.itemsize > inner.itemsize


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -float("inf"), float("inf")
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
