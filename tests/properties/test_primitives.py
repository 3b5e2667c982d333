"""Primitives, and the CPU's whole schedules, keep the meaning of random programs' nests. No compiler is involved."""

import dataclasses
import random
from collections import Counter

import numpy as np
import pytest
import torch
from random_products import generate_with_products
from random_programs import generate
from test_rewrite_properties import Hints, check_rewrites

from torch_backend._ir.expr import Apply, Buffer, Load, cases, iota
from torch_backend._ir.interpreter import interpret
from torch_backend._ir.kernel import Store, pointwise_kernel
from torch_backend._ir.loops import Assign, Kind, Space, band, loop_over, loops_in, nest_of, stores_in
from torch_backend._schedule.accesses import scattered_by, unconditional
from torch_backend._schedule.cpu import schedule
from torch_backend._schedule.cpu.tuning import TUNING
from torch_backend._schedule.prepare import prepare
from torch_backend._schedule.primitives.accumulate import accumulate, in_float64
from torch_backend._schedule.primitives.cut import cut
from torch_backend._schedule.primitives.mark import bind, prefetch, vectorize
from torch_backend._schedule.primitives.restructure import distribute, merge, reorder, sink, split, unroll
from torch_backend._schedule.primitives.stage import stage
from torch_backend._symbolic.index import Axis, hint
from torch_backend._symbolic.node import find
from torch_backend._symbolic.ranges import pick
from torch_backend._target import cpu_target

# Each takes a nest, its independent outer axes, and a source of randomness.


def any_axis(nest, rng):
    return rng.choice(loops_in(nest)).axis


def do_split(nest, outer, rng):
    return split(nest, any_axis(nest, rng), rng.choice([2, 3, 8]), peel=rng.random() < 0.5)[0]


def do_merge(nest, outer, rng):
    n = rng.randrange(len(outer) - 1) if len(outer) > 1 else None
    return nest if n is None else merge(split(nest, outer[n], 3)[0], outer[n], outer[n + 1])[0]


def do_reorder(nest, outer, rng):
    return reorder(nest, rng.sample(outer, len(outer)))


def do_cut(nest, outer, rng):
    loops = band(rng.choice(loops_in(nest)))[0]
    axes = [loop.axis for loop in loops[-2:]]
    return cut(nest, axes if set(axes) <= set(outer) else axes[-1:], rng.choice([1, 4, 24]))


def do_unroll(nest, outer, rng):
    if scattered_by(stores_in(nest)):  # Two copies might reach one element by different indices.
        return nest
    axis = any_axis(nest, rng)
    return unroll(split(nest, axis, rng.choice([2, 4]), peel=True)[0], axis)


def do_distribute(nest, outer, rng):
    return distribute(split(nest, outer[-1], 4)[0], outer[-1], in_lanes=rng.random() < 0.5) if outer else nest


def do_sink(nest, outer, rng):
    return sink(nest, rng.choice(outer)) if outer else nest


def do_stage(nest, outer, rng):
    loops, body = band(rng.choice(loops_in(nest)))
    written = {store.buffer for store in stores_in(nest)}
    values = [x for x in unconditional(stores_in(body)) if isinstance(x, Apply | Load)]
    values = [x for x in values if written.isdisjoint(find(Buffer, x))]
    if not isinstance(body, Assign) or not values or len([x for x in loops_in(nest) if x.axis is loops[0].axis]) > 1:
        return nest
    value = rng.choice(values)
    over = [loop.axis for loop in loops if loop.axis in value.axes or rng.random() < 0.3]
    rng.shuffle(over)
    return stage(nest, [value], "staged", over, loops[0].axis, rng.choice(list(Space)), padding=rng.choice([0, 3]))


def do_accumulate(nest, outer, rng):
    for loop in loops_in(nest):
        if isinstance(loop.body, Assign):
            read = {load.buffer for load in find(Load, loop)}
            totals = [store.buffer for store in loop.body.stores if store.combine and store.buffer not in read]
            nest = accumulate(split(nest, loop.axis, 3)[0], loop.axis, totals) if totals else nest
    return nest


