"""The ops that `precision` puts in the place of a product. These plain forms say what their kernels must compute.

Activations and weights are both rotated along the summed axis, by a Hadamard transform of each block of values. That
leaves their product as it was, and spreads an outlier over its block, so one scale for each row is enough.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_CODE = 127
UNSIGNED_ZERO = 128  # The zero point of codes that are stored without a sign.
LEAST_TOP = 1e-35  # A row of smaller values counts as reaching this, so that the inverse of its scale is finite.
NIBBLE_GROUP = 32  # Weights of four bits that share a scale.
NIBBLE_ZERO = 8
_WIDEST_ROTATION, _NARROWEST_ROTATION = 64, 16
_NIBBLE_REACHES = (7.0, 7.4, 7.7, 8.0, 8.4, 8.8)  # The codes that a group's extreme value is tried at.
_CHUNK = 1 << 17  # Weights that are quantized at a time, so that the passes over them stay in the cache.


def padded_depth(depth: int, bits: int) -> int:
    """Zeros fill a row up to whole rotations and groups."""
    return depth + -depth % (NIBBLE_GROUP if bits == 4 else _NARROWEST_ROTATION)


def rotation_of(depth: int) -> int:
    return math.gcd(depth, _WIDEST_ROTATION)


def rotated(x: Tensor, block: int) -> Tensor:
    """Each `block` of values along the last dimension, by butterflies from the nearest neighbours on, unscaled."""
    for distance in (1 << n for n in range(block.bit_length() - 1)):
        low, high = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack((low + high, low - high), -2).flatten(-3)
    return x


def _scales(rows: Tensor) -> Tensor:
    """NaN for a row that is not finite, so that it shows in every sum."""
    top = rows.abs().amax(-1).clamp(min=LEAST_TOP)
    return top * (1 / LARGEST_CODE) + (top - top)


def plain_rows(x: Tensor, groups: int, depth: int, dtype: torch.dtype, nudge: float = 0) -> tuple[Tensor, Tensor]:
    """The last dimension holds a row for each of `groups`. Each gets `depth` codes and a scale.

    `verify` adds a `nudge` before rounding, to find the codes that could round either way.
    """
    rows = x.float().unflatten(-1, (groups, x.shape[-1] // groups))
    rows = rotated(F.pad(rows, (0, depth - rows.shape[-1])), rotation_of(depth))
    scales = _scales(rows)
    codes = (rows * scales.reciprocal()[..., None] + nudge).round().clamp(-LARGEST_CODE, LARGEST_CODE)
    codes += UNSIGNED_ZERO if dtype == torch.uint8 else 0
    return codes.nan_to_num(0).to(dtype).contiguous(), scales.contiguous()


def _quantize_weight(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """From [output, *taps, input] to codes, a scale for each output, and with four bits, for each group."""
    depth = padded_depth(weight.shape[-1], bits)
    block = rotation_of(depth)
    inverse = rotated(torch.eye(block, dtype=torch.float32, device=weight.device), block) / block
    parts = []
    for chunk in weight.split(max(_CHUNK // weight[0].numel(), 1)):
        padded = F.pad(chunk.float(), (0, depth - chunk.shape[-1]))
        with torch.autocast("cpu", enabled=False):
            rows = (padded.reshape(-1, block) @ inverse).view(len(chunk), -1)
        scales = _scales(rows)
        rows = (rows / scales[:, None]).nan_to_num(0)
        codes, group_scales = _nibbles(rows) if bits == 4 else (rows.round().to(torch.int8), rows[:, :0].half())
        parts.append((codes.view(*chunk.shape[:-1], -1), scales, group_scales))
    codes, scales, group_scales = map(torch.cat, zip(*parts, strict=True))
    return codes, scales, group_scales


def _nibbles(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the codes, and the scale by least squares, that leave the least error.

    Four bytes hold eight codes: the first four in their low halves, and the rest in the high ones.
    """
    groups = rows.view(-1, NIBBLE_GROUP)
    low, high = groups.aminmax(dim=1, keepdim=True)
    extreme = torch.where(high > -low, high, low)  # It gets the side of the codes that reaches further.
    reaches = groups.new_tensor(_NIBBLE_REACHES).view(-1, 1, 1)
    tried = (groups * (-reaches / extreme).nan_to_num(0, 0, 0)).round_().clamp_(-NIBBLE_ZERO, NIBBLE_ZERO - 1)
    matched, energy = torch.linalg.vecdot(tried, groups), torch.linalg.vecdot(tried, tried).clamp(min=1)
    best = (matched * matched / energy).argmax(0), torch.arange(len(groups), device=rows.device)
    first, second = (tried[best] + NIBBLE_ZERO).to(torch.uint8).view(len(rows), -1, 2, 4).unbind(2)
    return first | second << 4, (matched / energy)[best].half().view(len(rows), -1)


