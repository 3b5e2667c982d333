"""Ops that are left to eager because nothing fuses with them, and a kernel would be no faster."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import agrees_with_eager
from torch import randn

import torch_backend
from torch_backend._lower import lone_ops

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def is_left(record):
    return any("nothing fuses with it" in reason for _, reason in record.library_calls)


def test_a_lone_library_function_is_a_library_op_even_under_strict():
    record = agrees_with_eager(lambda x: x.atan(), randn(200, 200))
    assert is_left(record) and not record.kernels


def test_explain_gives_the_reason():
    report = torch_backend.explain(lambda x: x.sin(), randn(200, 200, dtype=torch.float64))
    assert not report.fallbacks
    assert [(op.op, "math library's sin" in op.reason) for op in report.library_ops] == [("aten.sin.default", True)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * 2).atan(),
        lambda x: x.atan().t() + 1,
        lambda x: x[:, ::2].atan(),
        lambda x: x[:9].atan(),
        lambda x: torch.atan2(x, x[0]),
        lambda x: x.sin(),
        lambda x: F.pad(x, (1, 1)),
    ],
    ids=["producer", "consumer", "strided", "small", "broadcast", "inline", "pad"],
)
def test_otherwise_it_is_a_kernel(fn):
    record = agrees_with_eager(fn, randn(300, 300))
    assert record.kernels and not record.library_calls


def test_without_libraries_it_is_a_kernel(describe_cpu):
    describe_cpu(has_libraries=False)
    assert agrees_with_eager(lambda x: x.atan(), randn(200, 200)).kernels


def test_the_inline_functions_are_those_of_the_header():
    header = (Path(__file__).parents[2] / "csrc/cpu/math.h").read_text()
    singles = re.findall(r"^RS_INLINE F32 v_(\w+)\(", header, re.M) + re.findall(r"^RS_USUALLY\((\w+)", header, re.M)
    doubles = re.findall(r"^RS_INLINE F64 v_(\w+)\(", header, re.M)
    assert lone_ops._INLINE == {torch.float32: set(singles), torch.float64: set(doubles)}


def test_a_channels_last_convolution_with_few_outputs_is_left_only_if_it_is_alone():
    x, weight = randn(2, 16, 40, 40).contiguous(memory_format=torch.channels_last), randn(4, 16, 3, 3)
    assert is_left(agrees_with_eager(lambda x, weight: F.conv2d(x, weight), x, weight))
    assert not agrees_with_eager(lambda x, weight: F.conv2d(x, weight).relu(), x, weight).library_calls
    assert not agrees_with_eager(lambda x, weight: F.conv2d(x, weight), x.contiguous(), weight).library_calls


def test_a_warp_with_few_channels_is_left_if_the_batch_fills_the_cores(describe_cpu):
    def warp(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    describe_cpu(cores=2)
    for batch in (1, 2):
        x, grid = randn(batch, 3, 110, 110, requires_grad=True), randn(batch, 20, 20, 2, requires_grad=True)
        assert is_left(agrees_with_eager(warp, x, grid, tolerance=1e-3)) == (batch == 2)


@pytest.mark.parametrize("outputs, left", [(4, True), (40, False)])
def test_the_gradients_of_a_convolution_with_few_outputs_are_left_too(outputs, left):
    x = randn(2, 16, 48, 48).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight = randn(16, outputs, 3, 3, requires_grad=True)
    report = torch_backend.explain(lambda x, weight: F.conv_transpose2d(x, weight, stride=2), x, weight)
    assert any("nothing fuses" in op.reason for op in report.library_ops if op.phase == "backward") == left
    agrees_with_eager(lambda x, weight: F.conv_transpose2d(x, weight, stride=2), x, weight, tolerance=1e-3)


def test_a_product_of_two_crossed_factors_is_left_only_if_it_is_large_and_alone(monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", "generic")
    x, y = randn(600, 64), randn(600, 80)
    assert is_left(agrees_with_eager(lambda x, y: x.T @ y, x, y, tolerance=1e-3))
    assert not is_left(agrees_with_eager(lambda x, y: (x.T @ y).relu(), x, y, tolerance=1e-3))
    assert not is_left(agrees_with_eager(lambda x, y: x.T @ y, x[:, :24], y, tolerance=1e-3))
    assert not is_left(agrees_with_eager(lambda x, y: x @ y, x.T.contiguous(), y, tolerance=1e-3))
