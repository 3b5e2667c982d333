"""The model in `format_1.restride`. Running this file wrote it, under torch 2.11. It must never be written again."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torch_backend

PATH = Path(__file__).with_suffix(".restride")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(54.0).cos().view(2, 3, 3, 3))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, *, scale):
        self.calls += 1
        y = F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), self.weight)
        return {"image": F.interpolate(y, scale_factor=2.0) * scale, "rest": (y.mean(), [self.calls * 1])}


if __name__ == "__main__":
    shapes = {"x": {0: torch.export.Dim("batch", max=16)}, "scale": None}
    torch_backend.save(Model(), torch.ones(2, 3, 4, 5), PATH, shapes, example_kwargs={"scale": 3}, targets=[])
