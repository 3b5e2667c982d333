"""A program is plain data: written to a file and read by another process, it is the same and gives eager's results."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import sympy
import torch
import torch.nn.functional as F
from support import DEVICE, assert_values, compile_recorded, duplicate
from torch import nn, randn

from torch_backend._capture import capture
from torch_backend._compile import compile_graph
from torch_backend._ir import names, pickling
from torch_backend._ir import program as ir
from torch_backend._runtime.link import link

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a second process would only repeat the CPU's test")


def kernels_and_calls(x, w):
    y = F.pad(x, (1, -1 + x.shape[1] % 2))[:, :8].softmax(1) @ w
    order = y.cummax(dim=-1).indices.to(torch.int32, memory_format=torch.contiguous_format)
    return y.tanh()[1:], order + torch.randperm(1, device=x.device), torch.fft.fft(y) * 2j


def resized(x):
    return F.interpolate(x[None], int(x.shape[1] * 1.5)).roll(x.shape[0] // 2, 2) * torch.tensor([2.0])


def mutating(cache, x):
    cache[1:3] = x[:2] * 2
    return cache.sum(1)


def data_dependent(x, count):
    kept, n = x[x > 0], count.item()
    torch._check(n >= 2)
    return F.pad(kept * 2, (1, 1)), torch.ones(n) * x.sum().item()


def branching(x):
    return torch.cond(x.sum() > 0, lambda y: y.cos(), lambda y: y * 3, (x + 1,)).relu()


class Frozen(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.gain = nn.Parameter(randn(6))
        self.eval()

    def forward(self, x):
        return super().forward(x) * self.gain.exp().flip(0)


def indices(*values):
    return randn(5, 4), torch.tensor(values)


# The function, its calls, torch.compile's settings, and a kind of value that its program must hold.
CASES = {
    "static": (kernels_and_calls, [(randn(5, 8), randn(8, 6))], {}, ir.Device),
    "symbolic": (
        kernels_and_calls,
        [(randn(n, n + 6), randn(8, 6)) for n in (5, 7)],
        {"dynamic": True},
        ir.ComputeSize,
    ),
    "resized": (resized, [(randn(n, 2 * n + 1),) for n in (4, 7)], {"dynamic": True}, sympy.Float),
    "mutation": (mutating, [(randn(5, 9), randn(3, 9))], {}, ir.Launch),
    "data-dependent": (data_dependent, [(randn(9), torch.tensor([n])) for n in (3, 5, 1)], {}, ir.ComputeSize),
    "failure": (lambda x, i: x[i] + 1, [indices(0, 4), indices(1, 7)], {}, ir.Run),
    "subgraph": (branching, [(randn(4, 5) + shift,) for shift in (9, -9)], {}, ir.Body),
    "freezing": (Frozen(), [(randn(2, 3, 8, 8),) for _ in range(2)], {"options": {"freezing": True}}, ir.Cached),
}


def outcome(run, args):
    """The results and the arguments after a run, or the type of its error."""
    args = list(duplicate(args))
    try:
        return list(run([*args])), args
    except (IndexError, RuntimeError) as error:
        return type(error)


def compiled_with_arguments(fn, calls, settings):
    """The one graph of `fn`, and what each call gave that graph, with weights and sizes."""
    given = []

    def recording(*args):
        compiled = compile_graph(*args)

        def run(args):
            given.append(duplicate([x.detach() if isinstance(x, torch.Tensor) else x for x in args]))
            return compiled.run(args)

        run._boxed_call = True
        return dataclasses.replace(compiled, run=run)

    compiled, record = compile_recorded(fn, fullgraph=True, **settings)
    with mock.patch.object(capture, "compile_graph", recording), torch.no_grad():
        for args in calls:
            outcome(lambda args: compiled(*args), args)
    (graph,) = record.graphs
    assert len(given) == len(calls) and graph.kernels
    return graph, given


def read_and_run(folder):
    """What the other process does, with no compiler."""
    for path in sorted(folder.glob("*.pickle")):
        executable, calls = pickle.loads(path.read_bytes())
        run = link(executable)
        torch.save(
            (pickling.dumps(executable.program), [outcome(run, args) for args in calls]), path.with_suffix(".back")
        )


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    """For each case: the graph, the arguments of its calls, and the other process's program and outcomes."""
    folder = tmp_path_factory.mktemp("programs")
    graphs = {name: compiled_with_arguments(*case[:3]) for name, case in CASES.items()}
    for name, (graph, calls) in graphs.items():
        (folder / f"{name}.pickle").write_bytes(pickling.dumps((graph.executable, calls)))
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tests.parent, tests))), "PATH": ""}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return {name: (*graphs[name], *torch.load(folder / f"{name}.back", weights_only=False)) for name in CASES}


def values_in(value):
    yield value
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        parts = value.args if isinstance(value, sympy.Basic) else value if isinstance(value, list | tuple) else ()
    for part in parts:
        yield from values_in(part)


def is_plain(value):
    is_builtin = type(value) in (type(None), bool, int, float, complex, str, list, tuple)
    return is_builtin or type(value).__module__ in (ir.__name__, names.__name__)


@pytest.mark.parametrize("name", CASES)
def test_a_program_holds_only_plain_values(trips, name):
    graph = trips[name][0]
    values = list(values_in(graph.program))
    others = [value for value in values if not is_plain(value)]
    assert all(isinstance(value, sympy.Basic) for value in others) if name == "resized" else others == []
    assert any(isinstance(value, CASES[name][3]) for value in values)
    assert all(isinstance(x, torch.Tensor | torch.fx.GraphModule) for x in graph.executable.constants.values())


@pytest.mark.parametrize("name", CASES)
def test_a_program_comes_back_equal(trips, name):
    graph, _, pickled, _ = trips[name]
    assert pickle.loads(pickled) == graph.program


@pytest.mark.parametrize("name", CASES)
def test_a_program_that_was_read_gives_eagers_results(trips, name):
    graph, calls, _, outcomes = trips[name]
    assert_values(outcomes, [outcome(lambda args: graph.module(*args), args) for args in calls])
    fails = [isinstance(each, type) for each in outcomes]
    assert fails == [False] * (len(calls) - 1) + [name in ("failure", "data-dependent")]


if __name__ == "__main__":
    read_and_run(Path(sys.argv[1]))
