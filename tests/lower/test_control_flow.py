"""The bodies of `cond`, `while_loop`, `scan` and `map` are compiled."""

import pytest
import torch
import torch.nn.functional as F
from support import agrees_on_calls, agrees_with_eager, assert_values, compile_recorded, gradients
from torch._higher_order_ops.map import map as map_over
from torch._higher_order_ops.scan import scan

import torch_backend
from torch_backend.errors import FallbackError


def branch(x, flag):
    return torch.cond(flag, lambda x: F.pad(x, (1, -1)).sin() * 2, lambda x: x.flip(0).cos() + 1, (x,))


def smooth(x, steps):
    def body(i, u):
        return i + 1, (u.roll(1, 0) + u.roll(1, 1)) / 2

    return torch.while_loop(lambda i, u: i < steps, body, (torch.zeros_like(steps), x))[1]


def compare(fn, plain, calls, dynamic=False):
    """Torch runs these ops in eager by compiling them, so `plain` is the same in Python."""
    compiled, record = compile_recorded(fn, dynamic, {"strict": True}, fullgraph=True)
    for args in calls:
        got, expected = compiled(*args), plain(*args)
        assert_values(got, expected)
        if args[0].requires_grad:
            assert_values(gradients(got, args), gradients(expected, args))
    assert not record.fallbacks and all(graph.bodies and graph.kernels for graph in record.graphs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_branches_and_their_gradients(dynamic):
    calls = [(torch.randn(4 + flag * dynamic, 9, requires_grad=True), torch.tensor(flag)) for flag in (False, True)]
    compare(branch, lambda x, flag: F.pad(x, (1, -1)).sin() * 2 if flag else x.flip(0).cos() + 1, calls, dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_of_any_length(dynamic):
    agrees_on_calls(smooth, [(torch.randn(6, 9), torch.tensor(n)) for n in (0, 1, 5)], dynamic=dynamic)


def test_a_branch_inside_a_loop():
    def fn(x):
        start = torch.tensor(0, device=x.device)
        return torch.while_loop(lambda i, u: i < 4, lambda i, u: (i + 1, branch(u, i % 2 == 0)), (start, x))

    assert len(agrees_with_eager(fn, torch.randn(4, 9)).graphs[0].bodies) == 4


@pytest.mark.parametrize("grad", [False, True])
def test_scan_and_map_over_strided_rows(grad):
    def step(state, x):
        return (state * 0.5 + x).tanh(), state * x

    def plain(xs, state):
        rows = []
        for x in xs:
            state, row = step(state, x)
            rows.append(row)
        return state, torch.stack(rows)

    xs, state = torch.randn(7, 3, 5).permute(2, 1, 0).requires_grad_(grad), torch.randn(3, 7, requires_grad=grad)
    compare(lambda xs, state: scan(step, state, xs), plain, [(xs, state)])
    compare(lambda xs, y: map_over(lambda x, y: (x * y).sin(), xs, y), lambda xs, y: (xs * y).sin(), [(xs, state)])


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch refuses it")
def test_scan_over_no_steps():
    compiled, record = compile_recorded(lambda h, xs: scan(lambda h, x: (h * 0.5 + x, h - x), h, xs), fullgraph=True)
    start = torch.randn(4)
    assert_values(compiled(start, torch.randn(0, 4)), (start, torch.empty(0, 4)))
    assert not record.fallbacks


def test_what_a_body_leaves_to_eager_is_reported():
    def fn(x, flag):
        return torch.cond(flag, lambda x: x.digamma() + 1, lambda x: x * 2, (x,))

    args = torch.rand(5), torch.tensor(True)
    report = torch_backend.explain(fn, *args)
    assert len(report.kernels) == 2 and "digamma" in str(report)
    with pytest.raises(Exception, match="digamma") as raised:
        compile_recorded(fn, options={"strict": True})[0](*args)
    assert FallbackError.__name__ in str(raised.value) or isinstance(raised.value, FallbackError)


def test_a_saved_model_holds_its_bodies(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, flag):
            return branch(x, flag)

    x = torch.randn(4, 9)
    torch_backend.save(Model(), (x, torch.tensor(True)), tmp_path / "model")
    assert_values(torch_backend.load(tmp_path / "model")(x, torch.tensor(False)), x.flip(0).cos() + 1)
