"""What only a device can show: streams, threads, graph capture, device-side asserts, and tensors past 2^31."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from torch_backend._ops.random import random_mask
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


def test_a_cpu_scalar_keeps_its_precision_beside_halves():
    def fn(x, scale, number):
        return x * scale, scale - x, x * number

    fast, x = torch.compile(fn, backend=restride, dynamic=True), (arguments()[0] / 4).half()
    for number in (70001.3, 0.1234):
        args = x, torch.tensor(number), number
        torch.testing.assert_close(fast(*args), fn(*args), rtol=0, atol=0)


@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
def test_each_kind_of_attention_in_inference(kernel):
    def fn(x):
        return F.scaled_dot_product_attention(x * 2, x, x.flip(2)).transpose(1, 2).flatten(2) + 1

    x = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.float16)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        torch.testing.assert_close(compiled(fn)(x), fn(x), rtol=1e-2, atol=1e-2)


def test_a_change_of_stream_inside_runs_in_eager():
    def fn(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.sin() * 2
        torch.cuda.current_stream().wait_stream(side)
        return y + 1

    side, x = torch.cuda.Stream(), arguments()[0]
    with pytest.warns(UserWarning, match="changes streams"):
        torch.testing.assert_close(torch.compile(fn, backend=restride)(x), fn(x))


def test_fused_dropout_masks_are_those_of_the_op():
    seed = torch.tensor([3, -4], dtype=torch.int32, device="cuda")
    assert torch.equal(compiled(lambda seed: random_mask(seed, [33, 65], 0.4))(seed), random_mask(seed, [33, 65], 0.4))
