"""Kernels cross-compiled for aarch64 and run under qemu-user, with the interpreter as their reference."""

import functools
import io
import operator
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from program_checks import traced
from support import TOLERANCE
from torch.utils._pytree import tree_map_only

from torch_backend._graph.fuse import fuse
from torch_backend._ir.expr import Reduce
from torch_backend._ir.graph import EagerCall, Opaque
from torch_backend._ir.interpreter import interpret, to_array
from torch_backend._lower.translate import translate
from torch_backend._runtime.build import cpu_recipe
from torch_backend._runtime.kernels import generate
from torch_backend._runtime.toolchain import include_folder
from torch_backend._symbolic.index import hint
from torch_backend._symbolic.layout import points
from torch_backend._symbolic.node import find

GCC, CLANG = "aarch64-linux-gnu-g++", "clang++ --target=aarch64-linux-gnu"
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
PLAIN_CPU, CPU_WITH_EXTENSIONS = "cortex-a53", "max"  # The first is Armv8.0, and refuses any later instruction.


def require_cross_tools(compiler=GCC):
    if missing := [tool for tool in (GCC, compiler.split()[0], QEMU[0]) if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("RESTRIDE_REQUIRE_QEMU") == "1" else pytest.skip)(f"{missing[0]} is missing")


def output_of(*command, **settings):
    done = subprocess.run(command, capture_output=True, **settings)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}: {done.stderr.decode()[-3000:]}"
    return done.stdout


def recipe_with(compiler, target):
    with mock.patch.dict(os.environ, CXX=compiler):
        return cpu_recipe(target)


@dataclass
class Case:
    """One launch: its buffers as flat tensors before it, and after it in the interpreter."""

    code: object
    before: list
    expected: list
    context: object


def _storage(memory, values):
    shape, strides = [hint(n) for n in memory.shape], [hint(n) for n in memory.strides]
    length = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
    storage = torch.ones(length, dtype=memory.buffer.dtype)
    if values is not None:
        storage.as_strided(shape, strides).copy_(values)
    return storage


def _terms(kernel):
    """The interpreter holds all the terms of a reduction for each element that reads it."""
    sums = ((stage, each) for stage in kernel.stages for each in find(Reduce, stage))
    return max((points([*kernel.outer, *stage.inner, *each.over]) for stage, each in sums), default=0)


def _frozen_value(body, weights):
    values = dict(zip(body.signature.inputs, weights, strict=True))
    for call in body.steps:
        args, kwargs = tree_map_only(Opaque, lambda x: values[x.name], (call.args, call.kwargs))
        values[call.name] = call.target(*args, **kwargs)
    return values[body.outputs[0].name]


def cases_of(fn, args, target, symbolic=False, context="", most_terms=None):
    return cases_in(translate(traced(fn, args, symbolic)), args, target, context, most_terms)


def cases_in(translation, args, target, context="", most_terms=None):
    """A case for each kernel, up to the first whose reference would hold more than `most_terms`."""
    assert not translation.refusals
    program, given = fuse(translation.graph, lambda device: target), dict(zip(translation.inputs, args))
    tensors = {buffer: _storage(memory, given.get(buffer.name)) for buffer, memory in program.memory.items()}
    cases = []
    for step in program.steps:
        if isinstance(step, EagerCall):
            value = _frozen_value(step.target, [given[operand.memory.buffer.name] for operand in step.args])
            for place, memory in step.results:
                tensors[memory.buffer] = _storage(memory, functools.reduce(operator.getitem, place.items, value))
            continue
        kernel = step.kernel
        if most_terms and _terms(kernel) > most_terms:
            break
        before = [tensors[buffer] for buffer in kernel.buffers]
        arrays = dict(zip(kernel.buffers, map(to_array, before)))
        interpret(kernel, arrays, {size: size.hint for size in kernel.sizes})
        tensors |= {buffer: torch.from_numpy(array).to(buffer.dtype) for buffer, array in arrays.items()}
        cases.append(Case(generate(kernel, target), before, [tensors[buffer] for buffer in kernel.buffers], context))
    return cases


class Machine:
    """Builds all the kernels of a call as one library, by the product's own recipe, and runs them in one process."""

    def __init__(self, folder):
        self.folder, self.driver = folder, folder / "driver"
        source = Path(__file__).with_name("qemu_driver.cpp")
        output_of(GCC, "-rdynamic", f"-I{include_folder()}", source, "-o", self.driver, "-ldl")

    def run(self, cases, target, compiler=GCC, with_sleef=False):
        """Yields each case with its buffers after a run, twice: once for each fenced end."""
        source, library, how = self.folder / "kernels.cpp", self.folder / "kernels.so", recipe_with(compiler, target)
        source.write_text("\n".join(dict.fromkeys(case.code.source.text for case in cases)))
        output_of(*how.command, source, "-o", library, *how.libraries)
        launches, environment = b"".join(map(_launch, cases)), os.environ | ({"WITH_SLEEF": "1"} if with_sleef else {})
        cpu = CPU_WITH_EXTENSIONS if target.features[1:] else PLAIN_CPU
        results = io.BytesIO(output_of(*QEMU, "-cpu", cpu, self.driver, library, input=launches, env=environment))
        for case in cases:
            for _ in range(2):
                assert results.read(1) == b"\0", f"the kernel failed\n{case.context}"
                yield case, [_read_like(results, tensor) for tensor in case.before]

    def check(self, cases, target, compiler=GCC, exact=False):
        assert cases
        for case, buffers in self.run(cases, target, compiler):
            for got, expected in zip(buffers, case.expected, strict=True):
                widened = got.dtype == torch.float64 and any(x.itemsize < 8 for x in case.before)  # Maybe after an exp.
                limit = 0 if exact else TOLERANCE.get(torch.float32 if widened else got.dtype, 0)
                torch.testing.assert_close(
                    got,
                    expected,
                    rtol=limit,
                    atol=limit,
                    equal_nan=True,
                    msg=lambda message, case=case: f"{message}\n{case.context}\n{case.code.source.text}",
                )


def _launch(case):
    kernel = case.code.kernel
    details = [0] * bool(kernel.failures)  # Written only by a kernel that fails.
    sizes = [size.hint for size in kernel.sizes] + details
    words = [case.code.source.name, len(case.before), len(sizes), *(tensor.nbytes for tensor in case.before), *sizes]
    contents = (tensor.view(torch.uint8).numpy().tobytes() for tensor in case.before if tensor.numel())
    return " ".join(map(str, words)).encode() + b"\n" + b"".join(contents)


def _read_like(stream, tensor):
    return torch.frombuffer(bytearray(stream.read(tensor.nbytes)), dtype=tensor.dtype) if tensor.numel() else tensor
