"""Train a graph network. Each layer's gather, weighting and scatter are one kernel, forward and backward."""

import torch
import torch.nn.functional as F
from torch import nn


class GraphNetwork(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.classify = nn.Linear(width, classes)

    def forward(
        self, x: torch.Tensor, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        scale = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target))).rsqrt()
        for layer in self.layers:
            messages = layer(x)[source] * (scale[source] * scale[target])[:, None]
            x = x.index_add(0, target, messages).relu()
        return F.cross_entropy(self.classify(x), labels)


def build(nodes: int = 10_000, edges: int = 100_000, width: int = 64) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    x = torch.randn(nodes, width)
    return GraphNetwork(width, 8), (x, *torch.randint(nodes, (2, edges)).unbind(), x[:, :8].argmax(1))


def main() -> None:
    torch.manual_seed(0)
    model, batch = build(nodes=300, edges=2000, width=16)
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
