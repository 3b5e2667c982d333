"""In-place list ops whose members share memory go member by member, as on the CPU in eager."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, agrees_with_eager
from torch._dynamo import polyfills

from torch_backend.errors import RestrideError

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="on CUDA, eager's updates race")
aten = torch.ops.aten

UPDATES = {
    "twice": lambda a, b, c: torch._foreach_add_([a, b, a], [c, c, c], alpha=-0.1),
    "unary": lambda a, b, c: torch._foreach_sin_((a, a)),
    "read after written": lambda a, b, c: torch._foreach_mul_([a, b], other=[c, a]),
    "swap": lambda a, b, c: torch._foreach_copy_([a, b], [b, a]),
    "views": lambda a, b, c: aten._foreach_mul_([a[:3], a[1:]], [2.0, 3.0]),
    "overload": lambda a, b, c: aten._foreach_addcmul_.ScalarList([a, a], [b, a], [c, c], [2.0, 3.0]),
    "one factor": lambda a, b, c: torch._foreach_mul_([a[:2], b], a[4]) and torch._foreach_mul_([c[0], b], c[0]),
    "through dropout": lambda a, b, c: torch._foreach_add_([a, F.dropout(a, training=False)], 1),
    "small lerp": lambda a, b, c: torch._foreach_lerp_([a, a], [b, c], 0.2),
    "large lerp": lambda a, b, c: torch._foreach_lerp_([a, b, a], [b, a, c], 0.7),
    "tensor lerp": lambda a, b, c: torch._foreach_lerp_([a, a], [b, c], c[0]),
    "lerps in a loop": lambda a, b, c: [torch._foreach_lerp_([a, a], [b, c], w) for w in (0.1, 0.9)],
    "lerp by another name": lambda a, b, c, move=torch._foreach_lerp_: move([a, a], [b, c], 0.5),
    "lerp and a read on one line": lambda a, b, c: (torch._foreach_lerp_([a, a], [b, c], 0.5), a * 1)[1],
    "lerp with no source": eval("lambda a, b, c: torch._foreach_lerp_([a, a], [b, c], 0.5)"),
    "lerp of its own weight": lambda a, b, c: torch._foreach_lerp_([a, a], [b, c], a[0]),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_each_member_sees_the_writes_before_it(update):
    assert agrees_with_eager(update, torch.randn(5), torch.randn(5), torch.randn(5)).kernels


def test_differences_that_the_program_takes_first_stay_first():
    def fn(a, b):
        differences = torch._foreach_sub([b, b], [a, a])
        torch._foreach_addcmul_([a, a], [torch.full_like(d, 0.2) for d in differences], differences)

    agrees_with_eager(fn, torch.randn(5), torch.randn(5))


def test_a_formula_on_one_line_is_not_taken_for_a_lerp():
    def fn(a, b):
        torch._foreach_add_([a, a], torch._foreach_mul(torch._foreach_sub([b, b], [a, a]), 0.2))  # Not _foreach_lerp_.

    usual = polyfills.foreach_lerp_inplace
    agrees_with_eager(fn, torch.randn(5), torch.randn(5))
    assert polyfills.foreach_lerp_inplace is usual


def test_a_tied_lerp_between_graph_breaks():
    def fn(a, b):
        scale = a.tolist()[0]
        torch._foreach_lerp_([a, a], [b, b], b[0])
        return a * scale + a.tolist()[1]

    ours, b = torch.randn(5), torch.randn(5)
    expected = fn(ours.clone(), b)
    torch.testing.assert_close(torch.compile(fn, backend="restride")(ours, b), expected)


def test_a_tied_lerp_is_refused_where_dynamo_cannot_trace_again():
    def fn(a, b):
        torch._foreach_lerp_([a, a], [b, b], b[0])

    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(RestrideError, match="one by one"):
        torch.compile(fn, backend="restride", fullgraph=True).aot_compile(((torch.randn(5), torch.randn(5)), {}))


@pytest.mark.filterwarnings("ignore:restride.*shares memory")
def test_a_moving_average_of_tied_weights():
    """A state dict has two tensors for a tied weight, and the decay changes from call to call."""

    def fn(averages, weights, decay):
        torch._foreach_lerp_(averages, weights, 1 - decay)

    tied, weights = torch.randn(5), [torch.randn(5), torch.randn(5)]
    compiled = torch.compile(fn, backend="restride")
    ours, eagers = tied.clone(), tied.clone()
    for decay in (0.9, 0.8, 0.3):
        compiled([ours.detach(), ours.detach()], weights, decay)
        fn([eagers, eagers], weights, decay)
        torch.testing.assert_close(ours, eagers)


def test_a_fused_optimizer_steps_a_repeated_parameter_twice():
    def fn(*tensors):
        weights, grads, means, squares, peaks, steps = ([x, x] for x in tensors)
        settings = {"lr": 0.5, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        torch._fused_adam_(weights, grads, means, squares, peaks, steps, **settings, amsgrad=True, maximize=False)

    agrees_with_eager(fn, *(torch.rand(5) for _ in range(5)), torch.ones(()), fused=False)
