"""Plans for more cores than a test has: each thread gets work, and results do not depend on the pool."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, compile_recorded

from torch_backend._graph.thresholds import FUSION
from torch_backend._inspect.threads import busy_threads

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")


def ids(rows, *shape):
    return torch.randint(rows, shape)


def offsets(bags, count):
    return F.pad(ids(count, bags - 1).sort().values, (1, 0))


def small(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


def added(x, index, source):
    return x.index_add(0, index, source)


WORK = {
    "bags": lambda: (F.embedding_bag, ids(999, 2000, 20), torch.randn(999, 64)),
    "ragged bags": lambda: (F.embedding_bag, ids(999, 40_000), torch.randn(999, 64), offsets(2000, 40_000)),
    "scatter to few rows": lambda: (added, torch.randn(20, 64), ids(20, 40_000), torch.randn(40_000, 64)),
    "scatter to many rows": lambda: (added, torch.randn(9000, 64), ids(9000, 40_000), torch.randn(40_000, 64)),
    "deep product": lambda: (torch.mm, torch.randn(48, 49_152) / 99, torch.randn(49_152, 64)),
}


@pytest.mark.parametrize("cores", [32, 96])
@pytest.mark.parametrize("name", WORK)
def test_every_thread_has_work_and_any_pool_gives_one_result(name, cores, describe_cpu, always_generate):
    describe_cpu(cores=cores, l1_bytes=32 << 10)
    (fn, *args), before = WORK[name](), torch.get_num_threads()
    results = []
    try:
        for threads in (cores, 3):
            torch.set_num_threads(threads)
            compiled, record = compile_recorded(lambda *args: fn(*args), options={"strict": True})
            results.append(compiled(*args))
            assert threads < cores or busy_threads([code.schedule for code in record.kernels]) >= cores
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], fn(*args), rtol=1e-3, atol=1e-3)


@pytest.fixture
def eager_to_share(describe_cpu, monkeypatch):
    describe_cpu(cores=12)
    for name in ("least_scattered_part", "least_sorted_chunk", "least_product_part"):
        monkeypatch.setitem(vars(FUSION), name, 64)


@pytest.mark.usefixtures("eager_to_share")
class TestSmallWorkSharedOut:
    @pytest.mark.parametrize("width, dynamic", [(1, False), (3, False), (20, False), (20, True)])
    def test_buckets_keep_eagers_order(self, width, dynamic):
        sizes = [(300, 1001), (7, 5), (2, 3000)][: 3 if dynamic else 1]
        calls = [(torch.randn(n, width), ids(n, count), torch.randn(count, width)) for n, count in sizes]
        record = agrees_on_calls(added, calls, dynamic=dynamic, tolerance=0)
        assert record.tactics[-2:] == ["reduce", "scatter"]

    @pytest.mark.parametrize("rows", [3, 500])
    def test_other_forms_of_scatter(self, rows):
        def fn(x, each, some, source):
            across = x.t().contiguous().index_add(1, some.int(), source.t())
            points = x.index_put((some - 1, each[:, 0] % 4), source[:, 0], accumulate=True)
            return x.scatter_reduce(0, each, source, "amax"), across, points, added(x.long(), some, source.long())

        record = agrees_with_eager(fn, small(rows, 4), ids(rows, 1003, 4), ids(rows, 1003), small(1003, 4), tolerance=0)
        assert record.tactics.count("scatter") >= 4 and len(record.kernels) > 8

    @pytest.mark.parametrize("rows", [3, 500])
    def test_a_scatter_leaves_the_rest_of_its_tensor_alone(self, rows):
        def fn(x, index, source):
            x[:, ::2].index_add_(0, index, source)
            return added(x[:, :4] * -0.0, index, source).signbit()

        agrees_with_eager(fn, small(rows, 8), ids(rows - 1, 1000), small(1000, 4).abs() + 1, tolerance=0)

    @pytest.mark.parametrize("rows", [3, 500])
    def test_a_bad_index_is_an_error(self, rows):
        index = ids(rows, 1000).index_fill(0, torch.tensor(999), 777)
        with pytest.raises(RuntimeError, match="777"):
            compile_recorded(added, options={"strict": True})[0](small(rows, 16), index, small(1000, 16))

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_parts_of_a_sum_need_not_be_equal(self, dynamic, always_generate):
        calls = [(small(9, depth), small(20, depth), small(20)) for depth in (3001, 17)[: 1 + dynamic]]
        record = agrees_on_calls(lambda *args: F.linear(*args).relu(), calls, dynamic=dynamic, tolerance=0)
        assert record.tactics == ["product", "reduce"]

    def test_a_convolution_with_few_outputs_and_its_gradients(self, always_generate):
        x, weight = small(2, 256, 4, 4).requires_grad_(), small(16, 256, 3, 3).requires_grad_()
        agrees_with_eager(lambda x, weight: F.conv2d(x, weight, padding=1, stride=2), x, weight, tolerance=1e-3)
