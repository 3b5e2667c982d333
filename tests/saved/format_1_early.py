"""The model in `format_1_early.restride`, which has none of the manifest's optional fields.

Release 34b6bdc wrote it by running this file, under torch 2.13. It must never be written again.
"""

from pathlib import Path

import torch
from torch import nn

import torch_backend

PATH = Path(__file__).with_suffix(".restride")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(256.0).cos().view(16, 16))
        self.register_buffer("queue", torch.zeros(3))
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x, parts):
        if x.shape[0] == 0:
            return x
        if x.shape[0] == 1:
            return self.weight[2:]
        earlier, self.queue = self.queue, torch.cat([self.queue, x[0, :1]])[1:]
        self.total += x.sum(0)
        return x @ (self.weight * 2) + torch.arange(16) / 3, earlier, self.total, torch.cat([*parts.values()])


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    example = torch.ones(4, 16), {"a": torch.ones(2), "b": torch.ones(2)}
    shapes = {0: torch.export.Dim("batch", max=16)}, {"a": None, "b": None}
    torch_backend.save(Model(), example, PATH, shapes, targets=[])
