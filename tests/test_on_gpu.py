"""What only a device can show: streams, threads, graph capture, device-side asserts, and tensors past 2^31."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from torch_backend.backend import restride

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def several_tactics(x, scale):
    return F.pad(x.t() * scale, (1, 2)).contiguous(), x.softmax(1), x.cumsum(1).flip(1)


def compiled(fn):
    torch._dynamo.reset()
    return torch.compile(fn, backend=restride, options={"strict": True})


def arguments(device="cuda"):
    return torch.rand(300, 200, device=device), torch.rand(200, 1, device=device)


def test_runs_on_the_current_stream_without_waiting():
    fast, (x, scale), stream = compiled(several_tactics), arguments(), torch.cuda.Stream()
    fast(x, scale)
    x.add_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        fast(x, scale)  # The allocator now has blocks for this stream.
        torch.cuda._sleep(10**9)
        got = fast(x.add_(1), scale)
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(got, several_tactics(x, scale))


def test_graph_capture():
    fast, (x, scale), graph = compiled(several_tactics), arguments(), torch.cuda.CUDAGraph()
    fast(x, scale)
    with torch.cuda.graph(graph):
        got = fast(x, scale)
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(got, several_tactics(x, scale))


def test_every_device_from_a_fresh_thread():
    for index in range(min(torch.cuda.device_count(), 2)):
        fast, args = compiled(several_tactics), arguments(f"cuda:{index}")
        fast(*args)
        with ThreadPoolExecutor(1) as fresh:
            torch.testing.assert_close(fresh.submit(fast, *args).result(), several_tactics(*args))
        assert torch.cuda.current_device() == 0


def test_cpu_scalars():
    fast, x = compiled(lambda x, scale: x * scale + 1), arguments()[0]
    for scale in map(torch.tensor, (2.0, -0.5)):
        torch.testing.assert_close(fast(x, scale), x * scale + 1)


def test_results_repeat():
    fast, x = compiled(lambda x: (x * x).sum()), torch.randn(1 << 24, device="cuda")
    assert len({fast(x).item() for _ in range(20)}) == 1


def test_tensors_past_32_bit_indices():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("it needs 12 GB of free GPU memory")
    x = torch.randint(0, 255, (2**16 + 64, 2**15), dtype=torch.uint8, device="cuda")
    assert torch.equal(compiled(lambda x: x.t().contiguous())(x), x.t())


def test_an_index_out_of_range_is_a_device_side_assert():
    code = (
        "import torch; from torch_backend.backend import restride\n"
        "fast = torch.compile(lambda x, i: x[i] + 1, backend=restride, options={'strict': True})\n"
        "fast(torch.ones(4, 8).cuda(), torch.tensor([1, 4]).cuda()); torch.cuda.synchronize()"
    )
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode != 0 and "device-side assert" in ran.stderr and "Assertion" in ran.stderr + ran.stdout
