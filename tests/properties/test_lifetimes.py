"""Random modules through random sequences of calls, backward passes, edits and restarts, always beside eager."""

import copy
import tempfile
import warnings
from pathlib import Path

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from random_modules import WIDTH, Program, programs
from support import DEVICE, assert_values

import torch_backend
from torch_backend.errors import RestrideError

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="saving is the CPU's")
ROWS = st.sampled_from([3, 1, 5, 0])


def inputs(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(rows, WIDTH, generator=generator).double() for _ in range(2)]


def backward(outputs, used):
    """Whether eager's rules allow it: they do not once a saved tensor has been changed."""
    chosen = [y for n, y in enumerate(outputs) if used >> n & 1 and y.requires_grad]
    try:
        torch.autograd.backward([y.sum() for y in chosen], retain_graph=True)
    except RuntimeError as error:
        assert "inplace" in str(error), error
        return False
    return True


class Compiled(RuleBasedStateMachine):
    @initialize(program=programs, dynamic=st.sampled_from([None, True]), freezing=st.booleans())
    def build(self, program, dynamic, freezing):
        self.eager, self.ours, self.pending = Program(*program), Program(*program), []
        self.settings = {"dynamic": dynamic, "options": {"strict": True, "freezing": freezing}}
        self.restart()
        self.call(3, 0, True)

    @rule()
    def restart(self):
        """What was compiled before is now read from the cache."""
        torch._dynamo.reset()
        self.compiled = torch.compile(self.ours, backend="restride", **self.settings)

    @rule(rows=ROWS, seed=st.integers(0, 9), with_grad=st.booleans())
    def call(self, rows, seed, with_grad):
        sides = []
        for model in (self.compiled, self.eager):
            x, side = inputs(rows, seed)
            with torch.set_grad_enabled(with_grad):
                sides.append((model(x.requires_grad_(with_grad), side), x, side))
        assert_values(*sides)
        assert [y.requires_grad for y in sides[0][0]] == [y.requires_grad for y in sides[1][0]]
        self.pending.append(sides)
        self.same_state()

    @precondition(lambda self: self.pending)
    @rule(which=st.integers(0, 3), used=st.integers(1, 7))
    def go_backward(self, which, used):
        (ours, x, _), (theirs, twin, _) = self.pending.pop(-1 - which % len(self.pending))
        if not backward(theirs, used):  # It may have stopped halfway.
            self.ours.load_state_dict(self.eager.state_dict())
            self.eager.zero_grad(), self.ours.zero_grad(), self.pending.clear()
            return
        assert backward(ours, used)
        for got, expected in zip((x, *self.ours.parameters()), (twin, *self.eager.parameters()), strict=True):
            assert (got.grad is None) == (expected.grad is None)
            assert_values(got.grad, expected.grad)
        self.same_state()

    @rule(name=st.sampled_from(["weight", "scale", "state"]), is_counted=st.booleans())
    def edit(self, name, is_counted):
        for model in (self.ours, self.eager):
            tensor = getattr(model, name)
            (tensor.detach() if is_counted else tensor.data).mul_(-0.75)

    @precondition(lambda self: self.pending)
    @rule(output=st.integers(0, 2))
    def write_to_a_result(self, output):
        for outputs, *_ in self.pending[-1]:
            outputs[output % len(outputs)].detach()[:1].add_(1)
        assert_values(*self.pending[-1])
        self.same_state()

    @rule()
    def step(self):
        for model in (self.ours, self.eager):
            for weight in model.parameters():
                weight.grad = weight.grad if weight.grad is None else weight.grad.nan_to_num().clamp(-1, 1)
            torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1, fused=True).step()
            model.zero_grad()

    def same_state(self):
        assert_values(dict(self.ours.state_dict()), dict(self.eager.state_dict()))


class Saved(RuleBasedStateMachine):
    @initialize(program=programs, is_built=st.booleans())
    def save(self, program, is_built):
        self.folder, self.model = tempfile.TemporaryDirectory(), Program(*program).requires_grad_(False)
        self.path, rows = Path(self.folder.name) / "model", {0: torch.export.Dim.AUTO}
        torch_backend.save(self.model, tuple(inputs(3, 0)), self.path, (rows, rows), targets=None if is_built else [])
        assert_values(dict(self.model.state_dict()), dict(Program(*program).state_dict()))
        self.load()
        self.call(3, 0)

    @rule()
    def load(self):
        self.loaded, self.eager, self.last = torch_backend.load(self.path), copy.deepcopy(self.model), None

    @rule(rows=ROWS, seed=st.integers(0, 9))
    def call(self, rows, seed):
        self.compare(inputs(rows, seed), inputs(rows, seed))

    @precondition(lambda self: self.last)
    @rule()
    def feed_a_result_back(self):
        self.compare(*([outputs[0], side.clone()] for outputs, _, side in self.last))

    @precondition(lambda self: self.last)
    @rule(output=st.integers(0, 2))
    def write_to_a_result(self, output):
        for outputs, *_ in self.last:
            outputs[output % len(outputs)][:1].add_(1)
        assert_values(*self.last)

    def compare(self, ours, theirs):
        try:
            got = self.loaded(*ours)
        except RestrideError:
            assert len(ours[0]) != 3 and any(name.startswith("if_") for name, *_ in self.model.steps)
            return
        self.last = (got, *ours), (self.eager(*theirs), *theirs)
        assert_values(*self.last)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()


@pytest.mark.parametrize("machine", [Compiled, Saved])
def test_any_sequence_agrees_with_eager(machine, long):
    settings = hypothesis.settings(
        max_examples=100 if long else 3,
        stateful_step_count=20 if long else 10,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # Shrinking would compile for hours.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=64):
        warnings.filterwarnings("error", message="restride")
        run_state_machine_as_test(machine, settings=settings)
