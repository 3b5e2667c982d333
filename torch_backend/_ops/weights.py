"""The forms in which generated products keep frozen weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

# Winograd's F(4, 3) at the points of `csrc/cpu/winograd.h`: for each of them, the factor of each of three taps.
_NEAR, _FAR = 0.625, 1.5
WINOGRAD = (
    (1 / (_NEAR * _FAR) ** 2, 0.0, 0.0),
    *(
        tuple(point**power / (2 * point**2 * (point**2 - other**2)) for power in range(3))
        for point, other in ((_NEAR, _FAR), (-_NEAR, _FAR), (_FAR, _NEAR), (-_FAR, _NEAR))
    ),
    (0.0, 0.0, 1.0),
)


def pack_weight(weight: Tensor, order: tuple[int, ...], width: int, terms: int = 1) -> Tensor:
    return pack_panels(weight.permute(order), width, terms)


@wrap_torch_function(lambda weight, *_: (weight,))  # So that `save` can see which panels hold which weight.
def pack_panels(weight: Tensor, width: int, terms: int = 1, groups: int = 1) -> Tensor:
    """From [output, *taps, input] to [panel, *taps, word, column, term]: `width` columns, and `terms` to a word.

    Zeros fill the last word, and the last panel of each of the `groups`.
    """
    grouped = weight.unflatten(0, (groups, len(weight) // groups))
    padding = (0, -weight.shape[-1] % terms, *[0, 0] * (weight.dim() - 2), 0, -grouped.shape[1] % width)
    whole = (F.pad(grouped, padding) if any(padding) else grouped).flatten(0, 1)
    words = whole.unflatten(-1, (whole.shape[-1] // terms, terms)).unflatten(0, (len(whole) // width, width))
    return words.movedim(1, -2).clone(memory_format=torch.contiguous_format)


def unpack_panels(panels: Tensor, shape: Sequence[int], groups: int) -> Tensor:
    whole = panels.movedim(-2, 1).flatten(-2).flatten(0, 1)
    grouped = whole.unflatten(0, (groups, len(whole) // groups))
    return grouped[:, : shape[0] // groups, ..., : shape[-1]].flatten(0, 1)


def pack_narrow(
    weight: Tensor,
    scales: Tensor | None,
    group_scales: Tensor | None,
    groups: int,
    width: int,
    terms: int,
    zero_point: int,
) -> list[Tensor]:
    """The panels of a weight of [output, *taps, input], of the start of each tap's sum, and of both kinds of scales.

    The starts make up for the activations' `zero_point`.
    """
    nothing = weight.new_empty(len(weight), 0, dtype=torch.float32)
    starts = weight.sum(-1, keepdim=True, dtype=torch.int32) * -zero_point if zero_point else nothing
    tables = starts, nothing if scales is None else scales[:, None], nothing if group_scales is None else group_scales
    return [pack_panels(weight, width, terms, groups), *(pack_panels(table, width, 1, groups) for table in tables)]


def pack_winograd(weight: Tensor, order: tuple[int, ...], width: int) -> Tensor:
    """For each panel of a 3 x 3 convolution, its 36 points."""
    taps = pack_weight(weight, order, width)
    factors = torch.tensor(WINOGRAD, dtype=torch.float64, device=weight.device)
    points = torch.kron(factors, factors) @ taps.double().flatten(1, 2).flatten(2)
    return points.to(taps.dtype).view(len(taps), 6, 6, *taps.shape[3:])
