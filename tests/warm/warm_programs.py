"""Programs that two processes run on one cache: `python warm_programs.py first|second`.

A program's second run changes one thing, which its key must see. Each run is held to eager.
"""

import contextlib
import json
import logging
import os
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F
from support import assert_values, duplicate, gradients, layout, sharing, tensors_in
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

SAME, CHANGED = {}, {}


def check(fn, *calls, context=contextlib.nullcontext, **settings):
    compiled = torch.compile(fn, backend="restride", **settings)
    for args in calls:
        ours, theirs = duplicate(args), duplicate(args)
        with context():
            got, expected = compiled(*ours), fn(*theirs)
        assert_values((got, ours), (expected, theirs))
        assert [*map(layout, tensors_in(got))] == [*map(layout, tensors_in(expected))]
        assert sharing(tensors_in((ours, got))) == sharing(tensors_in((theirs, expected)))
        assert [t.requires_grad for t in tensors_in(got)] == [t.requires_grad for t in tensors_in(expected)]
        if any(t.requires_grad for t in tensors_in(args)) and any(t.requires_grad for t in tensors_in(expected)):
            assert_values(gradients(got, ours), gradients(expected, theirs))
    return compiled


def same(program):
    SAME[program.__name__] = program


def changed(program):
    CHANGED[program.__name__] = program


def randn(*shape, grad=False):
    return torch.randn(*shape).requires_grad_(grad)


def padded(x):
    return F.pad(x.sin(), (1, 2)) * 3


@same
def inference(second):
    check(padded, (randn(5, 7),))


@same
def other_sizes(second):
    check(padded, (randn(9, 11) if second else randn(5, 8),), (randn(3, 20),), dynamic=True)


@same
def rounded_size(second):
    check(lambda x: x[: round(x.shape[0] / 3)] + 1, (randn(20 if second else 16),), (randn(23),), dynamic=True)


@same
def training(second):
    def fn(x, w):
        return F.interpolate(F.conv2d(x, w).relu(), scale_factor=2.0, mode="bilinear").softmax(1)

    check(fn, (randn(2, 3, 9, 9, grad=True), randn(4, 3, 3, 3, grad=True)))
    torch._dynamo.reset()
    check(fn, *[(randn(2, 3, n, 9, grad=True), randn(4, 3, 3, 3, grad=True)) for n in (11, 12)], dynamic=True)


@same
def statistics_and_floats(second):
    ours, theirs = (nn.BatchNorm1d(6, momentum=0.3) for _ in range(2))
    x = randn(10, 6)
    assert_values(torch.compile(ours, backend="restride", dynamic=True)(x), theirs(x))
    assert_values(dict(ours.state_dict()), dict(theirs.state_dict()))


@same
def mutation_and_views(second):
    def fn(x, y):
        x.mul_(2)
        z = x + y
        return z[1:], z.t(), y[0]

    compiled = check(fn, (randn(4, 4), randn(4, 4)))
    x = randn(5, 4)
    twin = x.clone()
    assert_values((compiled(x[1:], x[:-1]), x), (fn(twin[1:], twin[:-1]), twin))


@same
def frozen_weights(second):
    torch.manual_seed(second)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(16 * 36, 32)).eval()
    with torch.no_grad():
        compiled = check(model, (x := randn(4, 3, 8, 8),), options={"freezing": True})
        model[0].weight.add_(1)
        assert_values(compiled(x), model(x))


@same
def subgraphs(second):
    def fn(x):
        y = checkpoint(padded, x, use_reentrant=False) + torch.tensor([1.0, 2.0, 3.0]).sum()
        return torch.cond(y.sum() > 0, lambda y: y.cos(), lambda y: y * 2, (y,))

    check(fn, (randn(3, 4, grad=True).abs().detach().requires_grad_(),), (-torch.ones(3, 4).requires_grad_(),))


@same
def errors_and_the_profiler(second):
    compiled = check(lambda x, i: x[i].softmax(0).t().cumsum(0), (randn(5, 3), torch.tensor([4, 0])))
    with torch.profiler.profile() as profile:
        try:
            compiled(randn(5, 3), torch.tensor([0, 5]))
            raise AssertionError("no error")
        except IndexError:
            pass
    assert any(event.name.startswith("restride::") for event in profile.events())


@same
def batched_gradients(second):
    x = randn(3, grad=True)
    compiled = check(lambda x: padded(x).tanh(), (x,))
    jacobian = torch.autograd.functional.jacobian
    assert_values(jacobian(compiled, x, vectorize=True), jacobian(lambda x: padded(x).tanh(), x))