def do_in_float64(nest, outer, rng):
    return in_float64(nest, [s.buffer for s in stores_in(nest) if s.combine and s.buffer.dtype == torch.float32])


def do_mark(nest, outer, rng):
    axis = any_axis(nest, rng)
    places = [Load(load.buffer, load.index + 10**6) for load in find(Load, nest)[:1]]
    nest = vectorize(prefetch(nest, axis, places, level=1), axis, 8)
    return bind(nest, outer[0], Kind.CPU_THREAD) if outer else nest


PRIMITIVES = {name.removeprefix("do_"): change for name, change in list(globals().items()) if name.startswith("do_")}


@pytest.mark.parametrize("symbolic", [False, True])
def test_each_primitive_keeps_the_meaning(symbolic, long):
    rng, changed = random.Random(0), Counter()

    def through(name):
        def run(kernel, arrays):
            prepared = prepare(kernel, row_cache_bytes=1 << 16)
            nest = before = nest_of(prepared)
            if loops_in(nest):
                nest = PRIMITIVES[name](nest, [] if scattered_by(prepared.stores) else list(prepared.outer), rng)
            changed[name] += nest is not before
            interpret(nest, arrays, Hints(kernel))

        return run

    for seed in range(600 if long else 15 if symbolic else 50):
        program = generate(seed)
        rewrites = {name: through(name) for name in PRIMITIVES}
        check_rewrites(program.function, program.arguments(program.sizes), symbolic, program, rewrites)
    assert [name for name in PRIMITIVES if not changed[name]] == []


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("products", [False, True])
def test_cpu_schedules_keep_the_meaning(symbolic, products, long, monkeypatch, always_generate):
    monkeypatch.setitem(vars(TUNING), "least_joined_blocks", 0)
    monkeypatch.setitem(vars(TUNING), "float32_run", 8)
    small = dataclasses.replace(cpu_target("generic"), l1_bytes=2048, l2_bytes=8192, last_cache_bytes=4096, cores=2)
    targets = {"narrow": small, "wide": dataclasses.replace(small, features=("avx2",), last_cache_bytes=1 << 20)}
    tactics = set()

    def on(target):
        def run(kernel, arrays):
            variant = schedule(kernel, target).traced
            assert all(hint(condition) >= 0 for condition in variant.requires)
            tactics.add(variant.tactic)
            interpret(variant.nest, arrays, Hints(kernel))

        return run

    for seed in range(2000, 2000 + (500 if long else 12 if symbolic else 50) // (4 if products else 1)):
        program = generate_with_products(1000 * seed) if products else generate(seed)
        rewrites = {name: on(target) for name, target in targets.items()}
        check_rewrites(program.function, program.arguments(program.sizes), symbolic, program, rewrites)
    assert "product" in tactics or not products
    assert symbolic or products or {"contiguous", "broadcast", "interleave", "transpose", "reduce"} <= tactics


def test_a_range_promised_inside_a_case_does_not_bound_the_loop():
    i, j, out = Axis("i", 0, 20), Axis("j", 0, 8), Buffer("out", torch.int64, None)
    mirrored = pick(i - 3, i - 3, 3 - i, 8)  # Below 8 only while i <= 10.
    value = cases(10 - i - j // 3, cases(mirrored - j, iota(1), iota(2)), iota(3))
    nest = nest_of(pointwise_kernel([i, j], [Store(out, 8 * i + j, value, None)]))
    got, expected = np.zeros((2, 160), np.int64)
    interpret(cut(nest, [j], 24), {out: got}, {})
    interpret(nest, {out: expected}, {})
    assert (got == expected).all()


def test_the_interpreter_runs_dependent_iterations_in_order():
    i, row = Axis("i", 1, 9), Buffer("row", torch.int64, 9)
    powers = np.ones(9, np.int64)
    interpret(loop_over(i, Assign((Store(row, i, Load(row, i - 1) * 2, None),))), {row: powers}, {})
    assert powers.tolist() == [2**n for n in range(9)]
