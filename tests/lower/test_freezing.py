"""Frozen weights: what is kept, and every way in which it must be renewed."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from support import DEVICE, compile_recorded
from test_library import calls, network
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from torch_backend._ir.graph import FusedGraph
from torch_backend._lower.library.freezing import _can_be_watched
from torch_backend._runtime import host
from torch_backend._runtime import once as freezing_once
from torch_backend._runtime.once import Frozen, Once, Preparation

pytestmark = pytest.mark.skipif(DEVICE != "cpu" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@torch.no_grad()
def test_without_freezing_a_changed_weight_is_always_seen():
    model, x = network(), randn(4, 3, 20, 20)
    compiled, _ = compile_recorded(model)
    compiled(x)
    for weight in model.parameters():
        weight.data.mul_(1.5)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.fixture(params=["always_generate", "never_generate"])
def by_library(request):
    request.getfixturevalue(request.param)
    return request.param == "never_generate"


@torch.no_grad()
def test_frozen_instances_share_a_compile_but_not_their_weights(by_library):
    first, second, x = network(), network(), randn(4, 3, 20, 20)
    compiled, record = compile_recorded(lambda model, x: model(x), options={"freezing": True, "strict": True})
    for model in (first, second, first):
        torch.testing.assert_close(compiled(model, x), model(x), rtol=1e-4, atol=1e-4)
    assert len(record.graphs) == 1
    assert sum(isinstance(call.target, FusedGraph) for call in calls(record)) == (0 if by_library else 2)
    first.load_state_dict(second.state_dict())
    torch.testing.assert_close(compiled(first, x), second(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_freezing_precomputes_constants_but_not_state():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(8))
            self.register_buffer("seen", torch.zeros(8))

        def forward(self, x):
            self.seen.add_(1)
            return x * self.weight.exp().flip(0) + self.seen.sqrt(), self.weight * 2

    model, x = Counting(), randn(3, 8)
    twin = copy.deepcopy(model)
    compiled, record = compile_recorded(model, options={"freezing": True, "strict": True})
    for _ in range(3):
        got = compiled(x)
        torch.testing.assert_close(got, twin(x))
        got[1].zero_()
    assert not any("v_exp" in code.source.text for code in record.kernels)


def test_what_is_packed_dies_with_its_weight():
    (once, _), weight = counting(), randn(4)
    result = weakref.ref(once(weight))
    assert once(weight) is result()
    del weight
    gc.collect()
    assert result() is None


def frozen(model, x):
    """A function that evaluates `model` with freezing, holds it to eager, and returns the result."""
    # By name, since Dynamo keeps weak references to the inputs of a backend that is not registered.
    compiled = torch.compile(model, backend="restride", options={"freezing": True, "strict": True})

    @torch.no_grad()
    def evaluate():
        model.eval()
        with mock.patch.object(freezing_once, "_Entry", wraps=freezing_once._Entry) as entry:
            got = compiled(x)
            renewed = entry.call_count
            assert torch.equal(compiled(x), got)
        assert 0 < renewed == entry.call_count, "the first call must renew a result, and the second none"
        torch.testing.assert_close(got, model(x), rtol=1e-4, atol=1e-4)
        return got

    return evaluate


def counting():
    """A function that keeps the double of its weight as a graph does, and a list that grows whenever it computes."""
    host.runtime()
    computed = []
    frozen = Frozen([Preparation(lambda weight: computed.append(None) or weight * 2, object(), 1)])

    def once(weight):
        if weight.is_cpu:
            frozen(weight), frozen(weight)  # The second takes a snapshot, which the next change must get past.
        return frozen(weight)[0]

    return once, computed


def train(model, x):
    model(x).square().mean().backward()
    torch.optim.Adam(model.parameters(), lr=0.01, fused=True).step()


def average_through_data(model, x):
    for mine, other in zip(model.parameters(), network().parameters()):
        mine.data.lerp_(other.data, 0.1)


def assign_to_data(model, x):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(network().parameters()), model.parameters())


def write_through_numpy(model, x):
    model[0].weight.detach().numpy()[3, 1, 2, 0] += 5


def move_and_change(model, x):
    model.share_memory()
    model[0].weight.data.neg_()


def load(model, x):
    model.load_state_dict(network().state_dict())


def convert(model, x):
    model.half().float()


def swap(model, x):
    torch.utils.swap_tensors(model[0].weight, network()[0].weight)


@pytest.mark.parametrize("change", [train, average_through_data, assign_to_data, write_through_numpy, move_and_change])
def test_a_change_that_bumps_no_version_is_seen(change, always_generate):
    model, x = network(), randn(4, 3, 20, 20)
    evaluate = frozen(model, x)
    after = evaluate()
    for _ in range(2):
        change(model, x)
        before, after = after, evaluate()
        assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "invalidate_compile_context_weakrefs"), reason="Dynamo itself prevents swaps"
)
@pytest.mark.parametrize("change", [load, convert, swap])
def test_parameters_can_be_swapped(change, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, x = network(), randn(4, 3, 20, 20)
    evaluate = frozen(model, x)
    before = evaluate()
    change(model, x)
    assert not torch.equal(evaluate(), before)


def with_one_gradient(weight):
    """One element of a large weight, which the sample of its contents misses."""
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, 1] = 1
    return weight


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_step_renews_its_own_parameters_and_no_others(optimizer, fused, compiled):
    (once, computed), weight = counting(), with_one_gradient(nn.Parameter(randn(300, 200)))
    teacher = nn.Parameter(randn(300, 200))
    step = optimizer([weight], lr=0.1, fused=fused).step
    step = torch.compile(step, backend="aot_eager") if compiled else step
    for _ in range(3):
        once(teacher)
        assert torch.equal(once(weight), weight * 2)
        step()
    assert len(computed) == 4


def test_a_step_renews_the_tensors_inside_a_subclass():
    once, computed = counting()
    weight = nn.Parameter(TwoTensor(randn(3), randn(3)))
    without_storage = nn.Parameter(randn(3).to_sparse()), nn.UninitializedParameter()
    once(weight.a)
    torch.optim.SGD([*without_storage, weight]).step()
    once(weight.a)
    assert len(computed) == 2


def test_watching_optimizers_breaks_no_graph():
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad)

    (once, _), weight = counting(), with_one_gradient(nn.Parameter(torch.zeros(300, 200)))
    optimizer = Descent([weight], {})
    once(weight)
    torch.compile(lambda: optimizer.step(), backend="aot_eager", fullgraph=True)()
    assert once(weight)[0, 1] == -2


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("part", [slice(None), slice(256, None), (slice(None), slice(1, None, 2))], ids=str)
def test_a_broad_change_to_a_large_weight_is_seen(part, dtype):
    (once, _), weight = counting(), torch.ones(512, 512, dtype=dtype)
    once(weight)
    weight.data[part] = 0
    assert torch.equal(once(weight), weight * 2)


def test_any_change_to_a_long_vector_is_seen():
    (once, _), weight = counting(), torch.zeros(100_000)
    once(weight)
    weight.data[1] = 1
    assert once(weight)[1] == 2


@torch.inference_mode()
@pytest.mark.parametrize("device, computations", [("cpu", 2), ("meta", 3)])
def test_any_change_to_an_inference_tensor_is_seen(device, computations):
    (once, computed), weight = counting(), torch.zeros(300, 200, device=device)
    once(weight), once(weight)
    weight[0, 1] = 1
    once(weight)
    assert len(computed) == computations


def test_unchanged_weights_are_checked_at_once_and_one_change_renews_one_result():
    host.runtime()
    weights = [randn(100, 100 if n % 2 else 3) for n in range(200)]
    frozen = Frozen([Preparation(torch.neg, object(), 1) for _ in weights])
    before = frozen(*weights) and frozen(*weights)
    with mock.patch.object(Once, "entry", side_effect=AssertionError):
        assert frozen(*weights) is frozen(*weights)
    for changed in (0, 77, 199):
        weights[changed].data.add_(1)
        after = frozen(*weights) and frozen(*weights)
        assert [n for n in range(200) if after[n] is not before[n]] == [changed]
        before = after


def test_a_weight_can_be_swapped():
    (once, _), weight = counting(), torch.zeros(300, 200)
    once(weight)
    torch.utils.swap_tensors(weight, torch.ones(300, 200))
    assert torch.equal(once(weight), torch.full((300, 200), 2.0))


def test_the_manuals_way_to_force_a_refresh():
    (once, _), model = counting(), nn.Linear(300, 200)
    once(model.weight)
    model.weight.data[0, 1] = 1
    torch.autograd.graph.increment_version([*model.parameters(), *model.buffers()])
    assert once(model.weight)[0, 1] == 2


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (300, 200)])
def test_weights_that_stay_the_same_are_computed_once(shape):
    once, computed = counting()
    first, second = torch.full((2, *shape), torch.nan)
    for weight in (first, second) * 3:
        once(weight)
    assert len(computed) == 2


def test_models_that_share_memory_do_not_undo_each_others_result():
    (once, computed), weight = counting(), randn(300, 200)
    for each in (weight, weight.data) * 3:
        once(each)
    assert len(computed) == 2


@pytest.mark.parametrize("compute", [lambda w: (w, None), lambda w: [w[1:]]])
def test_a_result_does_not_keep_its_weight_alive(compute):
    once, weight = Once(compute, object()), randn(4)
    result = weakref.ref(once(weight)[0])
    del weight
    gc.collect()
    assert result() is None


def test_vectors_are_frozen_only_where_their_contents_can_be_compared():
    def watched(shape, device):
        node = torch.fx.Graph().placeholder("weight")
        with FakeTensorMode():
            node.meta["val"] = torch.empty(shape, device=device)
        return _can_be_watched(node)

    assert [watched(8, "cpu"), watched(8, "cuda"), watched((8, 8), "cuda")] == [True, False, True]


@torch.no_grad()
def test_graphs_share_one_packed_copy(always_generate):
    first, second = nn.Linear(256, 256), nn.Linear(256, 256)
    compiled, record = compile_recorded(lambda x, n: second(first(x) if n else x), False, {"freezing": True})
    with mock.patch.object(freezing_once, "_Entry", wraps=freezing_once._Entry) as packed:
        for rows, n in ((40, 1), (41, 1), (48, 0)):
            x = randn(rows, 256)
            torch.testing.assert_close(compiled(x, n), second(first(x) if n else x), rtol=1e-4, atol=1e-4)
    assert (len(record.graphs), packed.call_count) == (3, 2)


def test_another_view_of_a_weight_gets_its_own_result():
    weight, onces = randn(4, 4), [Once(lambda w: w * 2, "double") for _ in range(2)]
    for once, view in [*zip(onces, (weight, weight.t()), strict=True)] * 2:
        assert torch.equal(once(view), view * 2)
