"""A saved graph runs only for inputs that its export covers."""

import pytest
import torch
import torch.nn.functional as F
from shipping import MARKS, graphs_in, kernels_of, module, shipped, without_kernels
from support import assert_values
from torch import nn, randn
from torch.export import Dim

from torch_backend._saved.small_sizes import small_sizes
from torch_backend.errors import RestrideError

pytestmark = MARKS


def by_size(x):
    return x.sum(0) + (0 if x.shape[0] == 0 else 10 if x.shape[0] == 1 else 20)


@pytest.mark.parametrize("dim", [Dim("n", max=9), Dim.AUTO, Dim.DYNAMIC], ids=["named", "auto", "dynamic"])
def test_sizes_of_zero_and_one_have_kernels_for_their_own_branches(tmp_path, monkeypatch, dim):
    loaded = shipped(tmp_path, by_size, randn(4, 3), ({0: dim},), options={"strict": True})
    monkeypatch.setenv("CXX", "no-such-compiler")
    for x in (randn(n, 3) for n in (0, 1, 2, 9)):
        assert_values(loaded(x), by_size(x))
        assert kernels_of(lambda x=x: loaded(x))


@pytest.mark.parametrize(("dim", "least"), [(Dim("n", min=1), 1), (Dim("n", min=2), 2), (Dim.AUTO(min=2), 2)])
def test_a_size_below_the_minimum_is_refused_and_costs_no_graph(tmp_path, dim, least):
    loaded = shipped(tmp_path, by_size, randn(4, 3), ({0: dim},), targets=[])
    assert len(graphs_in(tmp_path / "model")) == 3 - least
    with pytest.raises(RestrideError, match=f"dimension 0 of x is {least - 1}, but .* at least {least}"):
        loaded(randn(least - 1, 3))


def test_the_kernels_of_a_convolution_take_any_batch_and_any_int(tmp_path, monkeypatch):
    model = module(lambda self, x, count: self.layer(x) * count, layer=nn.Conv2d(3, 8, 3))
    loaded = shipped(tmp_path, model, (randn(2, 3, 6, 6), 1), ({0: Dim("n", min=2)}, Dim.DYNAMIC(min=1)))
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    for args in ((randn(batch, 3, 6, 6), count) for batch, count in ((2, 1), (16, 1), (3, 2), (40, 7))):
        assert_values(loaded(*args), model(*args).detach())
        assert kernels_of(lambda args=args: loaded(*args))


def test_an_empty_batch_passes_through_layers(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 5), nn.Softmax(1))
    loaded = shipped(tmp_path, model, randn(2, 3, 6, 6), ({0: Dim("n")},), options={"strict": True})
    assert loaded(randn(0, 3, 6, 6)).shape == (0, 5)


def test_derived_sizes_reach_their_smallest_values(tmp_path):
    def fn(x):
        return x + 1 if x.shape[0] > 3 else x * 2 if x.shape[0] > 1 else -x

    loaded = shipped(tmp_path, fn, randn(7), ({0: 2 * Dim("half", max=20) + 1},))
    for x in (randn(n) for n in (1, 3, 5)):
        assert_values(loaded(x), fn(x))


def test_a_size_that_cannot_be_exported_is_refused(tmp_path):
    def fn(x, position):
        if x.shape[0] == 1:
            return x if position > 0 else -x
        return x.cumsum(0)

    loaded = shipped(tmp_path, fn, (randn(5), torch.tensor(3)), ({0: Dim("tokens")}, None))
    with pytest.raises(RestrideError, match="dimension 0 of x is 1, and the file has no graph for that"):
        loaded(randn(1), torch.tensor(3))


def test_a_small_size_whose_own_condition_fails_is_refused(tmp_path):
    def fn(x):
        if x.shape[0] > 1:
            return x + 1
        return x * 2 if x.shape[1] % 2 else -x

    loaded = shipped(tmp_path, fn, randn(3, 5), ({0: Dim("a", min=1), 1: Dim("b", min=2)},))
    assert_values(loaded(x := randn(1, 7)), x * 2)
    with pytest.raises(RestrideError, match="dimension 1 of x is 6.*when dimension 0 of x is 1"):
        loaded(randn(1, 6))


