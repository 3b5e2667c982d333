"""The forms in which generated products keep frozen weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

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


def pack_panels(
    weight: Tensor, order: tuple[int, ...], width: int, terms: int = 1, dtype: torch.dtype | None = None
) -> Tensor:
    """With its dimensions in `order`, as [panel, ..., word, column, term]: `width` columns, and `terms` to a word."""
    ordered = weight.permute(order)
    words = ordered.unflatten(-1, (ordered.shape[-1] // terms, terms)).unflatten(0, (len(ordered) // width, width))
    return words.movedim(1, -2).to(dtype or weight.dtype, copy=True, memory_format=torch.contiguous_format)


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

    Zeros fill the last panel of each of the `groups`. The starts make up for the activations' `zero_point`.
    """

    def panels(x: Tensor, terms: int = 1) -> Tensor:
        grouped = x.unflatten(0, (groups, len(x) // groups))
        padded = F.pad(grouped, (*[0] * (2 * x.dim() - 1), -grouped.shape[1] % width)).flatten(0, 1)
        return pack_panels(padded, tuple(range(x.dim())), width, terms)

    nothing = weight.new_empty(len(weight), 0, dtype=torch.float32)
    starts = weight.sum(-1, keepdim=True, dtype=torch.int32) * -zero_point if zero_point else nothing
    tables = starts, nothing if scales is None else scales[:, None], nothing if group_scales is None else group_scales
    return [panels(weight, terms), *map(panels, tables)]


def pack_winograd(weight: Tensor, width: int) -> Tensor:
    """For each panel of a 3 x 3 convolution, its 36 points and then its 9 taps."""
    taps = pack_panels(weight, (0, 2, 3, 1), width).squeeze(-1)
    factors = torch.tensor(WINOGRAD, dtype=torch.float64, device=weight.device)
    points = torch.kron(factors, factors) @ taps.double().flatten(1, 2).flatten(2)
    return torch.cat((points.to(taps.dtype).unflatten(2, (-1, width)), taps.flatten(1, 2)), 1)[..., None]