@same
def guards_of_compiling(second):
    """Only AOTAutograd sees that the roll is a copy if it goes once around."""

    def fn(x):
        return x.roll(4, 3) + 1

    widths = (7, 4, 2, 9) if second else (4, 7, 2)
    check(fn, *[(randn(3, 5, 6, w).contiguous(memory_format=torch.channels_last),) for w in widths], dynamic=True)


@changed
def backward_only_later(second):
    x, fn = randn(6, 5, grad=True), lambda x: F.gelu(padded(x)).t()
    check(fn, (x,)) if second else torch.compile(fn, backend="restride")(x)


def differing(name, first, other):
    """Each is the function, its arguments and the settings of `check`."""

    def program(second):
        fn, args, *settings = (other if second else first)()
        check(fn, args, **(settings[0] if settings else {}))

    CHANGED[name] = program


def input_changes(name, make):
    def fn(x):
        return padded(x) + len(name), name

    differing(name, lambda: (fn, (randn(4, 6),)), lambda: (fn, (make(),)))


def state_changes(name, fn, args, context):
    differing(name, lambda: (fn, args()), lambda: (fn, args(), {"context": context}))


@contextlib.contextmanager
def switched(get, set, value):
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


input_changes("shape", lambda: randn(4, 7))
input_changes("strides", lambda: randn(6, 4).t())
input_changes("dtype", lambda: randn(4, 6).double())
input_changes("gradient", lambda: randn(4, 6, grad=True))
differing("constant", lambda: (lambda x: x * 0.1, (randn(9),)), lambda: (lambda x: x * 0.1000001, (randn(9),)))
differing("zero", lambda: (lambda x: 1 / (x * 0.0), (randn(9),)), lambda: (lambda x: 1 / (x * -0.0), (randn(9),)))
differing("type", lambda: (lambda x: x * 2, (torch.arange(9),)), lambda: (lambda x: x * 2.0, (torch.arange(9),)))
differing("op", lambda: (lambda x: x.sin(), (randn(10),)), lambda: (lambda x: x.cos(), (randn(10),)))
differing("option", lambda: (padded, (randn(11),)), lambda: (padded, (randn(11),), {"options": {"winograd": False}}))
state_changes("grad_mode", padded, lambda: (randn(12, grad=True),), torch.no_grad)
state_changes("inference_mode", padded, lambda: (randn(13),), torch.inference_mode)
state_changes("autocast", lambda x: x @ x + 1, lambda: (randn(14, 14),), lambda: torch.autocast("cpu"))
state_changes(
    "default_dtype",
    lambda x: x / 3,
    lambda: (torch.arange(15),),
    lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
)
state_changes(
    "determinism",
    padded,
    lambda: (randn(16),),
    lambda: switched(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
)
state_changes(
    "attention",
    lambda x: F.scaled_dot_product_attention(x, x, x),
    lambda: (randn(1, 2, 17, 8),),
    lambda: sdpa_kernel(SDPBackend.MATH),
)
state_changes("target", padded, lambda: (randn(18),), lambda: mock.patch.dict(os.environ, RESTRIDE_TARGET="generic"))


@changed
def aliasing(second):
    x = randn(4, 20)
    check(lambda a, b: a.t() * b.t() - 19, (x[:2, ::2], x[:2, 1::2] if second else x.clone()[:2, 1::2]))


@changed
def our_source(second):
    from torch_backend._capture.warm import key

    with mock.patch.object(key, "builder", lambda: f"restride {second}"):
        check(padded, (randn(21),))


@changed
def custom_op(second):
    """It is traced through, so its code is in the kernel."""
    with torch.library._scoped_library("warm", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * (3 if second else 2), "CompositeImplicitAutograd")
        check(lambda x: torch.ops.warm.scale(x) + 1, (randn(22),))


@changed
def autograd_function(second):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * (3 if second else 2))

    check(lambda x: Scale.apply(x) + 1, (randn(23, grad=True),))


@changed
def function_allowed_in_the_graph(second):
    @torch.compiler.allow_in_graph
    def scale(x):
        return x * (3 if second else 2)

    check(lambda x: scale(x) + 1, (randn(24),))


@changed
def replaced_method(second):
    with mock.patch.object(torch.Tensor, "square", lambda x: x * (3 if second else 2), create=True):
        check(lambda x: x.square() + 1, (randn(25),))


def main(second):
    """Prints, for each program, how many graphs it compiled and read, and how often AOTAutograd ran."""
    messages, found = [], {}
    logger = logging.getLogger("restride")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    for name, program in (SAME | CHANGED).items():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        torch.manual_seed(0)
        messages.clear()
        try:
            program(second)
            found[name] = {word: sum(f"{word} a graph" in text for text in messages) for word in ("compiled", "read")}
            found[name] |= {"traced": torch._dynamo.utils.counters["aot_autograd"]["total"], "log": [*messages]}
        except Exception:
            found[name] = traceback.format_exc()
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1] == "second")
