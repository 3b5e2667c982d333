"""From each tactic's index mapping: the sectors that a warp touches, and its bank conflicts."""

import numpy as np
import pytest
import torch
from cuda_support import EMULATOR, kernel_of, permutation, reader, scaled_channels, softmax

from torch_backend._ir.expr import Const, Load, const, inside
from torch_backend._ir.loops import Allocate, Space
from torch_backend._schedule.cuda import schedule
from torch_backend._schedule.cuda.thread_code import TRUE, Coordinate, Fetch, Holds, Logic, Put
from torch_backend._symbolic.index import Axis, Div, Sum
from torch_backend._symbolic.node import find, walk

SECTOR, BANKS = 32, 32


def evaluate(x, names):
    match x:
        case int():
            return x
        case Const():
            return x.value
        case Coordinate():
            return evaluate(x.value, names)
        case Axis():
            return names[x.name]
        case Sum():
            return sum(c * np.prod([evaluate(a, names) + 0 * names["threadIdx.x"] for a in m], 0) for m, c in x.terms)
        case Div():
            return evaluate(x.dividend, names) // x.divisor
        case Holds():
            return evaluate(x.condition, names) >= 0
        case Logic():
            args = np.broadcast_arrays(*(evaluate(arg, names) for arg in x.args))
            return {"and": np.all, "or": np.any}[x.op](args, 0) if x.op != "not" else ~args[0]


def requests(variant):
    """Each warp's each instruction in two blocks: its buffer, its first elements, and how many follow each."""
    tiles = [allocation.buffer for allocation in find(Allocate, variant.code) if allocation.space is Space.SHARED]
    for node in walk([variant.code]):
        if isinstance(node, Load) and node.buffer in tiles:
            node = Fetch(node.buffer, node.index, TRUE, 1)
        for block in {0, variant.grid[0] // 2} if isinstance(node, Fetch | Put) else ():
            for first in range(0, variant.threads, 32):
                names = {"threadIdx.x": np.arange(first, first + 32), "blockIdx.x": block, "blockIdx.y": 0, "pass": 0}
                index, live, _ = np.broadcast_arrays(
                    evaluate(node.index, names), evaluate(node.guard, names), range(32)
                )
                if live.any():
                    width = node.width if isinstance(node, Fetch) else 1 + len(node.others)
                    yield node.buffer, np.unique(index[live != 0].astype(int)), width


def sector_use(variant, name):
    """The least share of the sectors touched by one of a warp's instructions that it needed."""
    return min(
        len(index) * width * buffer.dtype.itemsize / (SECTOR * len(set(index * buffer.dtype.itemsize // SECTOR)))
        for buffer, index, width in requests(variant)
        if buffer.name == name
    )


def bank_conflicts(variant):
    """The most slots that one instruction needs from one bank."""
    return max(np.bincount(index % BANKS).max() for buffer, index, _ in requests(variant) if buffer.length)


def widths(variant, name):
    return {width * buffer.dtype.itemsize for buffer, _, width in requests(variant) if buffer.name == name}


def channels_last(rows, channels):
    return kernel_of((rows, channels), lambda r, c: reader("x", (rows, channels))(r, c) * reader("s", (channels,))(c))


def padded(rows, length, before):
    x, zero = reader("x", (rows, length)), const(0, torch.float32)
    return kernel_of(
        (rows, length + 2 * before), lambda i, j: inside(j, before, before + length, x(i, j - before), zero)
    )


ALIGNED = {
    "contiguous copy": (permutation((64, 32, 128), (1, 0, 2)), 16),
    "contiguous pad": (padded(512, 128, 8), 16),
    "broadcast small": (scaled_channels(32, 64, 49), 16),
    "broadcast medium": (scaled_channels(8, 64, 1600), 16),
    "broadcast large": (scaled_channels(8, 64, 3136), 16),
    "broadcast channels last": (channels_last(4096, 96), 16),
    "broadcast three channels": (channels_last(1 << 16, 3), 16),
    "transpose float32": (permutation((512, 256), (1, 0)), 16),
    "transpose bfloat16": (permutation((3, 512, 256), (0, 2, 1), torch.bfloat16), 16),
    "transpose uint8": (permutation((512, 256), (1, 0), torch.uint8), 16),
    "transpose of grouped axes": (permutation((16, 16, 5, 16, 16), (4, 3, 2, 1, 0)), 16),
    "interleave zip": (permutation((8, 2, 4096), (0, 2, 1)), 8),
    "interleave unzip": (permutation((8, 4096, 4), (0, 2, 1)), 4),
    "reduce along": (softmax((4096, 1024), reader("x", (4096, 1024)), 1), 16),
    "reduce along long rows": (softmax((512, 65536), reader("x", (512, 65536)), 1), 16),
    "reduce across": (softmax((64, 96, 4096), reader("x", (64, 96, 4096)), 1), 16),
    "reduce both ways": (softmax((4096, 128), lambda i, j: reader("x", (128, 4096))(j, i), 1), 4),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_warps_use_whole_sectors(name):
    kernel, narrowest = ALIGNED[name]
    variant = schedule(kernel, EMULATOR).variants[0]
    assert variant.tactic == name.split()[0]
    assert (sector_use(variant, "x"), sector_use(variant, "out")) == (1, 1)
    both = widths(variant, "x") | widths(variant, "out")
    assert (min(both), max(both)) == (narrowest, 16)


@pytest.mark.parametrize("name", [name for name in ALIGNED if name.startswith("transpose")])
def test_tiles_have_no_bank_conflicts(name):
    assert [bank_conflicts(variant) for variant in schedule(ALIGNED[name][0], EMULATOR).variants] == [1, 1]


def test_tiles_with_unlike_vectors_have_no_bank_conflicts():
    variant = schedule(permutation((500, 770), (1, 0), torch.bfloat16), EMULATOR).variants[0]
    assert (widths(variant, "x"), widths(variant, "out"), bank_conflicts(variant)) == ({4}, {8}, 1)


def test_a_thread_loads_its_channels_once():
    variant = schedule(channels_last(4096, 96), EMULATOR).variants[0]
    loads = [node.buffer.name for node in walk([variant.code]) if isinstance(node, Fetch)]
    assert (loads.count("s"), loads.count("x")) == (1, 4)


def test_a_softmax_reads_its_row_once():
    variant = schedule(ALIGNED["reduce along"][0], EMULATOR).variants[0]
    nodes = list(walk([variant.code]))
    assert sum(isinstance(node, Fetch) for node in nodes) == sum(isinstance(node, Put) for node in nodes)


def test_the_measure_sees_a_strided_access():
    kernel = kernel_of((4096,), lambda i: reader("x", (4096, 8))(i, 0))
    assert sector_use(schedule(kernel, EMULATOR).variants[0], "x") == 1 / 8
