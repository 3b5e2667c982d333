"""Where eager's CUDA kernels differ from its CPU ones, ours follow the device that the tensors were traced on."""

import re

import pytest
import torch
import torch.nn.functional as F
from cuda_support import require_nvcc
from fake_cuda import emulated_as_cuda, traced_on_cuda
from support import agrees_with_eager
from test_cuda_compilers import nvcc
from torch import nn

from benchmarks import architectures
from torch_backend._ir.graph import EagerCall
from torch_backend._ops.random import is_drawn, random_mask, threefry
from torch_backend._runtime import cuda

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the suite itself can run on this GPU")


@pytest.fixture
def unbuilt(monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", "cuda-emulator")
    monkeypatch.setattr(cuda, "load", lambda compiled, target, device: [None] * len(compiled))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_scalar_meets_a_half_tensor_in_float32(dtype):
    def fn(x, s):
        return x * s, s * x, x + s, s - x, x / s, s / x

    x, s = (torch.rand(500) / 4).to(dtype), torch.tensor(70001.3, dtype=torch.float64)  # Beyond float16.
    wide, number = x.float(), s.float()
    expected = wide * number, wide * number, wide + number, number - wide, wide * (1 / number), number / wide
    torch.testing.assert_close(emulated_as_cuda(fn, x, s), tuple(y.to(dtype) for y in expected), rtol=0, atol=0)


def test_cudas_own_corners():
    def fn(x, n):
        return F.interpolate(x, x.shape[2:], mode="bilinear") + 1, (n // n)[:1] * 0

    x = torch.full((1, 1, 3, 3), torch.inf)
    assert emulated_as_cuda(fn, x, torch.zeros(4, dtype=torch.int64))[0].isinf().all()  # The CPU gives NaN, and raises.


def test_neighbours_share_a_random_draw(unbuilt, tmp_path, monkeypatch):
    def fn(seed, x):
        return x * random_mask(seed, x.shape, 0.7)

    seed, x = torch.tensor([5, -9], dtype=torch.int32), torch.ones(64, 64)
    (code,) = traced_on_cuda(fn, seed, x)[0].kernels
    monkeypatch.undo()
    even = torch.arange(0, x.numel(), 2).int()
    words = torch.stack(threefry(seed.unbind(), (even, torch.zeros_like(even))), 1)
    assert torch.equal(emulated_as_cuda(fn, seed, x)[0].bool(), is_drawn(words, 0.7).view(64, 64))
    nvcc([code.source], 90, tmp_path, "-ptx")
    text = (tmp_path / "all.ptx").read_text().split(".entry")[1]
    assert text.count("xor.b32") < 3 * 13  # A thread has four elements, and a draw has 13 rounds.


@pytest.mark.parametrize(
    "dtype, channels, last",
    [(torch.float16, 16, True), (torch.float32, 16, True), (torch.float16, 3, False), (torch.float64, 16, False)],
)
def test_convolutions_for_tensor_cores_are_channels_last(unbuilt, dtype, channels, last):
    x, weight = torch.empty(2, channels, 9, 9, dtype=dtype), torch.empty(32, channels, 3, 3, dtype=dtype)
    (graph,) = traced_on_cuda(lambda x, w: F.conv2d(x.sin(), w).relu(), x, weight)[0].graphs
    (call,) = (step for step in graph.fused.steps if isinstance(step, EagerCall))
    assert [operand.strides[1] == 1 for operand in call.args[:2]] == [last, last]


def test_a_library_op_may_leave_out_a_later_result():
    """As cuDNN's attention does with its logsumexp in inference."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cummax", lambda x, dim: (x.clone(), None), "CPU")
        assert agrees_with_eager(lambda x: x.sin().cummax(0)[0] + 1, torch.randn(9), fused=False).kernels


def test_a_frame_that_uses_streams_runs_in_eager_and_says_so():
    def fn(x):
        with torch.fx.traceback.annotate({"stream": 1}):  # All that Dynamo's graph keeps of `with stream:`.
            return x + torch.compiler.is_compiling()

    with pytest.warns(UserWarning, match="changes streams"):
        assert not torch.compile(fn, backend="restride")(torch.zeros(3)).any()


def block():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(2))
            self.norm, self.mix = nn.LayerNorm(32), nn.Linear(32, 32)

        def forward(self, x):
            x = self.norm(self.stem(x).flatten(2).mT[:, 1:])
            return x + (x @ self.mix(x).mT).softmax(-1) @ F.gelu(x)

    return Block(), torch.randn(2, 8, 18, 18)


def pytest_generate_tests(metafunc):
    if "build" in metafunc.fixturenames:
        metafunc.parametrize("build", [block, *architectures.MAIN * metafunc.config.getoption("long")])


def test_models_build_for_each_gpu_without_spills(unbuilt, build, tmp_path):
    require_nvcc()
    model, x = build()
    state = dict(model.eval().named_parameters()) | dict(model.named_buffers())
    with torch.no_grad():
        model(x)  # Lets it install its hooks, which would break the graph.
    sources = []
    for autocast in (None, torch.float16):
        record, _ = traced_on_cuda(
            lambda state, x: torch.func.functional_call(model, state, x), state, x, autocast=autocast, fullgraph=True
        )
        assert record.kernels and not record.fallbacks
        assert any(buffer.dtype == torch.float16 for code in record.kernels for buffer in code.kernel.buffers) == bool(
            autocast
        )
        sources += [code.source for code in record.kernels]
    for architecture in (80, 90, 100):
        log = nvcc(sources, architecture, tmp_path, "-cubin", "--resource-usage")
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


def test_cudnns_grid_sampler_and_its_gradients():
    def fn(x, grid, grad):
        return torch.cudnn_grid_sampler(x, grid), *torch.ops.aten.cudnn_grid_sampler_backward(x, grid, grad)

    x, grid, grad = torch.randn(2, 3, 5, 6), torch.rand(2, 4, 7, 2) * 2.4 - 1.2, torch.randn(2, 3, 4, 7)
    with torch.library._scoped_library("aten", "IMPL") as library:  # With a GPU, tracing runs cuDNN to find the shapes.
        library.impl("cudnn_grid_sampler", lambda x, grid: x.new_empty(*x.shape[:2], *grid.shape[1:3]), "Meta")
        library.impl("cudnn_grid_sampler_backward", lambda x, grid, _: (x.clone(), grid.clone()), "Meta")
        got = emulated_as_cuda(fn, x, grid, grad)
    result = F.grid_sample(x.requires_grad_(), grid.requires_grad_(), align_corners=True)
    torch.testing.assert_close(got, (result, *torch.autograd.grad(result, (x, grid), grad)))


def test_a_nan_takes_the_branch_of_eagers_scalar_formula():
    """The CPU's kernels use that for a single element, and CUDA's for all."""
    aten = torch.ops.aten

    def fn(grad, x):
        clamps = aten.hardtanh_backward(grad, x, 0, 6), aten.logit_backward(grad, x, 1e-3)
        curves = aten.elu_backward(grad, 1, 1, 1, False, x), aten.hardswish_backward(grad, x)
        return *clamps, *curves, aten.hardshrink_backward(grad, x, 0.5)

    args = torch.ones(1), torch.tensor([torch.nan])
    torch.testing.assert_close(emulated_as_cuda(fn, *args), fn(*args), equal_nan=True)
