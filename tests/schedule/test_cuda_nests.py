"""Each tactic's nest: what it looks like, and that the interpreter finds it to mean the same as the kernel."""

import textwrap

import numpy as np
import pytest
import torch
from cuda_support import EMULATOR, kernel_of, permutation, reader, scaled_channels, softmax

from torch_backend._ir.expr import Buffer, cases, const, inside
from torch_backend._ir.interpreter import interpret
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.printer import variant_text
from torch_backend._ir.view import reduction, scan
from torch_backend._schedule.cuda import schedule
from torch_backend._symbolic.index import Axis, Size, hint

ZERO = const(0, torch.float32)


def row_sums(rows, length):
    return kernel_of((rows,), lambda i: reduction("add", [length], lambda r: reader("x", (rows, length))(i, *r)))


def running_sums(rows, length, place=lambda j: j):
    x = reader("x", (rows, length))
    return kernel_of((rows, length), lambda i, j: scan("add", length, place(j), lambda r: x(i, r)))


def channels_last(rows, channels):
    return kernel_of((rows, channels), lambda r, c: reader("x", (rows, channels))(r, c) * reader("s", (channels,))(c))


def transposed_pad_and_copy(i, j):
    value = inside(j, 3, 63, reader("x", (60, 45))(j - 3, i), ZERO)
    return value, value * 2


def transposed_in_two_cases(i, j):
    value = reader("x", (50, 45))(j, i)
    return cases(9 - j, value, ZERO) + cases(j - 30, 2 * value, ZERO)


def three_permutations(i, j, k):
    a, b, c = reader("a", (22, 33, 18)), reader("b", (18, 22, 33)), reader("c", (33, 18, 22))
    return a(i, j, k) + b(k, i, j) * c(j, k, i)


def sum_times_a_long_row(i, j):
    return reduction("add", [10], lambda r: reader("a", (2, 10))(i, *r)) * reader("b", (2, 40_000))(i, j)


