"""State, views and overlapping memory are as in eager, with kernels or without."""

import collections
import copy
import warnings

import pytest
import torch
from shipping import MARKS, kernels_of, module, plays_alike, shipped, without_kernels
from support import assert_values
from torch import nn, randn, zeros
from torch.export import Dim

import torch_backend
from torch_backend.errors import RestrideError

pytestmark = MARKS


@pytest.fixture(params=["compiled", "eager"])
def check(request, tmp_path, monkeypatch):
    """Saves a model, and plays the same calls on it and on the loaded one."""

    def run(model, args, play, shapes=None):
        is_compiled = request.param == "compiled"
        torch_backend.save(model, args, tmp_path / "model", shapes, targets=None if is_compiled else [])
        with monkeypatch.context() as patches:
            if not is_compiled:
                without_kernels(patches, tmp_path)
            plays_alike(play, torch_backend.load(tmp_path / "model"), model)

    return run


def thrice(fn):
    return [fn(randn(4)) for _ in range(3)]


@pytest.mark.parametrize("part", [lambda h: h, lambda h: h.t(), lambda h: h[:1].expand(16, 16)])
def test_state_is_fed_back(check, part):
    def forward(self, h):
        self.state.mul_(0.5)
        return self.state.copy_((h @ self.weight).tanh() + h.flip(-1))

    model = module(forward, state=zeros(16, 16), weight=randn(16, 16) / 4)
    check(model, randn(16, 16), lambda fn: fn(part(fn(part(fn(randn(16, 16)))))))


def test_a_returned_weight_is_changed_by_the_caller(check):
    def play(fn):
        fn(x := randn(16, 32))[1].mul_(3)
        return fn(x), fn(x[:1]), fn(x[:1])[1].add_(1), fn(x)

    def forward(self, x):
        return x @ (self.w * 2), self.w[3:] if x.shape[0] == 1 else self.w.t()

    check(module(forward, w=randn(32, 32)), randn(16, 32), play, ({0: Dim("n", min=1)},))


def test_a_result_computed_from_weights_alone_is_new_in_each_call(check):
    def play(fn):
        for each in fn(randn(4)):
            each.add_(1)
        return fn(randn(4))

    model = module(lambda self, x: (self.w * 2, (self.w + 1)[1:], torch.tensor([1.0, 2.0]), zeros(3)), w=randn(4))
    check(model, randn(4), play)


def test_a_returned_weight_is_given_to_be_changed(check):
    model = module(lambda self, x: (x.add_(1) * self.w, self.w), w=randn(4))
    check(model, randn(4), lambda fn: fn(fn(randn(4))[1]))


def queue(self, x):
    earlier, self.a = self.a, torch.cat([self.a, x[:1]])[-4:]
    return earlier, self.a


def swap(self, x):
    self.a, self.b = self.b, self.a + x
    return self.a * 1


def changed_and_replaced(self, x):
    self.a = self.a.float().mul_(0.5) + x
    return self.a


def remembers_its_input(self, x):
    change, self.a = x - self.a, x
    return change


def both_hold_one_tensor(self, x):
    self.a.add_(1)
    y = self.a + self.b
    self.a = self.b = y * x
    return y


def adds_in_place(self, x):
    self.a += x
    return self.a[1:]


@pytest.mark.parametrize(
    "forward", [queue, swap, changed_and_replaced, remembers_its_input, both_hold_one_tensor, adds_in_place]
)
def test_buffers_are_assigned(check, forward):
    check(module(forward, unused=zeros(1), a=randn(4), b=randn(4)), randn(4), thrice)


def test_an_assigned_result_is_the_state(check):
    def play(fn):
        fn(randn(4))[1].add_(5)
        with torch.inference_mode():
            fn(randn(4))
        return fn(randn(4))

    check(module(queue, a=randn(4)), randn(4), play)


def test_state_of_inner_modules_attributes_lists_and_closures_is_assigned(check):
    inner, total = module(queue, a=randn(4)), zeros(4)

    def forward(self, x):
        nonlocal total
        self.plain, self.items[0], total = self.plain + x, self.items[0] * x, total - x
        return self.inner(x), self.plain + self.items[0] + total

    model = module(forward, inner=inner, items=[randn(4)])
    model.plain = randn(4)
    check(model, randn(4), thrice)


