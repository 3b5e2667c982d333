"""Train a click model on bags of ids. The optimizer passes once over each table."""

import torch
import torch.nn.functional as F
from torch import nn


class Recommender(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="mean") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear((tables + 1) ** 2 + width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(
        self, dense: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor, clicks: torch.Tensor
    ) -> torch.Tensor:
        own = self.bottom(dense)
        features = torch.stack([own, *(table(row, offsets) for table, row in zip(self.tables, ids))], 1)
        pairs = (features @ features.mT).flatten(1)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([own, pairs], 1))[:, 0], clicks)


def build(tables: int = 8, rows: int = 20_000, batch: int = 512) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    dense, ids = torch.randn(batch, 13), torch.randint(rows, (tables, 10 * batch))
    return Recommender(tables, rows, 32), (dense, ids, torch.arange(0, 10 * batch, 10), (dense[:, 0] > 0).float())


def main() -> None:
    torch.manual_seed(0)
    model, batch = build(tables=2, rows=100, batch=32)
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
