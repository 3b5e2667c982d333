"""Small models with library calls between their kernels: on the GPU under `make gpu-check`, else in the emulator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, compile_recorded
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.project, self.head = nn.Linear(64, 192), nn.Linear(64, 50)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + F.gelu(mixed)).log_softmax(-1)


def attention():
    return Attention(), torch.randint(50, (2, 16))


def convolutions():
    down = nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(16), nn.SiLU(), nn.AvgPool2d(2)
    up = nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16), nn.Upsample(scale_factor=2.0), nn.Conv2d(16, 8, 1)
    return nn.Sequential(*down, *up), torch.randn(2, 3, 12, 12)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("build", [attention, convolutions])
def test_a_model_agrees_with_eager(build, autocast, training, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("RESTRIDE_TARGET", "cuda-emulator")
    model, x = build()
    models = model.to(DEVICE).train(training), copy.deepcopy(model)
    compiled, record = compile_recorded(models[0], options={"strict": True})
    results = []
    for run, model in zip((compiled, models[1]), models):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast), torch.set_grad_enabled(training):
            y = run(x.to(DEVICE))
        gradients = torch.autograd.grad(y.float().square().sum(), [*model.parameters()]) if training else ()
        results.append([y.float(), torch.cat([y.new_ones(1).float(), *(each.flatten() for each in gradients)])])
    for ours, theirs in zip(*results):
        assert (ours - theirs).norm() <= (3e-2 if autocast else 2e-3) * theirs.norm()  # cuDNN may use TF32.
    assert record.kernels and record.library_calls
