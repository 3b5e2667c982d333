"""Each microkernel gives what its body means: built kernels beside the interpreter, which runs the bodies instead."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from program_checks import narrow_translation, traced

from torch_backend._graph.fuse import fuse
from torch_backend._graph.split_kernels import split_kernels
from torch_backend._graph.thresholds import FUSION
from torch_backend._ir.graph import FusedKernel
from torch_backend._ir.interpreter import interpret, to_array
from torch_backend._ir.loops import Microkernel
from torch_backend._lower.translate import translate
from torch_backend._ops.weights import WINOGRAD
from torch_backend._runtime import toolchain
from torch_backend._runtime.kernels import build, generate
from torch_backend._symbolic.node import find
from torch_backend._target import target_for

pytestmark = pytest.mark.usefixtures("only_on_the_cpu", "always_generate")
CPU = torch.device("cpu")
PROGRAMS = [
    (lambda x, w: x @ w, (13, 9), (9, 21)),
    (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), (1, 1, 19, 5), (1, 1, 19, 5)),
    (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 3), (1, 3, 7, 9), (3, 1, 4, 3)),
    (lambda x, w: F.conv2d(x, w), (1, 32, 7, 8), (16, 32, 3, 3)),
    (lambda x, w: F.conv2d(x, w), (1, 32, 3, 134), (16, 32, 3, 3)),
    (lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 5), (1, 10, 5, 9), (10, 2, 3, 2)),
    (lambda x, w: F.conv2d(x, w, None, (1, 2), 1), (2, 3, 13, 21), (16, 3, 2, 3)),
    (lambda x: x.sort(stable=True).indices, (3, 11)),
    (lambda table, x, w: (table[(x * 9).long() % 7] * w).sum(1), (7, 21), (3, 5), (3, 5, 1)),
]


def scatter(out, x):
    """On many cores, its entries are sorted into buckets."""
    return out.index_add(0, (x * 99).long() % 500, x)


def narrow_layers(x, inner, last, filters):
    """Under int4 they have nibbles in groups, bytes, and bytes in a group for each tap."""
    return F.linear(F.linear(x, inner), last), F.conv1d(x.t()[None], filters, padding=1)


NARROW_SHAPES = (7, 80), (64, 80), (33, 64), (32, 80, 2)


def random_contents(shape, dtype):
    """No tile is given a code of -128."""
    if dtype.is_floating_point:
        return torch.randn(shape).flatten().to(dtype)
    return torch.randint(-127, 128, shape).flatten().to(dtype)


def microkernels_in_the_source():
    files = (toolchain.include_folder().parent / "torch_backend/_schedule").rglob("*.py")
    return {name for file in files for name in re.findall(r'Microkernel\(\s*"(\w+)"', file.read_text())}


def test_every_microkernel_agrees_with_its_body(cpu_target, monkeypatch):
    monkeypatch.setattr("torch_backend._lower.products.window_forms.winograd_wins", lambda *_: True)
    target, kernels = target_for(CPU), []
    translations = [translate(traced(fn, [*map(torch.empty, shapes)])) for fn, *shapes in PROGRAMS]
    translations.append(narrow_translation(narrow_layers, [*map(torch.empty, NARROW_SHAPES)], "int4", target))
    translations.append(translate(traced(lambda x: x.t().contiguous(), [torch.empty(70, 131, dtype=torch.int8)])))
    graphs = [fuse(translation.graph, target_for) for translation in translations]
    monkeypatch.setitem(vars(FUSION), "least_scattered_part", 16)
    scattering = translate(traced(scatter, [torch.empty(500), torch.empty(101)]))
    graphs.append(split_kernels(fuse(scattering.graph, lambda _: replace(target, cores=12))))
    for fused in graphs:
        steps = [step for step in fused.steps if isinstance(step, FusedKernel)]
        kernels += [(generate(step.kernel, target), fused.memory, step.kernel.buffers) for step in steps]
    kernels = [each for each in kernels if find(Microkernel, each[0].schedule.traced.nest)]
    for (code, memory, buffers), function in zip(kernels, build([code for code, *_ in kernels], CPU), strict=True):
        tensors = [random_contents(memory[buffer].shape, buffer.dtype) for buffer in buffers]
        if code.schedule.tactic == "winograd":
            fill_winograd_weights(tensors, [memory[buffer].shape for buffer in buffers])
        arrays = dict(zip(buffers, map(to_array, tensors)))
        interpret(code.schedule.traced.nest, arrays, {})
        assert function(*(tensor.data_ptr() for tensor in tensors)) == 0
        for tensor, array in zip(tensors, arrays.values(), strict=True):
            expected = torch.from_numpy(array).to(tensor.dtype)
            size = max(1, float(expected.float().abs().max()) / 100)  # Sums of codes are large, and may cancel.
            limits = {"rtol": 2e-4, "atol": 2e-4 * size} if tensor.is_floating_point() else {}
            torch.testing.assert_close(tensor, expected, **limits)
    tested = {each.routine for code, *_ in kernels for each in find(Microkernel, code.schedule.traced.nest)}
    assert tested == microkernels_in_the_source()
    assert all(
        any(word in code.source.text for code, *_ in kernels) for word in ("NIBBLES", "ByRow", "ByColumn", "Windowed")
    )


def fill_winograd_weights(tensors, shapes):
    """The routine reads the transformed weights, and its body the taps that they stand for."""
    taps, points = ([x.view(s) for x, s in zip(tensors, shapes) if s[1:3] == (n, n)] for n in (3, 6))
    factors = torch.tensor(WINOGRAD)
    for each in points:  # With few patches there are none.
        each.copy_(torch.einsum("ar,bs,prs...->pab...", factors, factors, taps[0]))