def test_a_decoder_takes_one_token_with_an_empty_past(tmp_path, monkeypatch):
    def forward(self, q, past):
        keys = torch.cat([past, q], 1) if past.shape[1] > 0 else q * 2
        return F.scaled_dot_product_attention(q, keys, keys, is_causal=bool(q.shape[1] > 1))

    model, shapes = module(forward), ({1: Dim("tokens", min=1, max=64)}, {1: Dim("past", max=64)})
    without_kernels(monkeypatch, tmp_path)
    loaded = shipped(tmp_path, model, (randn(2, 3, 4), randn(2, 5, 4)), shapes, targets=[])
    for tokens, past in ((1, 0), (4, 0), (1, 1), (1, 6), (2, 1)):
        args = randn(2, tokens, 4), randn(2, past, 4)
        assert_values(loaded(*args), model(*args))


def test_an_int_takes_its_own_branch_or_is_refused(tmp_path):
    def fn(x, n):
        return x * 2 if n == 0 else -x if n == 1 else x + n if n != 7 else x

    loaded, x = shipped(tmp_path, fn, (randn(3), 5), (None, Dim.DYNAMIC)), randn(3)
    for n in (0, 1, 2, 9):
        assert_values(loaded(x, n), fn(x, n))
    for n in (7, -1):
        with pytest.raises(RestrideError, match=f"n is {n}"):
            loaded(x, n)


def test_the_number_of_graphs_is_bounded_and_covers_common_cases():
    def sets(count):
        return [*small_sizes({f"s{n}": {"range": [0, None]} for n in range(count)})]

    assert len(sets(3)) == 3**3 - 1
    assert sum(0 not in each.values() for each in sets(4)) == 2**4 - 1
    assert len(sets(200)) == 31


def test_a_dict_in_another_order_is_refused_only_if_the_model_reads_the_order(tmp_path):
    a, b, c = randn(2), randn(2), randn(2)
    example, other = {"a": a, "b": b, "c": c}, {"a": a, "c": c, "b": b}
    loaded = shipped(tmp_path, lambda d: d["a"] - d["b"] * d["c"], (example,))
    assert_values(loaded(other), a - b * c)
    for fn in (lambda d: torch.cat([*d.values()]), lambda d: [*d.values()][1] * 2, lambda d: dict(d.items())):
        loaded = shipped(tmp_path, fn, (example,))
        assert_values(loaded(example), fn(example))
        with pytest.raises(RestrideError, match=r"the order is \(d\['a'\], d\['c'\], d\['b'\]\)"):
            loaded(other)


def test_keywords_in_another_order_are_refused_only_if_the_model_reads_the_order(tmp_path):
    example = {"x": randn(2), "a": randn(2), "b": randn(2)}
    x, a, b = example.values()
    loaded = shipped(tmp_path, lambda x, **rest: x + rest["a"] - rest["b"], (), example_kwargs=example)
    assert_values(loaded(b=b, a=a, x=x), x + a - b)
    loaded = shipped(tmp_path, lambda x, **rest: torch.cat([x, *rest.values()]), (), example_kwargs=example)
    assert_values(loaded(a=a, x=x, b=b), torch.cat([x, a, b]))
    with pytest.raises(RestrideError, match=r"the order is \(b, a\)"):
        loaded(x, b=b, a=a)


def test_results_keep_their_order(tmp_path):
    result = shipped(tmp_path, lambda x: {"z": x + 1, 3: {"y": x + 2, "b": x + 3}, "a": x}, randn(2))(randn(2))
    assert [*result] == ["z", 3, "a"] and [*result[3]] == ["y", "b"]


def test_a_negative_zero_is_another_number(tmp_path):
    loaded = shipped(tmp_path, lambda x, y: x / y, (randn(2), 0.0))
    assert loaded(torch.ones(2), 0.0).tolist() == [torch.inf] * 2
    with pytest.raises(RestrideError, match="y is -0.0"):
        loaded(torch.ones(2), -0.0)
