"""Two gloo processes that share one kernel cache, against eager."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_backend import backend


class Layers(nn.Sequential):
    """Dynamo starts no graph in a frame of torch's own."""

    def forward(self, x):
        return super().forward(x)


def exchange(x):
    total = collectives.all_reduce(F.pad(x, (1, 1)) * 2, "sum", dist.group.WORLD)
    largest = collectives.all_reduce(x.flip(0) + 1, "max", dist.group.WORLD)
    changed = x * 3
    dist.all_reduce(changed)
    return total.t() + 1, largest * x, changed - x


def train_alike(eager, compiled, *shapes):
    torch.manual_seed(dist.get_rank() + 1)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (eager, compiled)]
    for _ in range(3):
        x, wanted = map(torch.randn, shapes)
        for module, optimizer in zip((eager, compiled), optimizers, strict=True):
            F.mse_loss(module(x), wanted).backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = [[x.to_local() if isinstance(x, DTensor) else x for x in each.parameters()] for each in (compiled, eager)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def compile_strictly(module):
    module.compile(backend="restride", options={"strict": True})
    return module


def blocks():
    torch.manual_seed(0)
    return Layers(*(Layers(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2)))


def fully_sharded():
    eager, ours = blocks(), blocks()
    for block in ours:
        compile_strictly(block)
    for model in (eager, ours):
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    train_alike(eager, ours, (4, 16), (4, 16))


def tensor_parallel():
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    eager, ours = (parallelize_module(blocks(), init_device_mesh("cpu", (2,)), plan) for _ in range(2))
    train_alike(eager, compile_strictly(ours), (4, 16), (4, 16))
    with torch.no_grad():
        torch.testing.assert_close(ours(x := torch.ones(3, 16)) + 0, eager(x) + 0, rtol=1e-4, atol=1e-5)


def data_parallel():
    torch.manual_seed(0)
    model = Layers(
        nn.ReflectionPad2d(1),
        nn.Conv2d(3, 8, 3),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(288, 1024),
        nn.LayerNorm(1024),
        nn.Linear(1024, 320),
    )
    eager, ours = (nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    train_alike(eager, torch.compile(ours, backend="restride", options={"strict": True}), (4, 3, 6, 6), (4, 320))


def functional_collectives():
    x = torch.randn(5, 7)
    got = torch.compile(exchange, backend="restride", fullgraph=True, options={"strict": True})(x)
    torch.testing.assert_close(got, exchange(x))
    pending, plain = (collectives.all_reduce(x, "sum", dist.group.WORLD) for _ in range(2))
    got = torch.compile(lambda x: x * 2 + 1, backend="restride", options={"strict": True})(pending)
    torch.testing.assert_close(got + 0, plain * 2 + 1)


def worker(rank, rendezvous):
    warnings.filterwarnings("error", message="restride")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    for program in (data_parallel, fully_sharded, tensor_parallel, functional_collectives):
        torch._dynamo.reset()
        with mock.patch.object(backend, "recall", wraps=backend.recall) as recall:
            program()
        assert recall.called, program.__name__
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_training_and_collectives_agree_with_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(worker, args=(f"file://{tmp_path}/rendezvous",), nprocs=2)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
