"""The emulator runs hand-written CUDA rightly, and catches each kind of broken kernel."""

import pytest
import torch

from torch_backend._emit.source import Source
from torch_backend._runtime.cuda import emulator
from torch_backend._runtime.cuda.emulator import EmulatorFault
from torch_backend._runtime.cuda.launches import pack

KERNELS = {
    "reverses": "tile.put(t, load<1>(x, t).lanes[0]); __syncthreads(); store<1>(x, t, {{tile.get(63 - t)}});",
    "sums": "store<1>(x, t, {{Team<64, 1, 64>::reduce<Add>(load<1>(x, t).lanes[0])}});",
    "reads_past_the_end": "load<1>(x, t + 1);",
    "writes_before_the_start": "store<1>(x, t - 1, {{0}});",
    "is_misaligned": "load<4>(x, 2);",
    "overruns_its_tile": "tile.put(t + 1, 0);",
    "reads_too_early": "tile.put(t, 0); tile.get(63 - t);",
    "trusts_its_warp": "tile.put(t, 0); tile.get(t & ~1);",
    "writes_too_early": "tile.put(t, 0); __syncthreads(); tile.get(0); if (t == 63) tile.put(0, 1);",
    "skips_a_barrier": "if (t < 40) __syncthreads();",
    "skips_a_shuffle": "if (t % 2) __shfl_xor_sync(~0u, t, 2);",
    "hoards": "__shared__ Shared<12288, f32> more; tile.put(t, 0); more.put(t, 0);",
    "narrows": """for (int i = t; i < given.values[0]; i += 64) {
        f32 value = load<1>(x, i).lanes[0];
        store<1>(x, given.values[0] + i, {{widen(to_bf16(value))}});
        store<1>(x, i, {{widen(to_f16(value))}}); }""",
}


@pytest.fixture(scope="module")
def run():
    text = '#include "cuda/kernel.cuh"\n' + "".join(
        f'extern "C" __global__ void {name}(const Arguments<1, 1> given) {{\n'
        "  const auto x = (f32*)given.buffers[0]; const int t = threadIdx.x; __shared__ Shared<64, f32> tile;\n"
        f"  {body}\n}}\n"
        for name, body in KERNELS.items()
    )
    (functions,) = emulator.functions([(Source("by_hand", text), list(KERNELS))])

    def run(name, x=None, grid=(1, 1, 1), threads=64):
        x = torch.arange(64.0) if x is None else x
        start = x.data_ptr()
        function = functions[list(KERNELS).index(name)]
        assert function.run(grid, threads, pack([start, len(x) // 2]), [(start, start, start + x.nbytes)])[0] == 0
        return x

    return run


def test_barriers_and_shuffles(run):
    assert torch.equal(run("reverses"), torch.arange(64.0).flip(0))
    assert torch.equal(run("sums"), torch.full((64,), 63.0 * 32))


@pytest.mark.parametrize(
    "name, message",
    [
        ("reads_past_the_end", "thread 63: out-of-bounds access of 4 bytes, at byte 256"),
        ("writes_before_the_start", "thread 0: out-of-bounds access of 4 bytes, at byte -4"),
        ("is_misaligned", "misaligned access of 16 bytes"),
        ("overruns_its_tile", "out-of-bounds access to shared memory"),
        ("reads_too_early", "barrier is missing"),
        ("trusts_its_warp", "barrier is missing"),
        ("writes_too_early", "barrier is missing"),
        ("skips_a_barrier", "only 40 of 64 threads reach a barrier"),
        ("skips_a_shuffle", "only 16 threads of the warp reach a shuffle"),
        ("hoards", "too much shared memory"),
    ],
)
def test_a_broken_kernel_is_caught(run, name, message):
    with pytest.raises(EmulatorFault, match=f"{name}.*{message}"):
        run(name)
    assert run("reverses")[0] == 63


@pytest.mark.parametrize(
    "grid, threads", [((0, 1, 1), 64), ((2**31, 1, 1), 64), ((1, 65536, 1), 64), ((1, 1, 65536), 64), ((1, 1, 1), 1025)]
)
def test_an_illegal_launch_is_caught(run, grid, threads):
    with pytest.raises(EmulatorFault, match="illegal launch"):
        run("reverses", grid=grid, threads=threads)


def test_half_conversions_round_as_torch_does(run):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    bits = halves.view(torch.int32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = torch.cat([halves, ties, *((bits + n).view(torch.float32) for n in (1, 0xFFF, 0x1000, 0x1001, 0x8000))])
    got = run("narrows", values.repeat(2))
    torch.testing.assert_close(got, torch.cat((values.half(), values.bfloat16())), rtol=0, atol=0, equal_nan=True)
