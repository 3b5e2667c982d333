"""The kernels of random programs give eager's results in the interpreter, before and after each loop rewrite."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from program_checks import assert_agree, traced
from random_programs import generate
from support import duplicate

from torch_backend._graph import long_reductions
from torch_backend._graph.fuse import fuse
from torch_backend._ir.expr import Buffer, Reduce, cases, iota
from torch_backend._ir.interpreter import evaluate, interpret, to_array
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.nest import Branch, Loop, Span
from torch_backend._lower.translate import translate
from torch_backend._schedule.cut import cut
from torch_backend._schedule.merge import merged, ordered
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.specialize import variants
from torch_backend._schedule.split import split
from torch_backend._schedule.stage import staged
from torch_backend._symbolic.index import Axis, Size, hint
from torch_backend._symbolic.node import find, substitute
from torch_backend._symbolic.ranges import pick
from torch_backend._target import cpu_target

TARGET = dataclasses.replace(cpu_target("generic"), cores=4)


class Hints(dict):
    """Every size has the value that it had in tracing."""

    def __init__(self, *roots):
        super().__init__({size: size.hint for size in find(Size, *roots)})


def run(kernel, arrays):
    interpret(kernel, arrays, Hints(kernel))


def run_cut(kernel, arrays):
    """Walks the outer loops and the regions' bounds in Python, and interprets each run of the innermost axis."""
    if not kernel.outer or find(Reduce, kernel) or np.prod([hint(axis.extent) for axis in kernel.outer[:-1]]) > 60:
        return run(kernel, arrays)
    *outer, last = kernel.outer

    def walk(body, at):
        def value(index):
            return int(evaluate(index, (), Hints(kernel) | at))

        for statement in body:
            if isinstance(statement, Branch):
                walk(statement.then if value(statement.condition) >= 0 else statement.otherwise, at)
            elif isinstance(statement, Loop):
                for n in range(value(statement.span.start), value(statement.span.stop)):
                    walk(statement.body, at | {statement.span.axis: n})
            elif (start := value(statement[0].start)) < (stop := value(statement[0].stop)):
                visited.extend(range(start, stop))
                part = Axis("part", start, stop)
                stores = [substitute(store, {last: part}) for store in statement[1]]
                interpret(pointwise_kernel([part], stores), arrays, Hints(kernel) | at)

    body = cut([Span.whole(last)], kernel.stores, lambda spans, stores: ((spans[0], stores),))
    for point in itertools.product(*(range(hint(axis.extent)) for axis in outer)):
        visited = []
        walk(body, dict(zip(outer, point)))
        assert visited == list(range(hint(last.extent)))


def run_shared(kernel, arrays):
    def allocate(length, dtype):
        buffer = Buffer(f"part{len(arrays)}", dtype, None)
        arrays[buffer] = to_array(torch.zeros(hint(length), dtype=dtype))
        return buffer

    with mock.patch.object(long_reductions, "_LEAST_PART", 4):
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
    "cut": run_cut,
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


def check_rewrites(fn, args, symbolic, context):
    translation = translate(traced(fn, args, symbolic))
    assert not translation.refusals
    fused, theirs = fuse(translation.graph, lambda device: TARGET), duplicate(args, "cpu")
    expected, given = fn(*theirs), dict(zip(translation.inputs, args))
    inputs = [next(memory for memory in fused.memory.values() if memory.buffer.name == name) for name in given]
    for name, rewritten in REWRITES.items():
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


def test_a_range_promised_inside_a_case_does_not_bound_the_loop():
    i, j, out = Axis("i", 0, 20), Axis("j", 0, 8), Buffer("out", torch.int64, None)
    mirrored = pick(i - 3, i - 3, 3 - i, 8)  # Below 8 only while i <= 10.
    value = cases(10 - i - j // 3, cases(mirrored - j, iota(1), iota(2)), iota(3))
    kernel = pointwise_kernel([i, j], [Store(out, 8 * i + j, value, None)])
    got, expected = np.zeros((2, 160), np.int64)
    run_cut(kernel, {out: got})
    run(kernel, {out: expected})
    assert (got == expected).all()
