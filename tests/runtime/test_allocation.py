import pytest
import torch
from support import compile_recorded


@pytest.fixture
def doubled():
    compiled, record = compile_recorded(lambda x: x * 2)
    compiled(torch.zeros(600, 600))
    assert "recycled(" in record.graphs[0].script.text
    return lambda value: compiled(torch.full((600, 600), value))


def test_a_dropped_output_is_used_again(doubled):
    first = doubled(1.0).data_ptr()
    blockers = [torch.empty(600, 600) for _ in range(4)]  # Which malloc would give the block to.
    assert doubled(2.0).data_ptr() == first
    assert first not in [blocker.data_ptr() for blocker in blockers]


@pytest.mark.parametrize(
    "hold, read",
    [
        (lambda y: y, lambda y: y),
        (lambda y: y[3:5], lambda y: y),
        (lambda y: y.detach(), lambda y: y),
        (lambda y: y.numpy(), torch.from_numpy),
        (lambda y: y.__dlpack__(), torch.from_dlpack),
        (lambda y: y.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
    ],
)
def test_an_output_that_is_held_in_any_way_is_left_alone(doubled, hold, read):
    held = hold(doubled(1.0))
    for _ in range(6):
        doubled(5.0)
    assert read(held).eq(2).all()


def test_memory_that_was_shared_or_shrunk_is_not_used_again(doubled):
    doubled(1.0).share_memory_()
    assert not doubled(1.0).is_shared()
    doubled(1.0).untyped_storage().resize_(0)
    assert doubled(3.0).eq(6).all()


def test_inference_mode_does_not_carry_over(doubled):
    with torch.inference_mode():
        assert doubled(1.0).is_inference()
    assert not doubled(1.0).is_inference()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: torch.ops.inductor.resize_storage_bytes_(y, 0),
        lambda y: torch.ops.inductor.resize_storage_bytes_(y, 64),
        lambda y: y.numpy(),
        lambda y: y.resize_(900, 900),
        lambda y: setattr(y.untyped_storage(), "owner", "someone"),
    ],
)
def test_an_output_is_like_a_new_tensor_whatever_became_of_earlier_ones(doubled, spoil):
    for _ in range(6):
        spoil(doubled(1.0))
    y = doubled(3.0)
    assert y.eq(6).all() and y.untyped_storage().nbytes() == y.nbytes and not vars(y.untyped_storage())
    assert y.resize_(700, 700).shape == (700, 700)


def test_a_copy_on_write_keeps_its_values(doubled):
    twin = torch._lazy_clone(doubled(1.0))
    for _ in range(6):
        doubled(5.0)
    assert twin.eq(2).all()
