"""Fused kernels that become several, and copies that fusion keeps, so that no vector load is a gather."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager
from torch import randn

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def channels_last(*shape, **settings):
    return randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_(settings.get("grad", False))


def test_an_odd_row_gets_a_kernel_for_its_end():
    record = agrees_with_eager(lambda x: x.repeat_interleave(2, -1)[:, :177] + 1, randn(200, 90))
    assert record.tactics[0] == "interleave" and len(record.kernels) == 2


def test_the_end_of_a_symbolic_row_may_be_empty_or_all_of_it():
    calls = [(randn(2, 3, h, w, requires_grad=True),) for h, w in ((90, 101), (7, 40), (8, 5), (5, 6))]
    record = agrees_on_calls(lambda x: F.max_pool2d(x, 3, 2, 1), calls, dynamic=True)
    graphs = 2 if torch.__version__ >= "2.13" else 4  # Torch 2.11 guards on whether a side is odd.
    assert "interleave" in record.tactics and len(record.graphs) == graphs


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reduction_over_two_layouts_transposes_one_first(dynamic):
    calls = [(randn(200, 170 + n), randn(170 + n, 200)) for n in (0, 3)]
    record = agrees_on_calls(lambda x, y: (x * y.t()).softmax(-1), calls[: 1 + dynamic], dynamic=dynamic)
    assert record.tactics == ["transpose", "reduce"]


def test_a_result_that_lies_along_a_third_axis_is_transposed_afterwards():
    record = agrees_with_eager(lambda x: x.softmax(2), channels_last(1, 32, 40, 41))
    assert record.tactics == ["reduce", "transpose"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dim, tactics", [(1, ["transpose", "reduce"]), (2, ["reduce", "transpose"])])
def test_a_scan_between_two_layouts_runs_across_its_rows(dim, tactics, dynamic):
    calls = [(channels_last(2, 32 + n, 40, 41 + n),) for n in (0, 3)]
    record = agrees_on_calls(lambda x: x.cumsum(dim), calls[: 1 + dynamic], dynamic=dynamic)
    assert record.tactics == tactics


@pytest.mark.parametrize("options", [None, {"verify": True}])
def test_a_channels_last_layer_norm_has_eagers_gradients(options):
    x, weight = channels_last(2, 24, 20, 41, grad=True), randn(41, requires_grad=True)
    record = agrees_with_eager(lambda x, w: F.layer_norm(x, (41,), w, w), x, weight, tolerance=2e-4, options=options)
    assert "transpose" in record.tactics


def test_an_update_in_place_may_have_a_crossed_operand():
    record = agrees_with_eager(
        lambda x, y: x.sub_((x * y.t()).mean(-1, keepdim=True)), randn(200, 170), randn(170, 200)
    )
    assert "transpose" in record.tactics


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
@pytest.mark.parametrize("count, tactic", [(1000, "transpose"), (2, None)])
def test_a_transposed_table_is_stored_unless_few_rows_are_read(lookup, count, tactic):
    table, indices = randn(64, 500), torch.randint(500, (count, 6))
    record = agrees_with_eager(lambda table, indices: lookup(indices, table.t().contiguous()), table, indices)
    assert ("transpose" in record.tactics) == (tactic is not None)


@pytest.mark.parametrize("mode, kernels", [("bilinear", 1), ("bicubic", 2)])
def test_a_resize_of_many_channels_stores_its_first_pass_only_if_it_has_many_taps(mode, kernels):
    record = agrees_with_eager(lambda x: F.interpolate(x, scale_factor=1.5, mode=mode), channels_last(1, 64, 90, 90))
    assert record.tactics == ["resample"] * kernels