def _widened_weight(weight: Tensor, scales: Tensor | None, group_scales: Tensor | None) -> Tensor:
    if group_scales is not None:
        words = weight.unflatten(-1, (-1, 4))
        codes = torch.stack((words & 15, words >> 4), -2).view(len(weight), -1, NIBBLE_GROUP).float() - NIBBLE_ZERO
        weight = (codes * group_scales[..., None]).flatten(1)
    return weight.float() if scales is None else weight * scales.view(-1, *[1] * (weight.dim() - 1))


def _narrow_product(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor | None,
    group_scales: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """From [..., group, input] and [output, *taps, input] to [..., output] in float32. Without taps it is linear.

    `verify` gives it operands in float64, to learn its rounding error, and gets that type back.
    """
    values = x.to(torch.promote_types(x.dtype, torch.float32)) - (UNSIGNED_ZERO if x.dtype == torch.uint8 else 0)
    values = (values if x_scales is None else values * x_scales[..., None]).flatten(-2)
    weight = _widened_weight(weight, scales, group_scales).to(values.dtype)
    with torch.autocast("cpu", enabled=False):
        if not stride:
            return F.linear(values, weight)
        settings = stride, padding, dilation, False, [0], x.shape[-2]
        result = torch.convolution(values.movedim(-1, 1), weight.movedim(-1, 1), None, *settings)
    return result.movedim(1, -1).contiguous()


def _traced_weight(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    depth, outputs = padded_depth(weight.shape[-1], bits), weight.shape[0]
    codes = weight.new_empty((*weight.shape[:-1], depth * bits // 8), dtype=torch.uint8 if bits == 4 else torch.int8)
    group_scales = weight.new_empty((outputs, depth // NIBBLE_GROUP if bits == 4 else 0), dtype=torch.float16)
    return codes, weight.new_empty(outputs, dtype=torch.float32), group_scales


def _traced_rows(x: Tensor, groups: int, depth: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows = (*x.shape[:-1], groups)
    return x.new_empty((*rows, depth), dtype=dtype), x.new_empty(rows, dtype=torch.float32)


def _traced_product(x: Tensor, _: Tensor | None, weight: Tensor, *rest: Sequence[int]) -> Tensor:
    sides = zip(x.shape[1:-2], weight.shape[1:-1], *rest[2:], strict=False)
    pixels = [(n + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for n, taps, stride, pad, gap in sides]
    return x.new_empty((*x.shape[: x.dim() - 2 - len(pixels)], *pixels, weight.shape[0]), dtype=torch.float32)


_library = torch.library.Library("restride", "FRAGMENT")
for _schema, _function, _traced in (
    (
        "quantize_rows(Tensor x, int groups, int depth, ScalarType dtype) -> (Tensor, Tensor)",
        plain_rows,
        _traced_rows,
    ),
    ("quantize_weight(Tensor weight, int bits) -> (Tensor, Tensor, Tensor)", _quantize_weight, _traced_weight),
    (
        "narrow_product(Tensor x, Tensor? x_scales, Tensor weight, Tensor? scales, Tensor? group_scales, int[] stride, "
        "int[] padding, int[] dilation) -> Tensor",
        _narrow_product,
        _traced_product,
    ),
):
    _name = _library.define(_schema)
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"restride::{_name}", _traced, lib=_library)
quantize_rows = torch.ops.restride.quantize_rows.default
quantize_weight = torch.ops.restride.quantize_weight.default
narrow_product = torch.ops.restride.narrow_product.default
