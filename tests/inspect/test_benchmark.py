import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_backend._inspect import benchmark as benchmarking
from torch_backend._inspect import timing
from torch_backend._inspect.benchmark import benchmark
from torch_backend.errors import VerificationError


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(benchmarking, "race", lambda calls, rounds, slot: timing.race(calls, 1, 0))


def replace_backend(monkeypatch, name, spoil):
    def compile_apart(fn, backend, **settings):
        return (lambda *args: spoil(fn(*args))) if backend == name else fn

    monkeypatch.setattr(benchmarking, "compile_apart", compile_apart)


def test_fusion_shows_in_peak_memory():
    def fn(x, *, scale):
        return F.pad(x * scale, (0, 24)).relu()

    comparison = benchmark(fn, torch.randn(256, 1000), scale=2, backends=["restride"], options={"strict": True})
    eager, ours = comparison.measurements.values()
    assert (ours.difference, comparison.notes) == (0, [])
    assert ours.peak_bytes <= (1 << 20) + 4096 and eager.peak_bytes == 2 << 20
    assert [line.split()[0] for line in str(comparison).splitlines()[1:]] == ["eager", "restride"]


def test_training_leaves_the_model_and_its_arguments_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.unused = nn.BatchNorm1d(4), nn.Linear(1, 1)

        def forward(self, x, steps):
            return self.norm(x) * steps.add_(1)

    model, x, steps = Model(), torch.randn(8, 4, requires_grad=True) * 2, torch.zeros(())
    comparison = benchmark(model, x, steps, backends=["aot_eager"], train=True)
    assert comparison.measurements["aot_eager"].difference < 1e-6
    assert (steps, model.norm.num_batches_tracked, model.norm.weight.grad) == (0, 0, None)
    assert not model.norm.running_mean.any()


def test_arguments_keep_their_strides_and_aliasing():
    base = torch.randn(4, 6)
    task = benchmarking._Task(None, (base[:, 1::2], base), {}, train=False)
    (view, whole), _ = task.bind(lambda *args: args)()
    assert (view.stride(), view.data_ptr()) == ((6, 2), whole.data_ptr() + 4) and whole.data_ptr() != base.data_ptr()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * 1.01,
        lambda y: y * math.nan,
        lambda y: y.double(),
        lambda y: y[1:],
        lambda y: (y, y),
        lambda y: 2 * y - y.detach(),  # Only the gradient is wrong.
    ],
)
def test_a_wrong_result_raises(spoil, monkeypatch):
    replace_backend(monkeypatch, "restride", spoil)
    with pytest.raises(VerificationError, match="restride differs from eager"):
        benchmark(torch.sin, torch.randn(9, requires_grad=True), train=True)


def test_integers_are_exact_and_equal_nans_agree(monkeypatch):
    replace_backend(monkeypatch, "restride", lambda y: y if y.is_floating_point() else y + 1)
    assert benchmark(torch.neg, torch.tensor([math.nan, math.inf, 1])).measurements["restride"].difference == 0
    with pytest.raises(VerificationError):
        benchmark(torch.neg, torch.tensor([10**9]))


def test_a_fault_of_inductors_is_a_note(monkeypatch):
    replace_backend(monkeypatch, "inductor", lambda y: -y)
    comparison = benchmark(torch.sin, torch.randn(9))
    assert list(comparison.measurements) == ["eager", "restride"]
    assert "Inductor is left out: inductor differs" in str(comparison)


def test_random_results_are_called_unchecked(monkeypatch):
    replace_backend(monkeypatch, "restride", lambda y: y)
    comparison = benchmark(nn.Dropout(), torch.ones(99))
    assert comparison.measurements["restride"].difference is None and "unchecked" in comparison.notes[0]


@pytest.mark.parametrize("settings", [{"train": True}, {"rounds": 0}, {"backends": "restride"}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        benchmark(torch.sin, torch.randn(3), **settings)


def test_twins_share_no_shape_history():
    def record(graph, inputs):
        seen.append([type(value) for value in inputs])
        return graph

    seen, model = [], nn.ReLU()
    for size in (3, 4):
        timing.compile_apart(model, backend=record)(torch.randn(size))
    assert seen == [[torch.Tensor]] * 2
