"""Two gloo processes that share one kernel cache, against eager."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives


def exchange(x):
    total = collectives.all_reduce(F.pad(x, (1, 1)) * 2, "sum", dist.group.WORLD)
    largest = collectives.all_reduce(x.flip(0) + 1, "max", dist.group.WORLD)
    changed = x * 3
    dist.all_reduce(changed)
    return total.t() + 1, largest * x, changed - x


def worker(rank, rendezvous):
    warnings.filterwarnings("error", message="restride")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.Conv2d(3, 8, 3),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(288, 1024),
        nn.LayerNorm(1024),
        nn.Linear(1024, 320),
    )
    eager, ours = (nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    compiled = torch.compile(ours, backend="restride", options={"strict": True})
    torch.manual_seed(rank + 1)
    for _ in range(3):
        x, wanted = torch.randn(4, 3, 6, 6), torch.randn(4, 320)
        for module in (eager, compiled):
            F.mse_loss(module(x), wanted).backward()
            with torch.no_grad():
                for weight in module.parameters():
                    weight -= 0.1 * weight.grad
            module.zero_grad()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)

    x = torch.randn(5, 7)
    got = torch.compile(exchange, backend="restride", fullgraph=True, options={"strict": True})(x)
    torch.testing.assert_close(got, exchange(x))
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_training_and_collectives_agree_with_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(worker, args=(f"file://{tmp_path}/rendezvous",), nprocs=2)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
