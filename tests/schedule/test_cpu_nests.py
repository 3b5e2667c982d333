"""Each CPU tactic's printed nest, for one fixed processor. A lost vector loop, tile or table fails here."""

# ruff: noqa: E501

import textwrap

import pytest
import torch
import torch.nn.functional as F
from program_checks import traced

from torch_backend._context import Context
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
    "attention": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *[(1, 2, 64, 16)] * 3),
    "winograd": (lambda x, w: F.conv2d(x, w), (1, 32, 34, 34), (32, 32, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=16), (1, 16, 20, 20), (16, 1, 5, 5)),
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
              for i0b8 in [0, (min((256*i0b256 + 256), 300) // 8) - 32*i0b256):
                registers tile0_0: f32[8]
                for i0s in [8*i0b8 + 256*i0b256, 8*i0b8 + 256*i0b256 + 8):
                  prefetch a1[300*i1 + i0s + 32] into L2
                  tile0_0[-8*i0b8 + i0s - 256*i0b256] = a1[300*i1 + i0s]
                unrolled for i0 in [8*i0b8 + 256*i0b256, 8*i0b8 + 256*i0b256 + 8):
                  prefetch b2[200*i0 + i1 + 32] into L2
                  b2[200*i0 + i1] = tile0_0[-8*i0b8 + i0 - 256*i0b256]
            vector for i1 in [64*i1b64, min((64*i1b64 + 64), 200)) by 8:
              registers tile0_0: f32[8]
              for i0s in [max((8*(min((256*i0b256 + 256), 300) // 8)), (256*i0b256)), min((256*i0b256 + 256), 300)):
                prefetch a1[300*i1 + i0s + 32] into L2
                tile0_0[i0s - max(8*(min(256*i0b256 + 256, 300) // 8), 256*i0b256)] = a1[300*i1 + i0s]
              unrolled for i0 in [max((8*(min((256*i0b256 + 256), 300) // 8)), (256*i0b256)), min((256*i0b256 + 256), 300)):
                prefetch b2[200*i0 + i1 + 32] into L2
                b2[200*i0 + i1] = tile0_0[i0 - max(8*(min(256*i0b256 + 256, 300) // 8), 256*i0b256)]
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
        # Tiling(panel=1, rows=24, columns=32, rows_outside=True, slabs=(Slabs(order=0, depth=512, broadcast=in place, panel=in place),))
        scratch sums0: f32[1024]
        parallel for i0b24 in [0, 4):
          microkernel multiply(isa::add_product, BROADCAST_FIRST, 6, 4, 1, True):
            for i0i in [0, 24):
              for i1 in [0, 32):
                sums0[32*i0i + i1] = 0.0
            for i0i in [0, 24):
              for k0 in [0, 64):
                for i1 in [0, 32):
                  sums0[32*i0i + i1] += a1[1536*i0b24 + 64*i0i + k0] * a2[32*k0 + i1]
          for i0i in [0, 24):
            vector for i1 in [0, 32) by 8:
              b3[768*i0b24 + 32*i0i + i1] = where(sums0[32*i0i + i1] < 0.0, 0.0, sums0[32*i0i + i1])
    """,
    "few rows": """
        # product: 2 rows are few, so vectors run along the sum
        # Streaming(weights=1, rows=48, columns=8, tile_rows=2)
        scratch operand0: f32[544]
        scratch sums1: f32[80]
        scratch held2: i64[1]
        held2[0] = 0
        parallel for i1b8 in [0, 8):
          if -index(held2[0]) >= 0:
            for i0 in [0, 2):
              vector for k0 in [0, 256) by 8:
                operand0[k0 + 272*i0] = a1[k0 + 256*i0]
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
                prefetch a2[4*k0 + 1024*across + 1024*down + 2048*i1b8 + 2048] into L2
                prefetch a2[4*k0 + 1024*across + 1024*down + 2048*i1b8 + 2064] into L2
                sums1_dots[0] += operand0[k0 + 544*down] * a2[k0 + 1024*across + 2048*i1b8]
                sums1_dots[4] += operand0[k0 + 544*down + 272] * a2[k0 + 1024*across + 2048*i1b8]
                sums1_dots[1] += operand0[k0 + 544*down] * a2[k0 + 1024*across + 2048*i1b8 + 256]
                sums1_dots[5] += operand0[k0 + 544*down + 272] * a2[k0 + 1024*across + 2048*i1b8 + 256]
                sums1_dots[2] += operand0[k0 + 544*down] * a2[k0 + 1024*across + 2048*i1b8 + 512]
                sums1_dots[6] += operand0[k0 + 544*down + 272] * a2[k0 + 1024*across + 2048*i1b8 + 512]
                sums1_dots[3] += operand0[k0 + 544*down] * a2[k0 + 1024*across + 2048*i1b8 + 768]
                sums1_dots[7] += operand0[k0 + 544*down + 272] * a2[k0 + 1024*across + 2048*i1b8 + 768]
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
              b3[64*i0 + i1i + 8*i1b8] = sums1[8*i0 + i1i]
    """,
    "attention": """
        # attention: 32 queries at a time go through the keys, and no score is stored
        # AttentionBlock(queries=32, keys=192)
        scratch scores0: f32[2304]
        scratch panel1: f32[512]
        scratch results2: f32[768]
        scratch tops3: f32[32]
        scratch totals4: f32[32]
        parallel for i1 in [0, 2):
          parallel for i2b32 in [0, 2):
            for k0b8 in [0, 2):
              vector for i2i in [0, 32) by 8:
                registers tile0_0: f32[8]
                for k0s in [8*k0b8, 8*k0b8 + 8):
                  prefetch a1[16*i2i + 1024*i1 + 512*i2b32 + k0s + 32] into L2
                  tile0_0[-8*k0b8 + k0s] = a1[16*i2i + 1024*i1 + 512*i2b32 + k0s]
                unrolled for k0 in [8*k0b8, 8*k0b8 + 8):
                  panel1[i2i + 32*k0] = tile0_0[-8*k0b8 + k0]
            vector for row in [0, 768) by 8:
              results2[row] = 0.0
            vector for lane in [0, 32) by 8:
              tops3[lane] = -inf
              totals4[lane] = 0.0
            microkernel multiply(isa::add_product, BROADCAST_FIRST, 6, 4, 1, True):
              for key in [0, 64):
                for i2i in [0, 32):
                  scores0[i2i + 32*key] = 0.0
              for key in [0, 64):
                for k0 in [0, 16):
                  for i2i in [0, 32):
                    scores0[i2i + 32*key] += a2[1024*i1 + 16*key + k0] * panel1[i2i + 32*k0]
            microkernel running_softmax():
              scratch before: f32[32]
              for i2i in [0, 32):
                before[i2i] = tops3[i2i]
              for key in [0, 64):
                for i2i in [0, 32):
                  tops3[i2i] max= scores0[i2i + 32*key]
              for key in [0, 64):
                for i2i in [0, 32):
                  v0 = scores0[i2i + 32*key] - where(tops3[i2i] == -inf, 0.0, tops3[i2i])
                  scores0[i2i + 32*key] = exp(v0 * 0.25)
              for i2i in [0, 32):
                v0 = (before[i2i] - where(tops3[i2i] == -inf, 0.0, tops3[i2i])) * 0.25
                totals4[i2i] = totals4[i2i] * exp(v0)
              for key in [0, 64):
                for i2i in [0, 32):
                  totals4[i2i] += scores0[i2i + 32*key]
              for i3 in [0, 16):
                for i2i in [0, 32):
                  v0 = (before[i2i] - where(tops3[i2i] == -inf, 0.0, tops3[i2i])) * 0.25
                  results2[i2i + 32*i3] = results2[i2i + 32*i3] * exp(v0)
            microkernel multiply(isa::add_product, BROADCAST_FIRST, 4, 4, 1, False):
              for i3 in [0, 16):
                for key in [0, 64):
                  for i2i in [0, 32):
                    results2[i2i + 32*i3] += a3[1024*i1 + 16*key + i3] * scores0[i2i + 32*key]
            vector for i2i in [0, 32) by 8:
              totals4[i2i] = 1.0 / where(totals4[i2i] == 0.0, 1.0, totals4[i2i])
            for i2ib8 in [0, 4):
              vector for i3 in [0, 16) by 8:
                registers tile0_0: f32[8]
                for i2is in [8*i2ib8, 8*i2ib8 + 8):
                  prefetch results2[i2is + 32*i3 + 32] into L2
                  tile0_0[i2is - 8*i2ib8] = results2[i2is + 32*i3]
                unrolled for i2i in [8*i2ib8, 8*i2ib8 + 8):
                  prefetch b4[16*i2i + 1024*i1 + 512*i2b32 + i3 + 32] into L2
                  b4[16*i2i + 1024*i1 + 512*i2b32 + i3] = tile0_0[i2i - 8*i2ib8] * totals4[i2i]
    """,
    "winograd": """
        # winograd: a 3 x 3 convolution takes a quarter of the multiplications in patches of 4 x 4 outputs
        # OutputBlock(rows=4, columns=32, channels=32)
        scratch pixels0: f32[6784]
        scratch spectra1: f32[9792]
        scratch products2: f32[19008]
        scratch spare_bits3: u8[8]
        scratch sums4: f32[4608]
        parallel for i2b4 in [0, 8):
          for pixel0 in [0, 6):
            for pixel1b8 in [0, 5):
              vector for k2 in [0, 32) by 8:
                registers tile0_0: f32[8]
                for pixel1s in [8*pixel1b8, min((8*pixel1b8 + 8), 34)):
                  prefetch a1[136*i2b4 + 1156*k2 + pixel1s + 34*pixel0 + 32] into L2
                  tile0_0[-8*pixel1b8 + pixel1s] = a1[136*i2b4 + 1156*k2 + pixel1s + 34*pixel0]
                unrolled for pixel1 in [8*pixel1b8, min((8*pixel1b8 + 8), 34)):
                  pixels0[k2 + 1088*pixel0 + 32*pixel1] = tile0_0[-8*pixel1b8 + pixel1]
          microkernel input_transform():
          microkernel winograd(4, 4, True):
            for i2i in [0, 4):
              for i3 in [0, 32):
                for i1 in [0, 32):
                  sums4[1152*i2i + 32*i3 + i1] = 0.0
            for i2i in [0, 4):
              for i3 in [0, 32):
                for i1 in [0, 32):
                  for k0 in [0, 3):
                    for k1 in [0, 3):
                      for k2 in [0, 32):
                        sums4[1152*i2i + 32*i3 + i1] += pixels0[1088*i2i + k2 + 32*i3 + 32*k1 + 1088*k0] * b3[32*k2 + 1024*k1 + i1 + 3072*k0]
          for i2i in [0, 4):
            for i1b8 in [0, 4):
              vector for i3 in [0, 32) by 8:
                registers tile0_0: f32[8]
                for i1s in [8*i1b8, 8*i1b8 + 8):
                  prefetch sums4[1152*i2i + 32*i3 + i1s + 32] into L2
                  tile0_0[i1s - 8*i1b8] = sums4[1152*i2i + 32*i3 + i1s]
                unrolled for i1 in [8*i1b8, 8*i1b8 + 8):
                  prefetch b5[128*i2b4 + 32*i2i + i3 + 1024*i1 + 32] into L2
                  b5[128*i2b4 + 32*i2i + i3 + 1024*i1] = tile0_0[i1 - 8*i1b8]
    """,
    "depthwise": """
        # depthwise: each channel has its own taps, which runs of 8 outputs share
        # OutputBlock(rows=8, columns=64, channels=32)
        scratch pixels0: f32[3968]
        scratch weights1: f32[400]
        scratch sums2: f32[2048]
        scratch held3: i64[1]
        held3[0] = 0
        parallel for i2b8 in [0, 2):
          if -index(held3[0]) >= 0:
            for k0 in [0, 5):
              vector for i1 in [0, 16) by 8:
                registers tile0_0: f32[5]
                for k1s in [0, 5):
                  prefetch a2[k1s + 5*k0 + 25*i1 + 32] into L2
                  tile0_0[k1s] = a2[k1s + 5*k0 + 25*i1]
                unrolled for k1 in [0, 5):
                  weights1[80*k0 + 16*k1 + i1] = tile0_0[k1]
            held3[0] = 1
          for pixel0 in [0, 12):
            for pixel1b8 in [0, 3):
              vector for i1 in [0, 16) by 8:
                registers tile0_0: f32[8]
                for pixel1s in [8*pixel1b8, min((8*pixel1b8 + 8), 20)):
                  prefetch a1[20*pixel0 + 400*i1 + 160*i2b8 + pixel1s + 32] into L2
                  tile0_0[-8*pixel1b8 + pixel1s] = a1[20*pixel0 + 400*i1 + 160*i2b8 + pixel1s]
                unrolled for pixel1 in [8*pixel1b8, min((8*pixel1b8 + 8), 20)):
                  pixels0[320*pixel0 + i1 + 16*pixel1] = tile0_0[-8*pixel1b8 + pixel1]
          microkernel depthwise(8, 16, 5, 1, 1, 1):
            for i2i in [0, 8):
              for i3 in [0, 16):
                for i1 in [0, 16):
                  sums2[i1 + 256*i2i + 16*i3] = 0.0
            for i2i in [0, 8):
              for i3 in [0, 16):
                for i1 in [0, 16):
                  for k0 in [0, 5):
                    for k1 in [0, 5):
                      sums2[i1 + 256*i2i + 16*i3] += pixels0[320*k0 + 16*k1 + i1 + 320*i2i + 16*i3] * weights1[80*k0 + 16*k1 + i1]
          for i2i in [0, 8):
            for i1b8 in [0, 2):
              vector for i3 in [0, 16) by 8:
                registers tile0_0: f32[8]
                for i1s in [8*i1b8, 8*i1b8 + 8):
                  prefetch sums2[i1s + 256*i2i + 16*i3 + 32] into L2
                  tile0_0[-8*i1b8 + i1s] = sums2[i1s + 256*i2i + 16*i3]
                unrolled for i1 in [8*i1b8, 8*i1b8 + 8):
                  prefetch b3[256*i1 + 16*i2i + i3 + 128*i2b8 + 32] into L2
                  b3[256*i1 + 16*i2i + i3 + 128*i2b8] = tile0_0[-8*i1b8 + i1]
    """,
}


def printed(name):
    fn, *shapes = PROGRAMS[name]
    module = traced(fn, [torch.empty(shape) for shape in shapes])
    context = Context(targets={torch.device("cpu"): AVX2})
    kernel = fuse(translate(module, context).graph, context.target).steps[-1].kernel
    return variant_text(schedule(kernel, AVX2).traced).strip()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_nest(name):
    assert printed(name) == textwrap.dedent(NESTS[name]).strip()
