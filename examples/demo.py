"""Compile a small model, check it against eager, and print what was fused and how much faster it runs."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_backend


class Upscaler(nn.Module):
    """Doubles the size of uint8 photographs. As in most image models, layout changes surround the convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Conv2d(12, 16, 3)
        self.norm = nn.BatchNorm2d(16)
        self.detail = nn.Conv2d(16, 48, 1)

    def forward(self, photos: torch.Tensor) -> torch.Tensor:
        image = photos.permute(0, 3, 1, 2).float() / 255
        x = F.pad(F.pixel_unshuffle(image - 0.5, 2), (1, 1, 1, 1), mode="reflect")
        x = self.detail(F.silu(self.norm(self.features(x))))
        x = F.pixel_shuffle(x, 4) * 0.1 + F.interpolate(image, scale_factor=2.0)
        return x.clamp(0, 1).contiguous()


def main() -> None:
    torch.manual_seed(0)
    model = Upscaler().eval()
    photos = torch.randint(0, 256, (2, 256, 256, 3), dtype=torch.uint8)
    with torch.no_grad():
        compiled = torch.compile(model, backend="restride")
        torch.testing.assert_close(compiled(photos), model(photos))
        print(torch_backend.explain(model, photos))
        print("\nThe result agrees with eager.\n")
        print(torch_backend.benchmark(model, photos, backends=["restride"]))


if __name__ == "__main__":
    main()
