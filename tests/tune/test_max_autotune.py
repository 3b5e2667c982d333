"""The search, with times that the tests dictate, and the mode around it."""

import math
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import agrees_with_eager, assert_values
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import torch_backend
from torch_backend import _target
from torch_backend._choices import chosen
from torch_backend._schedule.cpu.products import tiling
from torch_backend._tune import kernel_trials, search

pytestmark = pytest.mark.usefixtures("only_on_the_cpu")
TUNED = {"max_autotune": True}


@pytest.fixture(autouse=True)
def logger(tmp_path, monkeypatch):
    """With a cache of the test's own. A search that fails only warns, so warnings must be seen."""
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    with mock.patch.object(search, "logger") as logger:
        yield logger
    logger.warning.assert_not_called()


@pytest.fixture
def products_alone(monkeypatch):
    monkeypatch.setattr(kernel_trials, "_LEAST_WORK", math.inf)


@pytest.fixture
def races(monkeypatch):
    """The number of contestants in each race. Each runs once, and the last wins."""
    sizes = []

    def race(calls, seconds, deadline):
        sizes.append(len(calls))
        assert all(call() > 0 for call in calls)
        return [1 - 0.5 * n / len(calls) for n in range(len(calls))]

    monkeypatch.setattr(search, "_race", race)
    return sizes


class Table:
    key, title, margin = "0" * 64, "a table", 0.97

    def __init__(self, seconds):
        self.seconds, self.timed = seconds, set()

    def make(self):
        values = chosen("height", 1, [1, 2, 3]), chosen("width", 1, [2])
        return values, values

    def prepare(self, made):
        self.timed |= set(made)
        return [lambda values=values: self.seconds(*values) for values in made]


@pytest.mark.parametrize(
    ("seconds", "picks"),
    [
        (lambda h, w: 1 / h / w, {"height": 2, "width": 0}),
        (lambda h, w: 1 + abs(h * w - 3), {"height": 2}),  # Each helps alone, and together they harm.
        (lambda h, w: 1 - 0.01 * (h - 1), {}),
        (lambda h, w: h * w, {}),
    ],
)
def test_the_fastest_wins_if_it_clears_the_margin_and_is_remembered(seconds, picks):
    assert search.best_picks(Table(seconds), math.inf) == picks
    again = Table(seconds)
    assert search.best_picks(again, math.inf) == picks
    assert not again.timed


def test_a_search_that_ran_out_of_time_is_not_remembered():
    assert search.best_picks(Table(lambda h, w: 1 / h), time.monotonic() - 1) == {}
    assert search.best_picks(Table(lambda h, w: 1 / h), math.inf) == {"height": 2}


def test_a_failed_search_leaves_the_usual_choices(logger):
    def fail(*_):
        raise MemoryError("on purpose")

    assert search.best_picks(Table(fail), math.inf) == {}
    assert "on purpose" in str(logger.warning.call_args)
    logger.reset_mock()


def turned(x, y):
    return (x.t() * y).contiguous()


def test_the_mode_times_kernels_on_data_of_its_own():
    x, y = torch.randn(300, 200), torch.randn(300)
    state = torch.get_rng_state()
    assert_values(torch.compile(turned, backend="restride", mode="max-autotune")(x, y), turned(x, y))
    assert torch.equal(state, torch.get_rng_state())


def test_the_winner_runs_and_is_found_again_by_another_graph(races):
    x, y = torch.randn(300, 200), torch.randn(300)
    usual = torch_backend.explain(turned, x, y).kernels[0].source
    assert not races
    compiled = torch.compile(turned, backend="restride", mode="max-autotune-no-cudagraphs")
    assert_values(compiled(x, y), turned(x, y))
    assert races[0] > 5
    races.clear()
    assert torch_backend.explain(compiled, x, y).kernels[0].source != usual
    assert not races


def test_an_update_in_place_happens_once(races):
    def step(x, y):
        return x.add_(y.t())

    agrees_with_eager(step, torch.randn(200, 300), torch.randn(300, 200), options=TUNED)
    assert races


