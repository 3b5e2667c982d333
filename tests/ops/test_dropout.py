import pytest
import torch
import torch.nn.functional as F
from support import agrees_with_eager
from torch.utils.checkpoint import checkpoint

import torch_backend
from torch_backend._ops.random import random_mask, random_seed, threefry


def compiled(fn, **options):
    torch._dynamo.reset()
    return torch.compile(fn, backend="restride", fullgraph=True, options={"strict": True}, **options)


def saved_by(fn, *args):
    """The result, and the tensors kept for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return fn(*args), saved


@pytest.mark.parametrize(
    "words",  # Counter, key and result, from Random123's kat_vectors.
    [
        (0, 0, 0, 0, 0x9D1C5EC6, 0x8BD50731),
        (*[0xFFFFFFFF] * 4, 0xFD36D048, 0x2D17272C),
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xBA3E4725, 0xF27D669E),
    ],
)
def test_the_generator_is_threefry(words):
    words = torch.tensor(words).int()
    assert torch.equal(torch.stack(threefry(words[2:4], words[:2])), words[4:])


def test_the_fused_mask_is_the_eager_one():
    def masks(seed, x):
        return [random_mask(seed, x.shape, probability) for probability in (0.0, 0.3, 1.0)]

    args = random_seed(torch.device("cpu")), torch.empty(7, 45)
    assert not agrees_with_eager(masks, *args).fallbacks
    none, some, every = compiled(masks, dynamic=True)(*args)
    assert not none.any() and every.all() and torch.equal(some, masks(*args)[1])
    assert set(torch.library.opcheck(random_mask, (args[0], [3, 4], 0.5)).values()) == {"SUCCESS"}


def test_dropout_fuses_with_its_neighbours():
    report = torch_backend.explain(lambda x: F.pad(F.dropout(x.relu(), 0.1), (1, 1)) + 1, torch.randn(8, 40))
    assert len(report.kernels) == 1


def test_masks_follow_the_seed_and_are_independent():
    fn = compiled(lambda x: torch.stack([F.dropout(x, 0.25), F.dropout(x, 0.25)]))
    x = torch.ones(300, 400, requires_grad=True)
    torch.manual_seed(1)
    first, second = fn(x), fn(x)
    torch.manual_seed(1)
    assert torch.equal(fn(x), first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    kept = first[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.006)
    for other in (first[1] != 0, second[0] != 0, kept.roll(1, 0), kept.roll(1, 1)):
        assert (kept & other).float().mean().item() == pytest.approx(0.75**2, abs=0.008)


@pytest.mark.parametrize("checkpointed, dynamic", [(False, False), (False, True), (True, False)])
def test_the_backward_draws_the_same_mask_without_saving_it(checkpointed, dynamic):
    def layer(x):
        return F.dropout(F.dropout(x * 3, 0.5), 0.2, inplace=True)

    x = (torch.rand(30, 50) + 1).requires_grad_()
    fn = compiled((lambda x: checkpoint(layer, x, use_reentrant=False)) if checkpointed else layer, dynamic=dynamic)
    y, saved = saved_by(fn, x)
    torch.rand(5)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert 0.3 < (y != 0).float().mean() < 0.5
    assert [tensor.shape for tensor in saved if tensor is not x] == [(2,), (2,)]


def test_limits_layouts_and_channels():
    def fn(x):
        return F.dropout(x, 0.0), F.dropout(x, 1.0), F.dropout(x, 0.5, False), F.dropout(x, 0.5), F.dropout2d(x, 0.5)

    x = (torch.rand(4, 16, 3, 5) + 1).half().contiguous(memory_format=torch.channels_last)
    got, expected = compiled(fn)(x), fn(x)
    torch.testing.assert_close(got[:3], expected[:3])
    assert [(y.dtype, y.stride()) for y in got] == [(y.dtype, y.stride()) for y in expected]
    assert set((got[4] / x).mean((2, 3)).unique().tolist()) == {0, 2}


def test_cheap_values_are_computed_again_rather_than_saved():
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    _, saved = saved_by(compiled(lambda x: F.pad(x * 2, (3, 3, 3, 3), "reflect").transpose(2, 3).sin().cos()), x)
    assert [tensor.shape for tensor in saved] == [x.shape]  # Not `x` itself, which the caller may change.
