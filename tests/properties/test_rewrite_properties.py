"""The kernels of random programs give eager's results in the interpreter, before and after each loop rewrite."""

import dataclasses
from unittest import mock

import pytest
import torch
from program_checks import assert_agree, traced
from random_programs import generate
from support import duplicate

from torch_backend._graph import long_reductions
from torch_backend._graph.fuse import fuse
from torch_backend._ir.expr import Buffer
from torch_backend._ir.interpreter import interpret, to_array
from torch_backend._lower.translate import translate
from torch_backend._schedule.order_axes import merged, ordered
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.remove_divisions import split
from torch_backend._schedule.row_passes import staged
from torch_backend._schedule.specialize import variants
from torch_backend._symbolic.index import Size, hint
from torch_backend._symbolic.node import find
from torch_backend._target import cpu_target

TARGET = dataclasses.replace(cpu_target("generic"), cores=4)


class Hints(dict):
    """Every size has the value that it had in tracing."""

    def __init__(self, *roots):
        super().__init__({size: size.hint for size in find(Size, *roots)})


def run(kernel, arrays):
    interpret(kernel, arrays, Hints(kernel))


def run_shared(kernel, arrays):
    def allocate(length, dtype):
        buffer = Buffer(f"part{len(arrays)}", dtype, None)
        arrays[buffer] = to_array(torch.zeros(hint(length), dtype=dtype))
        return buffer

    with mock.patch.dict(vars(long_reductions.FUSION), least_part=4, run=4):
        parts = long_reductions.share_long_reductions(kernel, TARGET, allocate)
    for part in parts:
        run(part, arrays)


REWRITES = {
    "none": run,
    "split": lambda kernel, arrays: run(split(kernel), arrays),
    "stage": lambda kernel, arrays: run(staged(kernel), arrays),
    "merge": lambda kernel, arrays: run(merged(ordered(staged(kernel))), arrays),
    "prepare": lambda kernel, arrays: run(prepare(kernel, row_cache_bytes=1 << 16), arrays),
    "specialize": lambda kernel, arrays: run(prepare(variants(kernel)[0][1]), arrays),
    "long reductions": run_shared,
}


def flat(memory, values=None):
    shape, strides = [hint(n) for n in memory.shape], [hint(n) for n in memory.strides]
    length = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
    storage = torch.ones(length, dtype=memory.buffer.dtype)
    if values is not None:
        storage.as_strided(shape, strides).copy_(values)
    return to_array(storage)


def tensor_of(memory, geometry, arrays):
    shape, strides, offset = geometry or (memory.shape, memory.strides, 0)
    storage = torch.from_numpy(arrays[memory.buffer]).to(memory.buffer.dtype)
    return storage.as_strided([hint(n) for n in shape], [hint(n) for n in strides], hint(offset))


def check_rewrites(fn, args, symbolic, context, rewrites=REWRITES):
    translation = translate(traced(fn, args, symbolic))
    if any(refusal.is_library for refusal in translation.refusals):  # A few random convolutions are not generated.
        return
    assert not translation.refusals
    fused, theirs = fuse(translation.graph, lambda device: TARGET), duplicate(args, "cpu")
    expected, given = fn(*theirs), dict(zip(translation.inputs, args))
    inputs = [next(memory for memory in fused.memory.values() if memory.buffer.name == name) for name in given]
    for name, rewritten in rewrites.items():
        arrays = {buffer: flat(memory, given.get(buffer.name)) for buffer, memory in fused.memory.items()}
        for step in fused.steps:
            rewritten(step.kernel, arrays)
        got = [tensor_of(output.memory, output.geometry, arrays) for output in fused.outputs]
        ours = [tensor_of(memory, None, arrays) for memory in inputs]
        assert_agree(f"{name}\n{context}", (got, ours), (expected, theirs))


@pytest.mark.parametrize("symbolic", [False, True])
def test_rewrites_of_random_programs(symbolic, long):
    for seed in range(1000 if long else 15 if symbolic else 80):
        program = generate(seed)
        check_rewrites(program.function, program.arguments(program.sizes), symbolic, program)


def test_scan_along_a_reshaped_axis_keeps_its_order():
    check_rewrites(lambda x: (x.t().reshape(-1).cumsum(0),), (torch.arange(120).view(10, 12),), False, "")