def test_an_lstm_keeps_its_state_in_a_tuple(check):
    def forward(self, x):
        y, self.state = self.rnn(x[None], self.state)
        return y

    check(module(forward, rnn=nn.LSTM(4, 4), state=(zeros(1, 4), zeros(1, 4))), randn(4), thrice)


def test_state_is_kept_in_the_callers_dicts_and_lists(check):
    def step(x, state):
        state["h"], state["c"], state["last"] = state["h"] + x, state["c"] * x, state.pop("once")
        state["past"].append(state["past"].pop(0) * 2)
        return state["h"] * 2

    def play(fn):
        state = {"past": (past := [randn(4), randn(4)]), "c": randn(4), "once": randn(4), "h": randn(4)}
        y = fn(randn(4), state=state)
        assert [*state] == ["past", "c", "h", "last"] and state["past"] is past
        return y, state

    check(step, (randn(4), {"h": randn(4), "c": randn(4), "past": [randn(4), randn(4)], "once": randn(4)}), play)


def test_a_function_keeps_the_state_of_a_model_that_it_calls(check):
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.5), module(swap, a=randn(3, 4), b=randn(3, 4)))

    def play(fn):
        return [fn(randn(3, 4)) for _ in range(3)]

    check(lambda x: (model(x), model[0].running_mean + model[0].num_batches_tracked), randn(3, 4), play)


def test_state_written_at_one_size_is_read_at_another(check):
    def forward(self, x):
        if x.shape[0] == 1:
            return x @ (self.w + 1)
        self.w = self.w * x.mean()
        return x * 1

    model = module(forward, w=randn(32, 32))
    check(model, randn(3, 32), lambda fn: [fn(randn(n, 32)) for n in (1, 2, 1)], ({0: Dim("n", min=1)},))


def test_saving_leaves_the_model_and_the_example_as_they_were(tmp_path):
    outside = zeros(2)

    def forward(self, x, more):
        self.log.append(x)
        self.last, self.calls, more["new"] = x, self.calls + 1, x
        self.buffer.add_(1)
        self.count += 1
        return x.mul_(2) * self.count * outside.add_(1) * self.items[0].add_(1) + torch.rand(2) * 0

    model = module(forward, buffer=zeros(2), items=[zeros(())], log=[], calls=0)
    model.count = zeros(())
    x, more, before, random = torch.ones(2), {}, dict(vars(model)), torch.get_rng_state()
    loaded = shipped(tmp_path, model, (x, more))
    assert vars(model).keys() == before.keys() and all(vars(model)[name] is before[name] for name in before)
    for tensor in (outside, model.buffer, model.count, model.items[0]):
        assert not tensor.any() and tensor._version == 0
    assert x.tolist() == [1, 1] and not more and not model.log and not model._forward_hooks
    assert torch.equal(torch.get_rng_state(), random)
    assert [loaded(torch.ones(2), {})[0].item() for _ in range(2)] == [2, 16]


def counts(self, x):
    self.state = (self.state or 0) + 1
    return x * self.state


def warms_up(self, x):
    self.state = 1 if self.state is None else self.state + 1
    return x * 2 if self.state > 1000 else x


def starts_from_none(self, x):
    change, self.state = x if self.state is None else x - self.state, x
    return change