M, N, K = Size("m", 2, 20), Size("n", 2, 36), Axis("i", 0, 2000)
KERNELS = {
    "contiguous": permutation((8, 4, 64), (1, 0, 2)),
    "contiguous with a partial block": permutation((5, 9, 64), (1, 0, 2)),
    "contiguous with a tail": permutation((1027,), (0,)),
    "plain": pointwise_kernel([K], [Store(Buffer("out", torch.float32, None), 2 * K, reader("x", (2000,))(K), None)]),
    "broadcast small": scaled_channels(4, 11, 49),
    "broadcast medium": scaled_channels(3, 5, 1100),
    "broadcast large": scaled_channels(3, 5, 3072),
    "broadcast channels last": channels_last(61, 48),
    "broadcast three channels": channels_last(500, 3),
    "broadcast symbolic": scaled_channels(3, M, N),
    "interleave": permutation((400, 3), (1, 0)),
    "transpose": permutation((64, 32), (1, 0)),
    "transpose in vectors": permutation((128, 100), (1, 0)),
    "transpose of grouped axes": permutation((4, 5, 12, 9, 14), (4, 1, 0, 3, 2)),
    "transpose of a pad": kernel_of((45, 68), transposed_pad_and_copy, [(0, 1), (1, 0)]),
    "transpose in two cases": kernel_of((45, 50), transposed_in_two_cases),
    "transpose with three sides": kernel_of((22, 33, 18), three_permutations),
    "transpose symbolic": permutation((M, N), (1, 0)),
    "reduce": row_sums(3, 20_000),
    "reduce along": softmax((9, 63), reader("x", (9, 63)), 1),
    "reduce across": softmax((3, 50, 36), reader("x", (3, 50, 36)), 1),
    "reduce in several blocks": kernel_of((2, 40_000), sum_times_a_long_row),
    "reduce symbolic": softmax((M, N), reader("x", (M, N)), 1),
    "reduce a scan": running_sums(7, 100),
    "reduce a flipped scan": running_sums(7, 100, lambda j: 99 - j),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_nest_means_what_its_kernel_does(name):
    kernel, random = KERNELS[name], np.random.default_rng(0)
    sizes = {size: size.hint for size in kernel.sizes}
    given = {buffer: random.integers(-4, 5, 1 << 17).astype(np.float32) for buffer in kernel.buffers}
    expected = {buffer: array.copy() for buffer, array in given.items()}
    interpret(kernel, expected, sizes)
    variants = [v for v in schedule(kernel, EMULATOR).variants if all(hint(c) >= 0 for c in v.requires)]
    assert variants[0].tactic == name.split()[0]
    for variant in variants:
        got = {buffer: array.copy() for buffer, array in given.items()}
        got |= {buffer: np.full(hint(length), np.nan, np.float32) for buffer, length in variant.scratch}
        interpret(variant.nest, got, sizes)
        for buffer in kernel.buffers:
            np.testing.assert_allclose(got[buffer], expected[buffer], rtol=1e-5)


NESTS = {
    "contiguous": """
        # contiguous: each thread stores 4 adjacent elements
        # ThreadShare(threads=256, lanes=4, repeats=1)
        block for i2kb256 in [0, 2):
          thread for i2k in [256*i2kb256, 256*i2kb256 + 256):
            let i0 = i2k // 128
            let i1 = -8*(i2k // 128) + (i2k // 16)
            let i2v = -16*(i2k // 16) + i2k
            vector for i2 in [4*i2v, 4*i2v + 4) by 4:
              out[i2 + 512*i0 + 64*i1] = x[i2 + 64*i0 + 256*i1]
    """,
    "plain": """
        # plain: the output cannot be stored in aligned vectors
        # ThreadShare(threads=256, lanes=1, repeats=4)
        block for block in [0, 2):
          thread for thread in [0, 256):
            unrolled for repeat in [0, 4):
              let ik = 1024*block + 256*repeat + thread if below 2000:
                let i = ik
                out[2*i] = x[i]
    """,
    "broadcast medium": """
        # broadcast: medium: two blocks share a row
        # ThreadShare(threads=160, lanes=4, repeats=1)
        block for i0 in [0, 3):
          block for half in [0, 10):
            thread for thread in [0, 160):
              let i2k = -320*(half // 2) + 160*half + thread if below 275:
                let i2v = i2k
                vector for i2 in [4*i2v, 4*i2v + 4) by 4:
                  out[1100*(half // 2) + i2 + 5500*i0] = x[1100*(half // 2) + i2 + 5500*i0] * scale[half // 2]
    """,
    "broadcast large": """
        # broadcast: large: a block sees one channel
        # ThreadShare(threads=256, lanes=4, repeats=1)
        block for i1 in [0, 5):
          block for i2kb256 in [0, 9):
            thread for i2k in [256*i2kb256, 256*i2kb256 + 256):
              let i0 = i2k // 768
              let i2v = -768*(i2k // 768) + i2k
              vector for i2 in [4*i2v, 4*i2v + 4) by 4:
                out[3072*i1 + 15360*i0 + i2] = x[3072*i1 + 15360*i0 + i2] * scale[i1]
    """,
    "broadcast channels last": """
        # broadcast: channels last: a thread keeps its operands for 4 rows
        # ThreadShare(threads=256, lanes=4, repeats=4)
        block for block in [0, 1):
          thread for i1k in [0, 192):
            let first = i1k // 12
            let i1v = i1k - 12*(i1k // 12)
            vector for i1 in [4*i1v, 4*i1v + 4) by 4:
              unrolled for repeat in [0, 4):
                if -i1k - 192*repeat + 731 >= 0:
                  let row = 16*repeat + first
                  out[48*row + i1] = x[48*row + i1] * s[i1]
    """,
    "interleave": """
        # interleave: each thread zips or unzips 4 x 3 elements
        # ThreadShare(threads=256, lanes=4, repeats=3)
        block for block in [0, 1):
          thread for i1k in [0, 100):
            let i1v = i1k
            vector for i1 in [4*i1v, 4*i1v + 4) by 4:
              unrolled for i0 in [0, 3):
                out[400*i0 + i1] = x[i0 + 3*i1]
    """,
    "transpose": """
        # transpose: accesses differ in their low axes: 64 x 32 tiles in shared memory
        # SharedTile(threads=256, sizes=(64, 32), lanes=(4, 4))
        block for block in [0, 1):
          let i0t = block
          let i1t = block
          shared tile0: f32[2081]
          thread for thread in [0, 256):
            unrolled for step in [0, 2):
              let i1k = 2*step + 32*(thread // 8) - 63*((8*(thread // 8) - 31*(thread // 32)) // 16) + 64*i1t - 124*(thread // 32) if below 64:
                let i1 = i1k
                let i0k = -8*(thread // 8) + 8*i0t + thread
                let i0v = i0k
                vector for i0 in [4*i0v, 4*i0v + 4) by 4:
                  let slot = 32*step - 512*(thread // 8) + 520*i0 - 31*(thread // 32) + 65*thread - 2080*i0v
                  tile0[slot] = x[i0 + 32*i1]
            barrier
            unrolled for step in [0, 2):
              let i0k = -31*((-31*(thread // 32)) // 8) + step + 32*i0t + 2*(thread // 16) - 124*(thread // 32) if below 32:
                let i0 = i0k
                let i1k = -16*(thread // 16) + 16*i1t + thread
                let i1v = i1k
                vector for i1 in [4*i1v, 4*i1v + 4) by 4:
                  let slot = 520*step - 64*i1v + 1024*(thread // 16) + 16*i1 - 2015*(thread // 32) + thread
                  out[64*i0 + i1] = tile0[slot]
    """,  # noqa: E501
    "reduce": """
        # reduce: along rows, with 512 threads a row
        # RowShape(team=Team(step=1, size=512), row_lanes=1, inner_lanes=4, direction='along', shares=1)
        block for i0kb1 in [0, 3):
          thread for i0k in [i0kb1, i0kb1 + 1):
            let i0 = i0k
            registers total0: f32[1]
            total0[0] = 0.0
            for pass in [0, 3):
              unrolled for repeat in [0, 4):
                thread for member in [0, 512):
                  let r0k = 2048*pass + 512*repeat + member if below 5000:
                    let r0v = r0k
                    vector for r0 in [4*r0v, 4*r0v + 4) by 4:
                      total0[0] += x[r0 + 20000*i0]
            thread for member in [0, 512):
              let oncek = member if below 1:
                let once = oncek
                out[i0] = total0[0]
    """,
    "reduce a scan": """
        # reduce: along rows, with 32 threads a row
        # RowShape(team=Team(step=1, size=32), row_lanes=1, inner_lanes=4, direction='along', shares=1)
        block for block in [0, 1):
          thread for i0k in [0, 7):
            let i0 = i0k
            registers total0: f32[1]
            total0[0] = 0.0
            thread for member in [0, 32):
              let r0k = member if below 25:
                let r0v = r0k
                vector for r0 in [4*r0v, 4*r0v + 4) by 4:
                  total0[0] += x[r0 + 100*i0]
                  out[r0 + 100*i0] = total0[0] + x[r0 + 100*i0]
    """,
}


@pytest.mark.parametrize("name", NESTS)
def test_the_nest_of_each_tactic(name):
    assert variant_text(schedule(KERNELS[name], EMULATOR).traced) == textwrap.dedent(NESTS[name]).strip()


def test_blocks_share_the_last_stage():
    assert schedule(KERNELS["reduce in several blocks"], EMULATOR).traced.grid == (2, 2)
