"""Train a Fourier neural operator. Its transforms stay calls, and the complex arithmetic between them is fused."""

import torch
import torch.nn.functional as F
from torch import nn


class FourierLayer(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, dtype=torch.complex64) / width)
        self.local = nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        (height, width), modes = x.shape[2:], self.weight.shape[2]
        low = torch.einsum("bixy,ioxy->boxy", torch.fft.rfft2(x)[..., :modes, :modes], self.weight)
        spectrum = F.pad(low, (0, width // 2 + 1 - modes, 0, height - modes))
        return F.gelu(self.local(x) + torch.fft.irfft2(spectrum, s=(height, width)))


class FourierOperator(nn.Module):
    def __init__(self, width: int, modes: int, depth: int) -> None:
        super().__init__()
        layers = (FourierLayer(width, modes) for _ in range(depth))
        self.layers = nn.Sequential(nn.Conv2d(1, width, 1), *layers, nn.Conv2d(width, 1, 1))

    def forward(self, field: torch.Tensor, later: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(self.layers(field), later)


def build(
    side: int = 64, width: int = 32, modes: int = 12, depth: int = 4
) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    field = torch.randn(8, 1, side, side)
    return FourierOperator(width, modes, depth), (field, (field + field.roll(1, 2)) / 2)


def main() -> None:
    torch.manual_seed(0)
    model, batch = build(side=16, width=8, modes=4, depth=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loss_of, update = torch.compile(model, backend="restride"), torch.compile(optimizer.step, backend="restride")
    torch.testing.assert_close(loss_of(*batch), model(*batch))
    for step in range(21):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        update()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