def grows(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum()


def replaces_one_of_two_names(self, x):
    self.a = self.a + self.b * x
    return self.a * 1


@pytest.mark.parametrize("forward", [counts, warms_up, starts_from_none, grows, replaces_one_of_two_names])
def test_state_that_a_file_cannot_hold_is_refused(tmp_path, forward):
    model = module(forward, state=None, a=(tied := randn(4)), b=tied)
    with pytest.raises(RestrideError, match=r"results depend on self\.(state|a), which it changes"):
        shipped(tmp_path, model, randn(4))
    assert model.state is None and model.a is tied


class Slotted:
    __slots__ = ("count",)


def counts_in_slots(self, x):
    self.slotted.count += 1
    return x * self.slotted.count


def counts_in_its_class(self, x):
    type(self).count += 1
    return x * self.count


def counts_in_an_array(self, x):
    self.array[1] += 1
    return x * self.array[1].item()


def remembers_in_a_set(self, x):
    is_new = x.dim() not in self.seen
    self.seen.add(x.dim())
    return x * 2 if is_new else x


@pytest.mark.parametrize("forward", [counts_in_slots, counts_in_its_class, counts_in_an_array, remembers_in_a_set])
def test_such_state_is_found_in_other_containers(tmp_path, forward):
    model = module(forward, slotted=Slotted(), array=torch.zeros(2).numpy(), seen=set())
    model.slotted.count = type(model).count = 0
    with pytest.raises(RestrideError, match=r"results depend on \w+\.(slotted|count|array|seen)"):
        shipped(tmp_path, model, randn(4))
    assert not (model.slotted.count or model.count or model.array.any() or model.seen)


def test_a_size_at_which_such_state_matters_is_refused(tmp_path):
    model = module(lambda self, x: counts(self, x) if x.shape[0] == 1 else -x, state=None)
    with pytest.raises(RestrideError, match="dimension 0 of x is 1"):
        shipped(tmp_path, model, randn(4), ({0: Dim("n")},))(randn(1))


def test_an_assignment_to_data_is_refused(tmp_path):
    def forward(self, x):
        self.a.data = x * 2
        return self.a + 1

    with pytest.raises(RestrideError, match="`.data`"):
        shipped(tmp_path, module(forward, a=zeros(4)), randn(4))


def test_state_that_changes_no_result_is_no_obstacle(tmp_path):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        self.recent.append(x)
        return self.rnn(self.spectral(self.normed(x)) + self.table)[0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        layers = {"normed": nn.utils.weight_norm(nn.Linear(4, 4)), "spectral": nn.utils.spectral_norm(nn.Linear(4, 4))}
    model = module(forward, table=None, recent=collections.deque(maxlen=2), rnn=nn.GRU(4, 4), **layers)
    before = copy.deepcopy(model.state_dict())
    loaded = shipped(tmp_path, model, randn(3, 4))
    assert_values(dict(model.state_dict()), dict(before))
    plays_alike(lambda fn: [fn(randn(3, 4)) for _ in range(2)], loaded, model)


def writes_and_views(cache, x):
    cache[:, 0] = x
    views = cache[:, :2], cache.detach(), *cache.split(3, 1), cache[1:, 1:].t(), cache.unsqueeze(0), x[1:]
    return cache, *views, cache * 2


LAYOUTS = {
    "dense": lambda rows: randn(rows, 6),
    "offset": lambda rows: randn(rows + 2, 6)[2:],
    "transposed": lambda rows: randn(6, rows).t(),
    "gaps": lambda rows: randn(rows, 14)[:, 1:13:2],
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_returned_views_share_an_inputs_memory(check, make):
    def play(fn):
        results = fn(cache := make(5), x := randn(10)[::2])
        assert results[0] is cache
        for n, view in enumerate(results):
            view.add_(n)
        return cache, x, results

    rows = Dim("rows", min=3)
    check(writes_and_views, (randn(4, 6), randn(4)), play, ({0: rows}, {0: rows}))


def test_views_as_other_types_share_an_inputs_memory(check):
    def fn(x):
        return x.mul_(2).view(torch.int32)[1:], torch.view_as_complex(x).conj()

    check(fn, randn(3, 2), lambda fn: (x := randn(5, 2)[2:], fn(x)))


def test_a_returned_view_costs_no_kernel(tmp_path):
    loaded = shipped(tmp_path, lambda x: x[1:].add_(1)[::2], randn(64, 64))
    assert kernels_of(lambda: loaded(randn(64, 64))) == 1


@pytest.mark.parametrize("fn", [lambda x: x.contiguous(), lambda x: x.reshape(-1).add_(1), lambda x: x.flatten()[:2]])
def test_what_is_a_view_for_the_example_is_a_copy_for_other_strides(check, fn):
    check(fn, randn(3, 4), lambda fn: [(x, fn(x)) for x in (randn(3, 4), randn(4, 3).t())])


def test_inputs_overlap_each_other(check):
    def play(fn):
        x = randn(9)
        return fn(x[:8], x[1:]), fn(x[1:], x[1:]), x

    check(lambda a, b: a.add_(1) * b.flip(0), (randn(8), randn(8)), play)
