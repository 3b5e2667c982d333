"""The forms in which generated products keep frozen weights."""

import torch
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


def pack_panels(weight: Tensor, order: tuple[int, ...], width: int) -> Tensor:
    """With its dimensions in `order`, and the first cut into panels of `width`, which go innermost."""
    return weight.permute(order).unflatten(0, (-1, width)).movedim(1, -1).clone(memory_format=torch.contiguous_format)


def pack_winograd(weight: Tensor, width: int) -> Tensor:
    """For each panel of a 3 x 3 convolution, its 36 points and then its 9 taps."""
    taps = pack_panels(weight, (0, 2, 3, 1), width)
    factors = torch.tensor(WINOGRAD, dtype=torch.float64, device=weight.device)
    points = torch.kron(factors, factors) @ taps.double().flatten(1, 2).flatten(2)
    return torch.cat((points.to(taps.dtype).unflatten(2, (-1, width)), taps.flatten(1, 2)), 1)