def test_a_training_step_with_symbolic_sizes(races, monkeypatch):
    monkeypatch.setattr(tiling, "_RIVALS", 1)
    monkeypatch.setattr(kernel_trials, "_LEAST_WORK", 0)

    def layer(x, weight):
        return F.linear(x, weight).relu()

    x, weight = torch.randn(40, 96), torch.randn(64, 96, requires_grad=True)
    agrees_with_eager(layer, x, weight, options=TUNED, dynamic=True)
    assert len(races) >= 8


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("library_wins", [False, True])
def test_the_library_takes_a_product_that_it_does_faster(
    monkeypatch, never_generate, products_alone, library_wins, freezing
):
    """By the estimate, each would be a library call."""
    model = nn.Sequential(nn.Conv2d(8, 16, 2), nn.ReLU(), nn.Flatten(2), nn.Linear(81, 32)).eval()
    x = torch.randn(2, 8, 10, 10)
    monkeypatch.setattr(
        search, "_race", lambda calls, *_: [1, *((2 if library_wins else 0.5) + 0 * call() for call in calls[1:])]
    )
    compiled = torch.compile(model, backend="restride", options=TUNED | {"freezing": freezing})
    with torch.no_grad():
        assert len(torch_backend.explain(compiled, x).library_ops) == 2 * library_wins
        assert_values(compiled(x), model(x))


def test_a_generated_product_gives_way(races, always_generate, products_alone):
    (call,) = torch_backend.explain(torch.mm, torch.randn(40, 50), torch.randn(50, 60), options=TUNED).library_ops
    assert call.reason == "the library was timed as faster"


def test_written_out_attention_stays_whole(races, products_alone):
    def attend(q, k, v):
        return (q @ k.mT * 0.2).softmax(-1) @ v

    report = torch_backend.explain(attend, *torch.randn(3, 2, 64, 32), options=TUNED)
    assert [kernel.tactic for kernel in report.kernels] == ["attention"]


def test_what_depends_on_data_is_not_timed(races):
    def select(x, index, mask):
        return x[index].t().contiguous(), x[mask].t().contiguous()

    args = torch.randn(300, 200), torch.randint(300, (400,)), torch.rand(300) < 0.5
    assert_values(torch.compile(select, backend="restride", options=TUNED, fullgraph=True)(*args), select(*args))
    assert not races


def test_the_budget_ends_the_tuning_and_a_larger_one_takes_it_up(races, monkeypatch, logger):
    x, y = torch.randn(300, 200), torch.randn(300)
    for seconds in ("1e-9", "600"):
        assert not races
        torch._dynamo.reset()
        monkeypatch.setenv("RESTRIDE_TUNE_SECONDS", seconds)
        assert_values(torch.compile(turned, backend="restride", mode="max-autotune")(x, y), turned(x, y))
    assert races
    assert "no time left to tune" in str(logger.info.call_args_list)


def test_a_bad_budget_is_named(monkeypatch):
    monkeypatch.setenv("RESTRIDE_TUNE_SECONDS", "soon")
    with pytest.raises(BackendCompilerFailed, match="RESTRIDE_TUNE_SECONDS=soon is not a positive number"):
        torch.compile(turned, backend="restride", options=TUNED | {"strict": True})(torch.randn(3, 2), torch.randn(3))


def test_a_saved_model_is_tuned_only_for_targets_that_run_here(races, tmp_path, monkeypatch):
    x, y, path = torch.randn(300, 200), torch.randn(300), tmp_path / "model.restride"
    monkeypatch.setattr(search, "can_run", lambda name: name == "generic")
    torch_backend.save(turned, (x, y), path, targets=_target.family_of_targets()[1:], options=TUNED)
    assert not races
    torch_backend.save(turned, (x, y), path, targets=["generic"], options=TUNED)
    assert races
    assert_values(torch_backend.load(path)(x, y), turned(x, y))
