"""What an eager op returns is checked against the trace before anything counts on it."""

import itertools

import pytest
import torch
from support import DEVICE, agrees_with_eager, assert_values, compile_recorded

from torch_backend.errors import RestrideError

_names = itertools.count()


def lying_op(real, fake=torch.empty_like):
    name = f"lying_{next(_names)}"

    @torch.library.custom_op(f"restride_test::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return real(x)

    op.register_fake(fake)
    return op, name


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("use", [lambda y: y * 2, lambda y: y[1:], lambda y: y, torch.linalg.pinv])
@pytest.mark.parametrize(
    "real",
    [
        lambda x: x[:3].clone(),
        lambda x: x.repeat(2, 1),
        lambda x: x.flatten().clone(),
        lambda x: x.sum(),
        lambda x: x.to("meta"),
    ],
)
def test_another_shape_or_device_is_an_error_that_names_the_op(real, use, dynamic):
    op, name = lying_op(real)
    compiled, _ = compile_recorded(lambda x: use(op(x)), dynamic)
    with pytest.raises(RestrideError, match=name):
        compiled(torch.randn(8, 4, device=DEVICE))


def test_another_rank_where_a_size_depends_on_data():
    op, name = lying_op(torch.sum, lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    with pytest.raises(RestrideError, match=rf"{name} is of shape \[\]"):
        compile_recorded(lambda x: op(x) * 2, fullgraph=True)[0](torch.randn(8))


def test_another_number_of_results():
    @torch.library.custom_op("restride_test::three_for_two", mutates_args=())
    def op(x: torch.Tensor) -> list[torch.Tensor]:
        return [x + 1, x + 2, x + 3]

    op.register_fake(lambda x: [torch.empty_like(x), torch.empty_like(x)])
    with pytest.raises(RestrideError, match="three_for_two"):
        compile_recorded(lambda x: sum(op(x)))[0](torch.randn(8))


def test_a_sparse_result_does_not_reach_a_kernel():
    op, name = lying_op(torch.Tensor.to_sparse)
    with pytest.raises(RuntimeError):
        compile_recorded(lambda x: op(x) * 2)[0](torch.randn(8))


@pytest.mark.parametrize(
    "real",
    [
        torch.Tensor.half,
        torch.Tensor.double,
        lambda x: x.t().contiguous().t(),
        lambda x: x[0].clone().expand(8, 4),
        lambda x: torch._neg_view(x.clone()),
    ],
)
def test_another_dtype_or_layout_is_converted_for_a_kernel_and_kept_for_the_caller(real):
    op, _ = lying_op(real)
    x = torch.randn(8, 4, device=DEVICE)
    compiled, record = compile_recorded(lambda x: (op(x) * 2, op(x + 1)))
    doubled, returned = compiled(x)
    assert record.kernels
    assert_values((doubled, returned), (real(x).float() * 2, real(x + 1)))
    assert returned.stride() == real(x + 1).stride()


def test_a_gradient_without_memory():
    """The backward of `sgn` gives a zero tensor, whose address is 0."""
    x = torch.randn((), requires_grad=True)
    compile_recorded(lambda x: x.sin() * 2)[0](x).sgn().backward()
    assert x.grad == 0


def test_a_hook_that_gives_saved_tensors_back_in_another_dtype():
    x = torch.randn(40).half().float().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda saved: saved):
        y = compile_recorded(torch.Tensor.sin)[0](x)
    assert_values(torch.autograd.grad(y.sum(), x), [x.cos()])


def test_workspaces_that_tracing_misjudges_pass_to_the_backward():
    def bag(weight, indices):
        return torch.nn.functional.embedding_bag(indices, weight, mode="sum") * 2

    agrees_with_eager(bag, torch.randn(9, 4, requires_grad=True), torch.randint(9, (3, 5)), fused=False)


def _length_is_four(x, n):
    found = x[x > 0]
    torch._check(found.shape[0] == 4)
    return found * 2


def _unused_length_is_a_size(x, n):
    torch._check(x[x > 0].shape[0] == x.shape[0] - 1)
    return x * 2


def _item_is_five(x, n):
    torch._check((k := n.item()) == 5)
    return x * k


def _item_is_a_size(x, n):
    torch._check(n.item() == x.shape[0])
    return x * 2


def _item_is_bounded(x, n):
    torch._check((k := n.item()) >= 3)
    torch._check(k <= x.shape[0])
    return x.narrow(0, 0, k) * 2


_ASSUMING = [
    _length_is_four,
    _unused_length_is_a_size,
    _item_is_five,
    _item_is_a_size,
    _item_is_bounded,
    lambda x, n: x + torch.ones((n + 0).item()),
    lambda x, n: x[x > 0] + x[1:],
    lambda x, n: x[x > 0] + x[x > -1][1:],
    lambda x, n: x.nonzero()[:, 0] + x[1:],
    lambda x, n: torch.masked_select(x, x > 0).view(2, 2) * 2,
]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", _ASSUMING)
def test_what_tracing_assumed_of_data_is_tested_on_every_call(fn, dynamic, grad):
    good = torch.tensor([0.0, 1, 2, 3, 4], requires_grad=grad), torch.tensor([5])
    bad = torch.tensor([0.0, 1, 0, 3, 0], requires_grad=grad), torch.tensor([2])
    compiled, record = compile_recorded(fn, dynamic, fullgraph=True)
    assert_values(compiled(*good), fn(*good))
    assert record.kernels
    with pytest.raises(RuntimeError):
        fn(*bad)
    with pytest.raises(RuntimeError):
        compiled(*bad)
