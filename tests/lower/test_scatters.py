"""Scatters that accumulate, and embedding bags."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded

from torch_backend._ir.expr import Buffer
from torch_backend._symbolic.node import find


def edges(nodes, count):
    return torch.randint(nodes, (count,)), torch.randint(nodes, (count,))


def convolve(x, weights, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source] * weights[:, None])


@pytest.mark.parametrize("width", [1, 3, 20, 64])
def test_a_gather_and_its_scatter_are_one_kernel_with_eagers_sums(width):
    args = torch.randn(300, width), torch.randn(9000), *edges(300, 9000)
    record = agrees_with_eager(convolve, *args, tolerance=0)
    assert record.tactics[1:] == ["scatter"]


def test_threads_own_whole_cache_lines():
    record = agrees_with_eager(convolve, torch.randn(50, 64), torch.randn(400), *edges(50, 400))
    assert record.kernels[-1].schedule.traced.numbers.piece % 16 == 0


def test_gradients_with_symbolic_sizes():
    def fn(x, table, source, target):
        looked_up = F.embedding(source, table, padding_idx=1, scale_grad_by_freq=True)
        picked = x.gather(0, target[:, None].expand(-1, x.shape[1]))
        return convolve(x, (looked_up * picked).sum(1), source, target), x.take(source - 3)

    sizes = (7, 5, 30), (11, 19, 4)
    calls = [(*(torch.randn(n, d, requires_grad=True) for _ in "xt"), *edges(n, e)) for n, d, e in sizes]
    agrees_on_calls(fn, calls, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8])
def test_every_reduction_with_collisions(dtype):
    def fn(base, index, source):
        modes = "sum", "prod", "mean", "amax", "amin"
        return [
            base.scatter_reduce(1, index, source, how, include_self=keep) for how in modes for keep in (True, False)
        ]

    base, source = torch.randint(-3, 4, (4, 7)).to(dtype), torch.randint(-2, 3, (4, 21)).to(dtype)
    if dtype.is_floating_point:
        source[1, 18], source[1, 17], source[2, 0], base[0, 2] = -math.inf, math.inf, math.nan, math.nan
    agrees_with_eager(fn, base, torch.randint(5, (3, 19)), source)


def test_an_index_that_is_broadcast_or_constant_still_counts_every_term():
    def fn(x, one, terms):
        zeros = torch.zeros(len(terms), dtype=torch.int64, device=x.device)
        alone = x[0].index_add(0, zeros[:1], terms[0])
        return x.index_add(0, one.expand(len(terms)), terms), x.index_put((zeros,), terms, accumulate=True), alone

    agrees_with_eager(fn, torch.zeros(5), torch.tensor([3]), torch.ones(70_000), tolerance=0)


def test_a_histogram_is_updated_in_place():
    def fn(counts, index):
        counts.index_add_(0, index, torch.ones_like(index))

    assert agrees_with_eager(fn, torch.arange(50), torch.randint(50, (300,))).tactics == ["scatter"]


@pytest.mark.parametrize("bad", [5, -6, 2**40])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_add(0, i, x[:2], alpha=2),
        lambda x, i: x.scatter_add(0, i[:, None], x),
        lambda x, i: x.index_put((i,), x[:2], accumulate=True),
        lambda x, i: F.embedding_bag(i[None], x),
    ],
)
def test_an_index_out_of_range_is_eagers_error(fn, bad):
    args = torch.randn(5, 16), torch.tensor([1, bad])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        fn(*args)
    with pytest.raises(expected.type, match=str(bad)):
        compile_recorded(fn, options={"strict": True})[0](*args)


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_some_of_them_empty(mode, padding):
    def fn(table, ids, offsets, factors):
        factors = factors if mode == "sum" else None
        return F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=padding, per_sample_weights=factors).relu()

    def call(width, offsets, count):
        table, factors = torch.randint(3, (6, width)).float().requires_grad_(), torch.randn(count, requires_grad=True)
        return table, torch.randint(6, (count,)), torch.tensor(offsets), factors

    agrees_on_calls(fn, [call(17, [0, 0, 3, 3, 4, 12], 12), call(9, [0, 5, 6], 20)], dynamic=mode == "mean")


def test_bags_fuse_where_the_tables_size_is_any_integer():
    calls = [(torch.randn(600), width, torch.randint(20, (7, 4))) for width in (10, 30)]
    agrees_on_calls(
        lambda x, width, i: F.embedding_bag(i, x[: 600 // width * width].view(-1, width)), calls, dynamic=True
    )


def test_only_a_bags_first_nan_wins_its_maximum():
    table = torch.tensor([[math.nan, 1.0], [2.0, math.nan], [3.0, 0.0]])
    agrees_with_eager(lambda t, i: F.embedding_bag(i, t, mode="max"), table, torch.tensor([[0, 1, 2], [1, 2, 0]]))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 5], [0, 2, 1]])
def test_bad_offsets_are_an_error(offsets):
    compiled, _ = compile_recorded(F.embedding_bag, options={"strict": True})
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        compiled(torch.tensor([1, 2, 3]), torch.randn(4, 8), torch.tensor(offsets))


@pytest.mark.parametrize("target, fused", [("generic", True), ("cuda-emulator", False)])
def test_deterministic_mode_forbids_atomics(target, fused, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TARGET", target)
    torch.use_deterministic_algorithms(True)
    try:
        record = agrees_with_eager(convolve, torch.randn(5, 8), torch.randn(9), *edges(5, 9), fused=fused)
    finally:
        torch.use_deterministic_algorithms(False)
    assert ("scatter" in record.tactics) == fused


@pytest.mark.parametrize(
    "width, dtype", [(1, torch.float32), (5, torch.float64), (40, torch.bfloat16), (150, torch.float32)]
)
def test_bags_of_unequal_lengths_scatter_nothing(width, dtype, only_on_the_cpu):
    def fn(table, ids, offsets, others, factors):
        ids = ids.t().flatten()
        weighted = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=factors)
        return weighted + F.embedding_bag(ids, table, others[:-1], mode="sum"), F.embedding_bag(
            ids, table, others, mode="mean", include_last_offset=True
        )

    table, factors = torch.randint(-1, 2, (9, width)).to(dtype), torch.randint(2, (300,)).to(dtype)
    offsets, others = torch.tensor([0, 0, 7, 290, 300]), torch.tensor([0, 128, 129, 129, 200, 300])
    assert "scatter" not in agrees_with_eager(fn, table, torch.randint(9, (20, 15)), offsets, others, factors).tactics


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_matrix_of_indices_is_one_kernel(dynamic, only_on_the_cpu):
    calls = [
        (torch.randint(9, (7, n)), torch.randn(9, d)) for n, d in [(21, 100), (300, 133), (2, 3)][: 1 + 2 * dynamic]
    ]
    record = agrees_on_calls(lambda ids, table: F.embedding_bag(ids, table).relu(), calls, dynamic=dynamic)
    assert ["registers" in code.schedule.reason for code in record.kernels] == [True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_threads_accumulate_few_rows_apart(dynamic, describe_cpu, only_on_the_cpu):
    def fn(x, index, source):
        return x.expand(5, -1).index_add(0, index, source)

    describe_cpu(cores=2)
    sizes = [(400, 72), (3, 100), (50, 7)][: 3 if dynamic else 1]
    calls = [(torch.randn(d), torch.randint(5, (n,)), torch.randn(n, d)) for n, d in sizes]
    record = agrees_on_calls(fn, calls, dynamic=dynamic, tolerance=0)
    assert "rows" in [buffer.name for buffer in find(Buffer, record.kernels[-1].schedule.traced.nest)]


def test_padding_adds_nothing_to_a_bags_gradients_whatever_it_holds():
    ids, offsets = torch.tensor([1, 0, 2, 0]), torch.tensor([0, 2])
    table, factors = torch.ones(4, 8), torch.tensor([1, torch.inf, 1, torch.nan])
    table[0] = torch.nan

    def fn(table, factors):
        return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=factors, padding_idx=0)

    def gradients(run):
        leaves = [x.clone().requires_grad_() for x in (table, factors)]
        return torch.autograd.grad(run(*leaves).sum(), leaves)

    compiled = torch.compile(fn, backend="restride", options={"strict": True})
    torch.testing.assert_close(gradients(compiled), gradients(fn))
