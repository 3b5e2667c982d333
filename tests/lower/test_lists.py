"""`_foreach_*` ops, and the optimizers that are made of them."""

import copy

import pytest
import torch
from support import agrees_with_eager, compile_recorded
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torch_backend._lower.table import RULES

OPTIMIZERS = {
    "sgd": lambda parameters, foreach: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, foreach=foreach),
    "adam": lambda parameters, foreach: torch.optim.Adam(parameters, torch.tensor(0.1), amsgrad=True, foreach=False),
    "adamw": lambda parameters, foreach: torch.optim.AdamW(parameters, 0.1, foreach=foreach),
}


def members():
    fine = torch.rand(33, dtype=torch.float64)
    return [torch.rand(5, 7).t(), torch.rand(19).bfloat16(), fine, torch.rand(()).half(), torch.rand(0, 3)]


def test_every_list_op_with_a_rule():
    names = [op.__name__ for op in RULES if getattr(op, "__name__", "").startswith("_foreach_")]
    with_operands = {
        **dict.fromkeys(
            ["add", "sub", "mul", "div", "clamp_min", "clamp_max", "maximum", "minimum", "pow"],
            lambda y: [(y,), (2,), ([0.5, 3],)],
        ),
        **dict.fromkeys(["addcmul", "addcdiv"], lambda y: [(y, y), (y, y, 2), (y, y, [0.5, 3])]),
        "lerp": lambda y: [(y, y), (y, 0.7)],
        "norm": lambda y: [(), (1,)],
    }
    calls = [
        (getattr(torch, name), with_operands.get(name[9:], lambda y: [()])) for name in names if hasattr(torch, name)
    ]

    def fn(x, y):
        torch._foreach_copy_(copies := [torch.empty_like(each) for each in x], y)
        torch._foreach_zero_(copies[:1])
        return copies, torch._foreach_pow(2.0, x), [op(x, *rest) for op, operands in calls for rest in operands(y)]

    assert len(calls) > 40
    agrees_with_eager(fn, *([torch.rand(3, 5).t(), torch.rand(5, 3)] for _ in "xy"))


def test_each_member_keeps_its_own_type_and_layout():
    def fn(params, grads, averages, counts):
        torch._foreach_lerp_(averages, grads, 0.75)
        stepped = torch._foreach_sub(params, averages, alpha=4)
        torch._foreach_addcmul_(params, grads, averages, [0.5, -2.0, 1.0, 4.0, -1.0])
        torch._foreach_add_(counts, 1)
        return stepped, torch._foreach_mul(counts, 0.5)

    agrees_with_eager(
        fn, members(), members(), members(), [torch.tensor([255, 3], dtype=torch.uint8), torch.tensor(2**53)]
    )


@pytest.mark.parametrize(
    "name, foreach", [("sgd", True), ("sgd", False), ("adam", False), ("adamw", True), ("adamw", False)]
)
def test_a_step_is_one_pass_over_each_parameter_in_one_native_call(name, foreach):
    ours = nn.Sequential(nn.Linear(9, 20), nn.Linear(20, 20))
    theirs = copy.deepcopy(ours)
    optimizers = [OPTIMIZERS[name](model.parameters(), foreach) for model in (ours, theirs)]
    step, record = compile_recorded(optimizers[0].step, options={"strict": True})
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    graph = record.graphs[-1]
    assert sum(bool(launch.kernel.outer) for launch in graph.launches) == 4
    assert graph.script.text.count("if status :=") == 1


def test_clipping_and_averaging():
    def fn(grads, weights, averages):
        total = nn.utils.get_total_norm(grads, foreach=True)
        torch._foreach_mul_(grads, (0.5 / (total + 1e-6)).clamp(max=1))
        get_ema_multi_avg_fn(0.9)(averages, weights, None)
        return total

    agrees_with_eager(fn, *([torch.randn(9, 30), torch.randn(30)] for _ in range(3)))


@pytest.mark.parametrize(
    "old, new",
    [
        (torch.float32, torch.int32),
        (torch.int64, torch.uint8),
        (torch.int8, torch.float64),
        (torch.int16, torch.int32),
        (torch.float32, torch.int8),
    ],
)
def test_bytes_as_another_type(old, new):
    def fn(x):
        return torch.ops.aten.view_copy.dtype(x, new), x.flip(0).view(new).flip(1)

    agrees_with_eager(fn, torch.randint(256, (5, 48), dtype=torch.uint8).view(old), tolerance=0)
