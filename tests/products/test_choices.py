"""What the cost models choose: generated or library, the blocks, and how they share out among many threads."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from program_checks import traced
from support import agrees_with_eager
from torch import nn, randn

from torch_backend._context import Context
from torch_backend._graph.fuse import fuse
from torch_backend._ir.loops import Kind, loops_in
from torch_backend._lower.products import choice
from torch_backend._lower.translate import translate
from torch_backend._schedule.cpu import schedule
from torch_backend._symbolic.layout import points
from torch_backend._target import CpuTarget

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")
SERVER = CpuTarget(("avx512",), 48 << 10, 2 << 20, 100 << 20, 64, 0)


def planned(fn, shapes, target):
    context = Context(targets={torch.device("cpu"): target})
    fused = fuse(translate(traced(fn, [torch.empty(shape) for shape in shapes]), context).graph, context.target)
    return schedule(fused.steps[-1].kernel, target).traced


@pytest.mark.parametrize(
    "fn, shapes",
    [
        (lambda x, w: F.linear(x, w), [(128, 768), (3072, 768)]),
        (lambda x, w: F.linear(x, w), [(128, 3072), (768, 3072)]),
        (lambda x, w: F.linear(x, w), [(4, 2048), (2048, 2048)]),
        (lambda x, w: F.linear(x, w), [(12544, 96), (32, 96)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(1, 64, 56, 56), (64, 64, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, stride=2), [(1, 256, 29, 29), (256, 256, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, groups=192), [(1, 192, 62, 62), (192, 1, 7, 7)]),
        (lambda q, k: F.scaled_dot_product_attention(q, k, k), [(1, 6, 257, 64)] * 2),
    ],
)
def test_work_balances_on_64_threads(fn, shapes):
    nest = planned(fn, shapes, SERVER).nest
    tasks = points(loop.axis for loop in loops_in(nest) if loop.kind is Kind.CPU_THREAD)
    assert tasks / (64 * -(-tasks // 64)) >= 0.7


@pytest.mark.parametrize("rows, way", [(3, "along the sum"), (300, "register tiles")])
def test_the_tactic_follows_the_rows(rows, way):
    assert (
        way
        in planned(lambda x, w: F.linear(x, w), [(rows, 512), (768, 512)], dataclasses.replace(SERVER, cores=2)).reason
    )


def test_the_library_gets_large_half_products_where_the_processor_has_them(monkeypatch):
    monkeypatch.setattr(choice, "library_speed", lambda dtype, target: 8)
    large, small = (randn(n, 512).div(9).bfloat16() for n in (512, 3))
    ((_, reason),) = agrees_with_eager(lambda a, b: (a @ a.t(), b @ b.t()), large, small).library_calls
    assert "bfloat16 dot products" in reason


@pytest.mark.parametrize("options", [{"freezing": True}, {"freezing": True, "verify": True}, {"verify": True}])
def test_a_model_of_every_kind_of_product(options):
    convolutions = nn.Conv2d(3, 32, 5, 2), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 5, groups=32)
    encoder = nn.Linear(729, 64), nn.GELU(), nn.Linear(64, 48)
    model = nn.Sequential(*convolutions, nn.Flatten(2), *encoder).eval().requires_grad_(False)

    def fn(x):
        y = model(x)[:, None]
        return F.scaled_dot_product_attention(y, y, y)

    record = agrees_with_eager(fn, randn(2, 3, 69, 69), options=options)
    assert {"product", "winograd", "depthwise", "attention"} <= set(record.tactics) and record.library_calls == []


@pytest.mark.parametrize("outputs", [21, 100])
def test_outputs_that_fill_no_whole_panel_are_padded(outputs):
    x, weight = randn(2, 16, 20, 21), randn(outputs, 16, 3, 3)
    x[0, 3, 5, 5] = torch.inf
    record = agrees_with_eager(lambda x, weight, bias: F.conv2d(x, weight, bias).relu(), x, weight, randn(outputs))
    assert "convolution" in record.tactics


def test_a_transposed_convolution_with_few_outputs_and_uneven_phases_is_the_librarys():
    record = agrees_with_eager(
        lambda x, weight: F.conv_transpose2d(x, weight, stride=2).relu(), randn(2, 16, 60, 60), randn(16, 8, 3, 3)
    )
    assert ["stage each pixel often" in reason for _, reason in record.library_calls] == [True]


def test_a_gram_matrix_of_interleaved_channels_runs_along_the_sum():
    record = agrees_with_eager(lambda x: x.mT @ x, randn(2, 5003, 3) / 70)
    assert "along the sum" in record.kernels[0].schedule.traced.reason
