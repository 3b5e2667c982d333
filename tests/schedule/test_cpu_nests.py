"""Each CPU tactic's printed nest, for one fixed processor. A lost vector loop, tile or table fails here."""

# ruff: noqa: E501

import textwrap

import pytest
import torch
import torch.nn.functional as F
from program_checks import traced

from torch_backend._graph.fuse import fuse
from torch_backend._ir.printer import variant_text
from torch_backend._lower.translate import translate
from torch_backend._schedule.cpu import schedule
from torch_backend._target import CpuTarget

AVX2 = CpuTarget(("avx2",), 32 << 10, 1 << 20, 8 << 20, 2, 0)
PROGRAMS = {
    "pad and scale": (lambda x, s: F.pad(x, (1, 1)) * s, (4, 40), (4, 1)),
    "transpose": (lambda x: x.t().contiguous(), (200, 300)),
    "staged transpose": (lambda x: x.t().contiguous(), (2048, 2048)),
    "interleave": (lambda x: x.t().contiguous(), (3, 1000)),
    "resample": (lambda x: F.interpolate(x, size=(70, 90)), (1, 2, 30, 40)),
    "joined rows": (lambda x, s: x * s, (1000, 10), (10,)),
    "softmax": (lambda x: x.softmax(1), (64, 100)),
    "column sums": (lambda x: x.sum(0), (100, 512)),
    "running sums": (lambda x: x.cumsum(1), (64, 100)),
    "product": (lambda x, w: (x @ w).relu(), (96, 64), (64, 32)),
    "few rows": (lambda x, w: x @ w.t(), (2, 256), (64, 256)),
}
NESTS = {
    "pad and scale": """
        # broadcast: an operand repeats along an axis of the output
        # RowOrder(piece=4096, run=None, rows_ahead=0)
        parallel for i0 in [0, 4):
          b3[42*i0] = 0.0 * a2[i0]
          vector for i1 in [1, 41) by 8:
            b3[42*i0 + i1] = a1[40*i0 + i1 - 1] * a2[i0]
          b3[42*i0 + 41] = 0.0 * a2[i0]
    """,
    "transpose": """
        # transpose: an input is contiguous along another axis than the output
        # Blocking(down=i0, across=i1, height=256, width=64, order=[i0, i1], staged=False, downwards=True, prefetches_next=False)
        parallel for i0b256 in [0, 2):
          parallel for i1b64 in [0, 4):
            vector for i1 in [64*i1b64, min((64*i1b64 + 64), 200)) by 8:
              for i0b8 in [0, ((min((256*i0b256 + 256), 300) + 7) // 8) - 32*i0b256):
                registers tile0_0: f32[8]
                for i0s in [8*i0b8 + 256*i0b256, min((8*i0b8 + 256*i0b256 + 8), min((256*i0b256 + 256), 300))):
                  prefetch a1[300*i1 + i0s + 32] into L2
                  tile0_0[-8*i0b8 + i0s - 256*i0b256] = a1[300*i1 + i0s]
                unrolled for i0 in [8*i0b8 + 256*i0b256, min((8*i0b8 + 256*i0b256 + 8), min((256*i0b256 + 256), 300))):
                  prefetch b2[200*i0 + i1 + 32] into L2
                  b2[200*i0 + i1] = tile0_0[-8*i0b8 + i0 - 256*i0b256]
    """,
    "staged transpose": """
        # transpose: an input is contiguous along another axis than the output
        # Blocking(down=i0, across=i1, height=32, width=128, order=[i1, i0], staged=True, downwards=True, prefetches_next=False)
        parallel for i1b128 in [0, 16):
          parallel for i0b32 in [0, 64):
            scratch block0: f32[4608]
            vector for i1s in [128*i1b128, 128*i1b128 + 128) by 8:
              for i0sb8 in [0, 4):
                registers tile0_0: f32[8]
                for i0ss in [8*i0sb8 + 32*i0b32, 8*i0sb8 + 32*i0b32 + 8):
                  prefetch a1[i0ss + 2048*i1s + 32] into L2
                  tile0_0[-8*i0sb8 + i0ss - 32*i0b32] = a1[i0ss + 2048*i1s]
                unrolled for i0s in [8*i0sb8 + 32*i0b32, 8*i0sb8 + 32*i0b32 + 8):
                  block0[-128*i1b128 - 4608*i0b32 + i1s + 144*i0s] = tile0_0[-8*i0sb8 - 32*i0b32 + i0s]
            for i0 in [32*i0b32, 32*i0b32 + 32):
              vector for i1 in [128*i1b128, 128*i1b128 + 128) by 8:
                prefetch b2[i1 + 2048*i0 + 8192] into L2
                b2[i1 + 2048*i0] = block0[i1 - 128*i1b128 - 4608*i0b32 + 144*i0]
    """,
    "interleave": """
        # interleave: 3 neighbouring elements are too few for a vector
        # Interleaving(unrolled=[i1], rest=RowOrder(piece=4096, run=None, rows_ahead=0))
        vector for i0 in [0, 1000) by 8:
          b2[3*i0] = a1[i0]
          b2[3*i0 + 1] = a1[i0 + 1000]
          b2[3*i0 + 2] = a1[i0 + 2000]
    """,
    "resample": """
        # resample: source coordinates depend on one axis each
        # RowOrder(piece=0, run=None, rows_ahead=0)
        scratch table1: i32[90]
        vector for i3s in [0, 90) by 8:
          table1[i3s] = min(max(i32(floor(((40.0 / 90.0) * f32(i32(i3s))) + 0.0)), 0), 39)
        scratch table0: i32[70]
        vector for i2s in [0, 70) by 8:
          table0[i2s] = min(max(i32(floor(((30.0 / 70.0) * f32(i32(i2s))) + 0.0)), 0), 29)
        parallel for i1 in [0, 2):
          parallel for i2 in [0, 70):
            vector for i3 in [0, 90) by 8:
              b2[i3 + 6300*i1 + 90*i2] = a1[40*index(table0[i2]) + index(table1[i3]) + 1200*i1]
    """,
    "joined rows": """
        # broadcast: rows of 10 are joined, to fill vectors
        # Joining(rows=8, length=10)
        scratch column0: f32[80]
        for i0s in [0, 8):
          vector for i1s in [0, 10) by 8:
            column0[i1s + 10*i0s] = a2[i1s]
        parallel for i0b8 in [0, 125):
          vector for i1m in [0, 80) by 8:
            b3[i1m + 80*i0b8] = a1[i1m + 80*i0b8] * column0[i1m]
    """,
    "softmax": """
        # reduce: rows are contiguous, so vectors run along them
        # RowBlock(across=None, rows=4)
        parallel for i0b4 in [0, 16):
          scratch total0: f32[4]
          scratch total1: f32[4]
          scratch row1_0: f32[400]
          for i0 in [4*i0b4, 4*i0b4 + 4):
            registers total0_so_far: f32[1]
            total0_so_far[0] = -inf
            vector for r0 in [0, 100) by 8:
              total0_so_far[0] max= a1[r0 + 100*i0]
            total0[-4*i0b4 + i0] = total0_so_far[0]
          for i0 in [4*i0b4, 4*i0b4 + 4):
            registers total1_so_far: f32[1]
            total1_so_far[0] = 0.0
            vector for r0 in [0, 100) by 8:
              prefetch b2[r0 + 100*i0 + 800] into L2
              prefetch a1[r0 + 100*i0 + 800] into L2
              v0 = exp(a1[r0 + 100*i0] - total0[-4*i0b4 + i0])
              total1_so_far[0] += v0
              row1_0[-400*i0b4 + r0 + 100*i0] = v0
            total1[-4*i0b4 + i0] = total1_so_far[0]
          for i0 in [4*i0b4, 4*i0b4 + 4):
            vector for r0 in [0, 100) by 8:
              b2[r0 + 100*i0] = row1_0[-400*i0b4 + r0 + 100*i0] * (1.0 / total1[-4*i0b4 + i0])
    """,
    "column sums": """
        # reduce: rows are short or strided, so vectors run across them
        # RowBlock(across=i0, rows=128)
        parallel for i0b128 in [0, 4):
          scratch total0: f32[128]
          scratch total0_so_far: f64[128]
          vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
            total0_so_far[i0 - 128*i0b128] = 0.0
          for r0b32 in [0, 4):
            scratch total0_so_far_part: f32[128]
            vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
              total0_so_far_part[i0 - 128*i0b128] = 0.0
            for r0b4 in [0, (min((32*r0b32 + 32), 100) // 4) - 8*r0b32):
              vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
                v0 = total0_so_far_part[i0 - 128*i0b128] + a1[i0 + 2048*r0b4 + 16384*r0b32]
                v1 = (v0 + a1[i0 + 2048*r0b4 + 16384*r0b32 + 512]) + a1[i0 + 2048*r0b4 + 16384*r0b32 + 1024]
                total0_so_far_part[i0 - 128*i0b128] = v1 + a1[i0 + 2048*r0b4 + 16384*r0b32 + 1536]
            for r0 in [max((4*(min((32*r0b32 + 32), 100) // 4)), (32*r0b32)), min((32*r0b32 + 32), 100)):
              vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
                total0_so_far_part[i0 - 128*i0b128] += a1[512*r0 + i0]
            vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
              total0_so_far[i0 - 128*i0b128] += f64(total0_so_far_part[i0 - 128*i0b128])
          vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
            total0[i0 - 128*i0b128] = f32(total0_so_far[i0 - 128*i0b128])
          vector for i0 in [128*i0b128, 128*i0b128 + 128) by 8:
            b2[i0] = total0[i0 - 128*i0b128]
    """,
    "running sums": """
        # reduce: rows are contiguous, so vectors run along them
        # RowBlock(across=None, rows=1)
        parallel for i0 in [0, 64):
          scratch total0: f64[100]
          registers total0_so_far: f64[1]
          total0_so_far[0] = 0.0
          vector for r0 in [0, 100) by 8:
            v0 = f64(a1[r0 + 100*i0])
            total0_so_far[0] += v0
            total0[r0] = total0_so_far[0] + v0
          vector for r0 in [0, 100) by 8:
            b2[r0 + 100*i0] = f32(total0[r0])
    """,
    "product": """
        # product: blocks of 24 x 32 sums, in register tiles of 6 x 2 vectors
        # Tiling(panel=1, rows=24, columns=32, rows_outside=True, slabs=(Slabs(order=0, depth=512, lying=in place, panel=in place),))
        scratch sums0: f32[1024]
        parallel for i0b in [0, 4):
          microkernel multiply<6, 0b100, true>:
            for i0i in [0, 24):
              for i1 in [0, 32):
                sums0[32*i0i + i1] = 0.0
            for i0i in [0, 24):
              for k0 in [0, 64):
                for i1 in [0, 32):
                  sums0[32*i0i + i1] += a1[1536*i0b + 64*i0i + k0] * a2[32*k0 + i1]
          for i0i in [0, 24):
            vector for i1 in [0, 32) by 8:
              b3[768*i0b + 32*i0i + i1] = where(sums0[32*i0i + i1] < 0.0, 0.0, sums0[32*i0i + i1])
    """,
    "few rows": """
        # product: 2 rows are few, so vectors run along the sum
        # Streaming(weights=1, rows=48, columns=8, tile_rows=2)
        scratch block0: f32[544]
        scratch sums1: f32[32]
        scratch held2: i64[1]
        held2[0] = 0
        parallel for i1b in [0, 8):
          if -index(held2[0]) >= 0:
            for i0 in [0, 2):
              vector for k0 in [0, 256) by 8:
                block0[k0 + 272*i0] = a1[k0 + 256*i0]
            held2[0] = 1
          for across in [0, 2):
            for down in [0, 1):
              registers sums1_dots: f32[8]
              sums1_dots[0] = 0.0
              sums1_dots[4] = 0.0
              sums1_dots[1] = 0.0
              sums1_dots[5] = 0.0
              sums1_dots[2] = 0.0
              sums1_dots[6] = 0.0
              sums1_dots[3] = 0.0
              sums1_dots[7] = 0.0
              vector for k0 in [0, 256) by 8:
                prefetch a2[4*k0 + 2048*i1b + 1024*across + 1024*down + 2048] into L2
                prefetch a2[4*k0 + 2048*i1b + 1024*across + 1024*down + 2064] into L2
                sums1_dots[0] += block0[k0 + 544*down] * a2[k0 + 2048*i1b + 1024*across]
                sums1_dots[4] += block0[k0 + 544*down + 272] * a2[k0 + 2048*i1b + 1024*across]
                sums1_dots[1] += block0[k0 + 544*down] * a2[k0 + 2048*i1b + 1024*across + 256]
                sums1_dots[5] += block0[k0 + 544*down + 272] * a2[k0 + 2048*i1b + 1024*across + 256]
                sums1_dots[2] += block0[k0 + 544*down] * a2[k0 + 2048*i1b + 1024*across + 512]
                sums1_dots[6] += block0[k0 + 544*down + 272] * a2[k0 + 2048*i1b + 1024*across + 512]
                sums1_dots[3] += block0[k0 + 544*down] * a2[k0 + 2048*i1b + 1024*across + 768]
                sums1_dots[7] += block0[k0 + 544*down + 272] * a2[k0 + 2048*i1b + 1024*across + 768]
              sums1[4*across + 16*down] = sums1_dots[0]
              sums1[4*across + 16*down + 1] = sums1_dots[1]
              sums1[4*across + 16*down + 2] = sums1_dots[2]
              sums1[4*across + 16*down + 3] = sums1_dots[3]
              sums1[4*across + 16*down + 8] = sums1_dots[4]
              sums1[4*across + 16*down + 9] = sums1_dots[5]
              sums1[4*across + 16*down + 10] = sums1_dots[6]
              sums1[4*across + 16*down + 11] = sums1_dots[7]
          for i0 in [0, 2):
            vector for i1i in [0, 8) by 8:
              b3[8*i1b + 64*i0 + i1i] = sums1[8*i0 + i1i]
    """,
}


def printed(name):
    fn, *shapes = PROGRAMS[name]
    module = traced(fn, [torch.empty(shape) for shape in shapes])
    fused = fuse(translate(module).graph, lambda device: AVX2)
    (kernel,) = [step.kernel for step in fused.steps if hasattr(step, "kernel")]
    return variant_text(schedule(kernel, AVX2).traced).strip()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_nest(name):
    assert printed(name) == textwrap.dedent(NESTS[name]).strip()
