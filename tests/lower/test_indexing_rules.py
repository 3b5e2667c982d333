"""Loads and stores at indices that come from data."""

import pytest
import torch
import torch.nn.functional as F
from layout_support import channels_last, fuses
from support import agrees_with_eager

INDICES = torch.tensor([[0, 3, 1], [2, 2, 0]])
UNIQUE = torch.tensor([3, 0])
STATIC = [(torch.randn(2, 4, 5, 7), INDICES, UNIQUE)]
CHANNELS_LAST = [(channels_last(2, 4, 5, 7), INDICES, UNIQUE)]
DYNAMIC = [*STATIC, (torch.randn(2, 6, 9, 20), INDICES.repeat(1, 7), UNIQUE)]


@pytest.mark.parametrize("calls", [CHANNELS_LAST, DYNAMIC], ids=["channels_last", "dynamic"])
def test_loads(calls):
    def fn(x, i, _):
        advanced = x[:, i], x[:, i, :, i[0] - 2], x[:, :, i, i[:, :1]]
        return *advanced, F.embedding(i.int(), x[0, 0]), x.index_select(2, i[0]), x[0, 0].gather(1, i), x.take(i - 3)

    fuses(fn, *calls)


@pytest.mark.parametrize("calls", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_stores(calls):
    def fn(x, _, u):
        copies = x.index_copy(2, u, x[:, :, :2] * 2), x.index_put((u % 2, u - 4), x[0, 0]), x.index_fill(1, u, 2.0)
        return *copies, x[0, 0].scatter(1, u[None], x[1, 1]), x.index_put((x > 0,), x[0, 0, 0, 0])

    fuses(fn, *calls)


@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(1, i), 2**32),
        (lambda x, i: x.gather(0, i[None]), 4),
        (lambda x, i: x[:, i], -6),
        (lambda x, i: x[:1][i], 1),
        (lambda x, i: torch.ones_like(x)[i], 4),
        (lambda x, i: x.index_copy(0, i, x[:2]), 4),
        (lambda x, i: x.scatter(1, i[None], 2.0), -1),
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(fn, bad):
    x, indices = torch.randn(4, 5), torch.tensor([0, bad])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        fn(x, indices)
    compiled = torch.compile(fn, backend="restride", options={"strict": True})
    with pytest.raises(expected.type, match=str(bad)):
        compiled(x, indices)
    torch.testing.assert_close(compiled(x, indices * 0)[1:], fn(x, indices * 0)[1:])


@pytest.mark.parametrize("width", [5, 100])
def test_rows_of_a_half_table_are_copied_and_checked(width):
    table, indices = torch.randn(9, width).bfloat16(), torch.tensor([8, 0, 3, 3])
    assert len(agrees_with_eager(lambda i, w: F.embedding(i, w), indices, table).kernels) == 1
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(lambda i, w: F.embedding(i, w), backend="restride")(indices + 1, table)


def test_an_embedding_fuses_with_its_neighbours():
    report = agrees_with_eager(lambda i, w, p: F.embedding(i, w) * 8 + p, INDICES, torch.randn(4, 9), torch.randn(3, 9))
    assert (len(report.kernels), report.fallbacks) == (1, [])


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_gradient_of_a_fill_value_counts_a_repeated_index_once():
    x, value = torch.randn(4, 5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    record = agrees_with_eager(lambda x, i, v: x.index_fill(1, i, v), x, torch.tensor([3, 0, 3]), value, fused=False)
    assert record.kernels
    assert {op for op, _ in record.fallbacks} == {"aten._unique2.default"}
