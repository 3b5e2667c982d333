"""One compile serves every size, under no guard but those that tracing itself needs."""

import pytest
import torch
import torch.nn.functional as F
from program_checks import traced
from support import agrees_on_calls, duplicate

from torch_backend._compile import compile_graph
from torch_backend._context import Context
from torch_backend._options import Options

SHAPES = [(3, 10, 14), (2, 6, 40), (5, 34, 18), (17, 4, 6), (2, 130, 66)]
FUNCTIONS = {
    "pad and transpose": lambda x: F.pad(x, (1, 2, 3, -1)).transpose(1, 2).contiguous(),
    "halves": lambda x: x[..., ::2] * x[..., 1::2] + x[..., : x.shape[2] // 2],
    "reshape": lambda x: x.flip(1).reshape(x.shape[2], -1).t() + 1,
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[2] % 4)).unflatten(2, (-1, 4)).amax(3),
    "rows": lambda x: (x - x.mean(0)).softmax(2).cumsum(1),
    "roll by a size": lambda x: x.roll(x.shape[0], 2) * x.shape[1] ** -0.5,
}


def guards_under(backend, fn, x):
    environments = []

    def spy(module, inputs):
        environments.append(torch._guards.TracingContext.get().fake_mode.shape_env)
        return torch._dynamo.lookup_backend(backend)(module, inputs)

    torch._dynamo.reset()
    torch.compile(fn, backend=spy, dynamic=True)(*duplicate((x,)))
    return {str(guard.expr) for guard in environments[-1].guards}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compile_for_many_sizes(name):
    record = agrees_on_calls(FUNCTIONS[name], [(torch.randn(shape),) for shape in SHAPES], dynamic=True)
    assert len(record.graphs) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_guard_beyond_those_of_tracing(name):
    fn, x = FUNCTIONS[name], torch.randn(SHAPES[0])
    assert guards_under("restride", fn, x) <= guards_under("aot_eager", fn, x)


def test_derived_extent_reaches_one_and_zero():
    agrees_on_calls(lambda x: (x[2:] * 2, x[2:].sum(0)), [(torch.randn(n, 20),) for n in (7, 3, 2, 9)], dynamic=True)


def test_integer_argument_takes_any_sign():
    def fn(x, k):
        return x.roll(k, 1).tril(k) + k // 3 + k % 4

    agrees_on_calls(fn, [(torch.randn(9, 20), k) for k in (5, -7, 0, 1, 33, -40)], dynamic=True)


def test_strides_and_offsets_change_between_calls():
    views = [torch.randn(9, n)[start:, 1::step] for n, start, step in [(20, 2, 2), (33, 3, 3), (50, 1, 4)]]
    agrees_on_calls(lambda x: (x[1:, 2:], x.t()[1:] + 1), [(x,) for x in views], dynamic=True)


@pytest.mark.parametrize(
    "part, sizes",
    [
        (lambda x: x.chunk(3)[-1], (3, 5, 7, 6)),
        (lambda x: x[len(x) // 2 * 2 :], (3, 9, 5)),
        (lambda x: x[: len(x) % 4], (5, 13, 9)),
        (lambda x: x[::7], (6, 4, 2)),
        (lambda x: F.pad(x, (0, 0, 0, -(len(x) // 3) * 3)), (4, 10, 7)),
    ],
)
def test_a_derived_extent_that_a_guard_fixes_at_one_broadcasts(part, sizes):
    def fn(x):
        row = part(x)
        return (x * row, row.expand_as(x) + 1, torch.where(row > 0, x, row)) if len(row) == 1 else row + 1

    def unguarded(x):
        return x * part(x)

    agrees_on_calls(fn, [(torch.randn(n, 11, requires_grad=True),) for n in sizes], dynamic=True)
    agrees_on_calls(unguarded, [(torch.randn(n, 11),) for n in sizes[:3]], dynamic=True)


def test_a_cut_that_settles_a_loops_own_extent():
    def fn(x):
        rolled = x.roll(-5, 1)
        return rolled, torch.stack([rolled, rolled.flip(1)], -1).diagonal(1, 2, 1).contiguous()

    agrees_on_calls(fn, [(torch.randn(6, n),) for n in (33, 39, 2)], dynamic=True)


def test_a_stride_that_is_read_is_kept_apart_from_the_sizes_that_are_computed():
    def fn(x, w):
        return [torch.stack([x, x.flip(2)], -1) @ w]

    w = torch.randn(80_000).as_strided((3, 2, 3, 24, 2, 5), (3, 38880, 1, 18, 1296, 7776))
    args = torch.randn(3, 2, 3, 24, 1), w
    compiled = compile_graph(traced(fn, args, symbolic=True), Context(Options(strict=True)))
    torch.testing.assert_close(compiled.run([*args]), fn(*args))
