import pytest
import torch

from torch_backend.ops import broadcast_shapes


def tensors(*shapes):
    return [torch.tensor(shape, dtype=torch.int64) for shape in shapes]


@pytest.fixture
def fused():
    torch._dynamo.reset()
    return torch.compile(broadcast_shapes, backend="restride", fullgraph=True, dynamic=True, options={"strict": True})


@pytest.mark.parametrize("shapes", [[(), ()], [(), (2, 3)], [(1,), (0,)], [(4, 1)], [(2, 1, 1), (3,), (0, 1)]], ids=str)
def test_agrees_with_torch(fused, shapes):
    for fn in (broadcast_shapes, fused):
        assert fn(*tensors(*shapes)).tolist() == list(torch.broadcast_shapes(*shapes))


def test_one_compile_serves_all_ranks(fused):
    fused(*tensors((5, 1, 7), (6, 1)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shapes in [[(1, 4), (9, 8, 0, 1)], [(2, 1), (1, 3)], [(1,) * 40, tuple(range(19))]]:
            assert fused(*tensors(*shapes)).tolist() == list(torch.broadcast_shapes(*shapes))


def test_errors_name_the_axis_and_the_extents(fused):
    for fn in (broadcast_shapes, fused):
        with pytest.raises(RuntimeError, match="axis 1 has extents 3 and 4"):
            fn(*tensors((2, 3, 5), (4, 5)))
        with pytest.raises(RuntimeError, match="axis 2 has extents 0 and 5"):
            fn(*tensors((2, 3, 0), (1, 5)))
        with pytest.raises(RuntimeError, match="axis 1 has the negative extent -1"):
            fn(*tensors((2, 1, 5), (-1, 5)))


@pytest.mark.parametrize("shapes", [[], [(2, 3)], [torch.ones(2)], [torch.tensor(2)]], ids=str)
def test_what_is_not_a_shape_is_refused(shapes):
    with pytest.raises(TypeError, match="shape"):
        broadcast_shapes(*shapes)


def test_opcheck():
    results = torch.library.opcheck(torch.ops.restride.broadcast_shapes, (tensors((5, 1, 7), (6, 1)),))
    assert set(results.values()) == {"SUCCESS"}
