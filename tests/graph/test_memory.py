import torch
from support import agrees_with_eager, compile_recorded
from torch import randn


def chain(x, w):
    for _ in range(6):
        x = torch.tanh(x @ w)
    return x


def test_a_dead_intermediate_is_reused():
    (graph,) = agrees_with_eager(chain, randn(8, 16), randn(16, 16)).graphs
    assert graph.program.steps[1].arena.type.shape == (2 * 8 * 16 * 4,)


def test_a_later_call_leaves_earlier_results_alone():
    compiled, _ = compile_recorded(chain)
    w, inputs = randn(16, 16), [randn(8, 16) for _ in range(3)]
    torch.testing.assert_close([compiled(x, w) for x in inputs], [chain(x, w) for x in inputs])


def test_memory_that_an_eager_view_shares_is_not_reused():
    def fn(x, w):
        window = (x * 2).as_strided((4, 4), (3, 1))
        return window, (x + 1) @ w, (x + 2) @ w

    agrees_with_eager(fn, randn(8, 16), randn(16, 16))
